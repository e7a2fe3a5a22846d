import configparser
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import redis

from tests.harness import free_port, unavailable, wait_for
from tests.job_files import program

DEPLOY = Path(__file__).parents[2] / "deploy"


class Host:
    """A host that setup.sh sets up under a folder. Its units run as systemd would start them."""

    def __init__(self, site, name):
        self._site, self.root = site, site.folder / name
        self.etc, self.units = self.root / "etc/farm", self.root / "etc/systemd/system"
        (self.root / "opt").mkdir(parents=True)
        (self.root / "opt/farm").symlink_to(sys.prefix)

    def setup(self, *args, code=0):
        return self._site.spawn([DEPLOY / "setup.sh", *args, "--root", self.root]).wait(code)

    def files(self):
        return {path: sorted(path.read_text().splitlines()) for path in self.root.glob("etc/**/*.*")}

    def start(self, unit, ready):
        parser = configparser.ConfigParser()
        parser.read(self.units / f"{unit}.service")
        service = parser["Service"]
        env = variables(Path(service["EnvironmentFile"])) if "EnvironmentFile" in service else {}
        process = self._site.spawn(shlex.split(service["ExecStart"]), service.get("WorkingDirectory"), **env)
        wait_for(lambda: ready in process.output or not process.is_running)
        assert process.is_running, process.output
        return process


def variables(file):
    return dict(line.split("=", 1) for line in file.read_text().splitlines())


@pytest.fixture
def hub(site):
    hub = Host(site, "hub")
    hub.port = free_port()
    hub.said = hub.setup("redis", "--address", "127.0.0.1", "--port", hub.port, "--memory", 256).output
    hub.join = hub.etc / "join.env"
    hub.url = variables(hub.join)["FARM_REDIS_URL"]
    return hub


@pytest.fixture
def toolkit_env(site):
    (site.folder / "set_env.sh").touch()
    return site.folder / "set_env.sh"


def test_a_farm_that_was_set_up_builds_and_keeps_its_cache(site, hub, cv):
    host = Host(site, "host")
    host.setup("worker", "--join", hub.join, "--soc", cv.soc, "--toolkit-env", cv.set_env)
    server = hub.start("farm-redis", "eady to accept")
    worker = host.start("farm-worker", "worker_started")
    site.env |= variables(hub.join)
    assert hub.url.startswith("rediss://")

    report = site.farm("doctor", "--json").json
    assert {f["level"] for f in report["findings"] if f["check"].startswith(("redis", "work"))} == {"ok"}
    site.farm("submit", "--tree", cv.tree, "--ops", "ResizeLinear")
    cv.check("--ops", "ResizeLinear")
    # A refused wake-up message would only slow a build, so ask Redis whether it refused anything.
    client = redis.Redis.from_url(hub.url, protocol=2)
    assert "errorstat_NOPERM" not in client.info("errorstats")
    for forbidden in ("SET other 1", "CONFIG GET dir", "FLUSHALL"):
        with pytest.raises(redis.exceptions.NoPermissionError):
            client.execute_command(*forbidden.split())

    compiles = cv.calls()["started"]
    for process in (worker, server):
        process.popen.terminate()
        process.wait()
    hub.start("farm-redis", "eady to accept")
    site.farm("submit", "--tree", cv.tree, "--ops", "ResizeLinear", "--output", site.folder / "again")
    assert cv.calls()["started"] == compiles


def test_a_host_with_valkey_and_no_redis_server_can_serve(site):
    (programs := site.folder / "programs").mkdir()
    shutil.copy(shutil.which("redis-server"), programs / "valkey-server")
    hub, hide = Host(site, "hub"), 'mount --bind /dev/null /usr/bin/redis-server && exec "$@"'
    setup = [
        DEPLOY / "setup.sh",
        "redis",
        "--address",
        "127.0.0.1",
        "--port",
        free_port(),
        "--root",
        hub.root,
    ]
    without_redis = ["unshare", "--map-root-user", "--mount", "sh", "-c", hide, "sh", *setup]
    assert "no redis-server or valkey-server" in site.spawn(without_redis, PATH="/usr/bin").wait(2).stderr
    site.spawn(without_redis, PATH=f"{programs}:/usr/bin").wait()
    assert f"start-redis {programs}/valkey-server " in (hub.units / "farm-redis.service").read_text()
    hub.start("farm-redis", "eady to accept")


def test_running_it_again_keeps_the_password_and_an_administrators_lines(hub, toolkit_env):
    hub.setup("worker", "--soc", "ascend910b", "--toolkit-env", toolkit_env)
    with open(hub.etc / "farm.env", "a") as settings:
        settings.write("FARM_SLOTS=3\n")
    before = hub.files()
    hub.setup("redis")
    hub.setup("worker")
    assert hub.files() == before

    password = hub.url.split(":")[2].partition("@")[0]
    holders = {
        path.name: stat.S_IMODE(path.stat().st_mode) for path in before if password in path.read_text()
    }
    assert holders == {"join.env": 0o600, "farm.env": 0o600}
    assert len(password) == 48 and password not in hub.said


