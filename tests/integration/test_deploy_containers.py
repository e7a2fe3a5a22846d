"""The files for Docker and Kubernetes. No container engine runs here, so their commands run in namespaces."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import redis
import yaml

from farm.cli.main import cli
from farm.settings import Settings
from tests.browser import Web
from tests.harness import free_port, wait_for
from tests.job_files import program

DEPLOY = Path(__file__).parents[2] / "deploy"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]


def manifests():
    names = yaml.safe_load((DEPLOY / "kubernetes/kustomization.yaml").read_text())["resources"]
    texts = ((DEPLOY / "kubernetes" / name).read_text() for name in names)
    return {one["kind"]: one["spec"] for text in texts for one in yaml.safe_load_all(text)}


def container_of(spec):
    return spec.get("jobTargetRef", spec)["template"]["spec"]["containers"][0]


def parsed(words):
    return cli.get_command(None, words[0]).make_context(words[0], words[1:]).params


@pytest.mark.parametrize("where", ["compose", "kubernetes"])
def test_the_files_which_depend_on_no_redis_of_the_host_let_redis_7_serve_with_tls_and_channels(site, where):
    setup = ["containers", "--root", site.folder / "site", "--address", "127.0.0.1", "--port", free_port()]
    site.spawn([DEPLOY / "setup.sh", *setup]).wait()
    etc = site.folder / "site/etc/farm"
    in_kubernetes = [
        word.replace("0.0.0.0", "127.0.0.1") for word in container_of(manifests()["StatefulSet"])["command"]
    ]
    mounts = ["--dev-bind", "/", "/", "--tmpfs", "/etc", "--ro-bind", etc, "/etc/farm"]
    command = SERVICES["redis"]["entrypoint"] if where == "compose" else in_kubernetes
    server = site.spawn(["bwrap", "--die-with-parent", *mounts, *command])
    wait_for(lambda: "eady to accept" in server.output or not server.is_running)
    url = re.search(r"FARM_REDIS_URL=(rediss://.*)", (etc / "join.env").read_text())[1]
    assert redis.Redis.from_url(url, protocol=2).publish("farm:any", "") == 0, server.output


def test_redis_6_0_gets_no_option_about_channels(site):
    program(site.folder, "server", 'echo Redis server v=6.0.16 "$@"')
    assert site.spawn([DEPLOY / "start-redis", "./server", "file"]).wait().stdout.endswith("16 file\n")


def test_an_image_with_no_apt_gets_its_packages_from_dnf_and_keeps_its_own_python(site):
    (programs := site.folder / "programs").mkdir()
    for name in ("dirname", "realpath", "mkdir", "install", "make"):
        (programs / name).symlink_to(shutil.which(name))
    program(programs, "python3", f'exec {sys.executable} "$@"')
    program(programs, "dnf", 'echo dnf "$@"')
    for name in ("pip", "farm"):
        program(site.folder / "image/opt/farm/bin", name, f'echo {name} "$1"')
    said = site.spawn([DEPLOY / "setup.sh", "image", "--root", site.folder / "image"], PATH=programs).wait()
    assert said.stdout.splitlines() == ["dnf install -y bubblewrap", "pip install", "farm --version"]
    assert "USER 10001:" in (DEPLOY / "Dockerfile").read_text()
    assert (site.folder / "image/etc/passwd").read_text().startswith("farm:x:10001:")


def test_the_dockerfile_and_compose_name_real_commands_settings_and_files_and_hide_no_toolkit():
    text = (DEPLOY.parent / SERVICES["worker"]["build"]["dockerfile"]).read_text()
    copied = [path for line in re.findall(r"(?m)^COPY (.*) ", text) for path in line.split()]
    allowed = re.findall(r"(?m)^!(.*)", (DEPLOY.parent / ".dockerignore").read_text())
    assert sorted(copied) == sorted(allowed) and all((DEPLOY.parent / path).exists() for path in copied)
    variables = [*SERVICES["worker"]["environment"], *re.findall(r"(FARM_\w+)=", text)]
    assert {name[5:].lower() for name in variables} <= Settings.model_fields.keys()
    assert all(parsed(SERVICES[name]["command"]) for name in ("worker", "web"))
    assert not any("Ascend" in volume for volume in SERVICES["worker"]["volumes"])


def test_the_manifests_use_real_flags_paths_and_labels_and_stop_a_worker_in_time(site):
    job, web = manifests()["ScaledJob"], container_of(manifests()["Deployment"])
    worker = container_of(job)
    flags = parsed(worker["args"])
    assert flags["stop_within"] < job["jobTargetRef"]["template"]["spec"]["terminationGracePeriodSeconds"]
    assert flags["health_port"] == worker["ports"][0]["containerPort"] and flags["exit_when_idle"]
    assert parsed(web["args"])["port"] == web["ports"][0]["containerPort"]
    trigger = job["triggers"][0]["metadata"]
    assert trigger["threshold"] == worker["resources"]["limits"]["cpu"]
    site.redis()
    site.worker("a", "--simulate", "--soc", *flags["socs"])
    (server := Web(site)).get(web["readinessProbe"]["httpGet"]["path"])
    name, labels = re.search(
        r"(\w+)\{(.*)\}", trigger["query"].replace("aarch64", os.uname().machine)
    ).groups()
    matchers = re.findall(r'(\w+)=~"(.*?)"', labels)
    assert len(matchers) == 3
    lines = [line for line in server.get("/metrics").splitlines() if line.startswith(f"{name}{{")]
    assert lines and all(re.search(f'{key}="({want})"', lines[0]) for key, want in matchers)