def test_a_farm_keeps_its_kind_of_connection_until_it_is_told_otherwise(site, hub):
    def answers():
        server = hub.start("farm-redis", "eady to accept")
        try:
            return redis.Redis.from_url(variables(hub.join)["FARM_REDIS_URL"], protocol=2).ping()
        finally:
            server.kill()

    login, plain = hub.url.partition("@")[0].partition("//")[2], hub.etc / "redis-host.conf"
    # As earlier releases wrote them.
    plain.write_text(f"bind 127.0.0.1\nport {hub.port}\nmaxmemory 256mb\n")
    hub.join.write_text(f"FARM_REDIS_URL={(url := f'redis://{login}@127.0.0.1:{hub.port}/0')}\n")
    assert "in the clear" in hub.setup("redis").stderr
    assert variables(hub.join)["FARM_REDIS_URL"] == url and answers()
    hub.setup("redis", "--tls", "on", "--address", "localhost")
    assert variables(hub.join)["FARM_REDIS_URL"].startswith(f"rediss://{login}@localhost:") and answers()

    own = shutil.copy(hub.etc / "generated.crt", hub.etc / "tls.crt")
    plain.write_text(plain.read_text().replace("generated.crt", "tls.crt"))
    hub.join.write_text(f"FARM_REDIS_URL=rediss://{login}@localhost:{hub.port}/0?ssl_ca_certs={own}\n")
    hub.setup("redis", "--port", free_port())
    assert variables(hub.join)["FARM_REDIS_URL"].endswith(str(own)) and answers()
    hub.setup("redis", "--tls", "off", "--address", "127.0.0.1", "--port", hub.port)
    assert variables(hub.join)["FARM_REDIS_URL"] == url and answers()


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo Redis server v=4.0.14", "version 6.0 or later"),
        ("echo Redis server v=7.0.1; echo ignore-warnings ARM64-COW-BUG", "ARM64-COW-BUG"),
        ('case $* in *--tls*) exit 1 ;; esac; exec ./real-server "$@"', "--tls off"),
    ],
    ids=["old", "refuses the kernel", "no TLS"],
)
def test_a_redis_that_would_not_start_is_refused_before_anything_is_written(site, script, said):
    shutil.copy(shutil.which("redis-server"), site.folder / "real-server")
    program(site.folder, "server", script)
    hub, swap = Host(site, "hub"), 'mount --bind server /usr/bin/redis-server && exec "$@"'
    setup = [DEPLOY / "setup.sh", "redis", "--address", "127.0.0.1", "--root", hub.root]
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", swap, "sh", *setup]
    assert said in site.spawn(command, PATH="/usr/bin").wait(2).stderr and not hub.etc.exists()


def test_a_further_toolkit_joins_the_first(site, hub, toolkit_env):
    (second := site.folder / "second.sh").touch()
    hub.setup("worker", "--soc", "ascend910b", "--toolkit-env", toolkit_env)
    for _ in range(2):
        hub.setup(
            "worker", "--toolkit-env", second, "--toolkits", f"{site.folder}/*.sh,/opt/cann/*/set_env.sh"
        )
    found = variables(hub.etc / "farm.env")
    assert found["FARM_TOOLKIT_ENV"] == str(toolkit_env)
    assert found["FARM_TOOLKITS"] == f"{second},{site.folder}/*.sh,/opt/cann/*/set_env.sh"
    toolkit_env.unlink()
    hub.setup("worker")
    assert variables(hub.etc / "farm.env") == found | {"FARM_TOOLKIT_ENV": ""}


def test_a_join_file_may_come_through_any_editor(site, hub, toolkit_env):
    edited = site.folder / "join copy.env"
    edited.write_bytes(f"\ufeffFARM_REDIS_URL={hub.url} \r\n# FARM_SLOTS=1\r\nexport FARM_STORE=/s".encode())
    host = Host(site, "host")
    host.setup("worker", "--join", edited, "--soc=ascend910b", "--toolkit-env", toolkit_env)
    found = variables(host.etc / "farm.env")
    assert (found["FARM_REDIS_URL"], found["FARM_STORE"]) == (hub.url, "/s")
    assert "FARM_SLOTS" not in found


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["redis"], "--address"),
        (["redis", "--address", "a\nport 1"], "--address"),
        (["redis", "--address", "hub", "--memory", "8GB"], "--memory"),
        (["redis", "--soc", "ascend910b"], "unknown flag"),
        (["worker", "--soc", "ascend910b", "--toolkit-env", "absent.sh"], "--toolkit-env"),
        (["worker", "--soc", "ascend910b", "--toolkit-env", "set_env.sh"], "--join"),
        (["worker", "--soc", "ascend910b", "--toolkits", "/opt/a b/*"], "--toolkits"),
        (["install", "--wheelhouse", "."], "not a wheelhouse"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(site, toolkit_env, args, named):
    host = Host(site, "host")
    assert named in host.setup(*args, code=2).stderr
    assert not host.etc.exists()


def test_systemd_accepts_the_units(hub, toolkit_env):
    if not shutil.which("systemd-analyze"):
        unavailable("systemd-analyze is not installed")
    hub.setup("worker", "--soc", "ascend910b", "--toolkit-env", toolkit_env)
    units = sorted(hub.units.iterdir())
    assert [unit.stem for unit in units] == ["farm-redis", "farm-web", "farm-worker"]
    verified = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    # A misspelt key is only a warning, so any word about these units counts.
    assert verified.returncode == 0 and "farm-" not in verified.stderr, verified.stderr
