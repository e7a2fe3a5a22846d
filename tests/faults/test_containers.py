"""Hosts as containers and distributions make them. Where a build would stop, `doctor` says so too."""

import contextlib
import os
import re
import shutil
import signal
import socket
import socketserver
import threading

import psutil
import pytest

from tests.browser import Web
from tests.faults.cluster import covering
from tests.faults.farm_under_test import ONE, TWELVE, logged
from tests.harness import FARM, wait_for
from tests.job_files import path_with, shell, write_jobs
from tests.marks import slow_cases

REDIS = shutil.which("redis-server")


def contained(*writable, more=()):
    """What goes before a command to make it process 1, of a user with no name, under a read-only root."""
    binds = [word for folder in writable for word in ("--bind", folder, folder)]
    files = ["--ro-bind", "/", "/", "--dev", "/dev", "--remount-ro", "/dev", "--proc", "/proc", *binds]
    alone = ["--unshare-user", "--uid", 54321, "--unshare-pid", "--as-pid-1", "--die-with-parent"]
    unset = [word for name in ("HOME", "USER", "LOGNAME", "XDG_CONFIG_HOME") for word in ("--unsetenv", name)]
    return ["bwrap", *alone, "--unshare-uts", "--hostname", "same", *files, *unset, *more]


def problems(site, *before, **env):
    report = site.spawn([*before, FARM, "doctor", "--simulate", "--json"], **env).wait(None).json
    return " ".join(f"{one['text']} {one['fix']}" for one in report["findings"] if one["level"] == "problem")


def build_one(site, demo, *before, code=0, **env):
    return site.spawn([*before, FARM, "submit", *demo.flags, "Relu"], **env).wait(code)


@contextlib.contextmanager
def claiming_version(server, version):
    """The URL of a proxy through which a Redis gives another version."""

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(re.sub(rb"(?<=redis_version:)\S+", lambda m: version.ljust(len(m[0])), data))
            target.shutdown(socket.SHUT_RDWR)

    def serve(client, *_):
        with socket.create_connection(("127.0.0.1", server.port)) as upstream:
            threading.Thread(target=copy, args=[upstream, client], daemon=True).start()
            copy(client, upstream)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), serve) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        yield f"redis://127.0.0.1:{proxy.server_address[1]}/0"
        proxy.shutdown()


def test_copies_of_one_host_that_start_together_each_get_a_name(site, farm, cv):
    def start(home):
        command = [*contained(site.folder, more=["--bind", home, image]), FARM, "worker", "--soc", cv.soc]
        return site.spawn(command, FARM_HOME=image, FARM_SLOTS=1)

    (image := site.folder / "image").mkdir()
    logged(first := start(image), "worker_started")
    homes = [
        shutil.copytree(image, site.folder / name, ignore=shutil.ignore_patterns("socket")) for name in "abc"
    ]
    first.kill()
    wait_for(lambda: not farm.redis.client.pubsub_channels())
    workers = list(map(start, homes))
    for worker in workers:
        logged(worker, "worker_started")
    assert [worker.name for worker in farm.board.workers()] == ["same", "same-2", "same-3"]
    farm.finish(farm.submit(TWELVE), TWELVE)
    assert all(worker.is_running for worker in workers) and cv.calls()["repeated"] == 0


@pytest.mark.parametrize("how", [signal.SIGSTOP, *slow_cases(signal.SIGTERM)])
def test_a_replacement_waits_for_the_name_of_a_frozen_or_stopping_worker(site, farm, cv, gate, how):
    gate.hold("a")
    old, build = farm.worker("a"), farm.submit(ONE, "--wait")
    gate.call(1)
    old.signal(how)
    new = site.start("worker", "--name", "a", "--soc", cv.soc, FARM_HOME=site.folder / "a")
    logged(new, "waiting_for_name", "worker_started")
    gate.release()
    logged(new, "worker_started")
    farm.finish(build, ONE)
    old.signal(signal.SIGCONT)
    old.wait(3 if how == signal.SIGSTOP else 0)
    assert new.is_running and farm.paused("a") == ""


def test_a_worker_that_is_only_reconnecting_keeps_its_name(site, farm):
    site.env["FARM_LEASE"] = "600"
    logged(old := site.start("worker"), "worker_started")
    old.signal(signal.SIGSTOP)
    farm.redis.client.client_kill_filter(_type="pubsub")
    logged(new := site.start("worker"), "waiting_for_name")
    old.signal(signal.SIGCONT)
    logged(new, "worker_started")
    assert old.is_running and len(farm.board.workers()) == 2


@pytest.mark.slow
def test_a_worker_that_has_waited_for_redis_leaves_the_names_to_those_that_were_there(site):
    server = site.redis()
    logged(old := site.start("worker"), "worker_started")
    for _ in range(3):
        server.stop()
        logged(new := site.start("worker"), "waiting_for_redis")
        server.start()
        logged(new, "worker_started")
        new.kill()
    assert old.is_running


def test_a_worker_that_is_process_1_reaps_orphans_and_stops_on_sigterm(plain_folders, site, farm):
    container = site.spawn([*contained(site.folder), FARM, "worker"])
    logged(container, "worker_started")
    (worker,) = psutil.Process(container.pid).children()
    jobs = (shell(f"job{n}", "(sleep 0.1 &); (setsid sleep 0.1 &)") for n in range(4))
    site.farm("run", write_jobs(site.folder / "jobs.toml", *jobs))
    # The one child that stays is its guardian.
    wait_for(lambda: len(worker.children()) == 1)
    worker.terminate()
    container.wait()


def test_a_user_with_no_name_and_no_home_builds_under_a_read_only_root(site, demo):
    (temporary := site.folder / "ci_tmp").mkdir()
    container = contained(temporary, demo.tree, more=["--unsetenv", "FARM_HOME"])
    site.env |= {"TMPDIR": str(temporary), "FARM_SANDBOX_WRITE": ""}
    assert problems(site, *container) == ""
    build_one(site, demo, *container)
    assert "54321@same" in site.spawn([*container, FARM, "status"]).wait().stdout
    assert [path.name for path in temporary.iterdir()] == ["farm-54321"]


def test_with_no_usable_temporary_folder_the_home_serves_and_else_each_place_is_named(site, demo):
    (home := site.folder / "h").mkdir()
    site.env |= {"TMPDIR": str(odd := site.folder / "with space"), "FARM_SANDBOX_WRITE": ""}
    odd.mkdir()
    build_one(site, demo, *contained(home, odd, demo.tree), FARM_HOME=home)
    (home := site.folder / ("long" * 25)).mkdir()
    container = contained(home, odd, demo.tree)
    said = build_one(site, demo, *container, code=3, FARM_HOME=home).stderr
    for text in (said, problems(site, *container, FARM_HOME=home)):
        assert "with space: it has a space" in text and "/tmp: Read-only" in text and "Set TMPDIR" in text


def test_a_home_and_a_temporary_folder_that_are_noexec_are_passed_over(namespaces, site, demo):
    noexec = ["unshare", "--mount", *covering([folder := site.folder / "noexec"], "noexec")]
    lasting = [
        "sh",
        "-c",
        f'mkdir {site.folder}/var && mount --bind {site.folder}/var /var/tmp && exec "$@"',
        "sh",
    ]
    site.env |= {"FARM_HOME": str(folder), "TMPDIR": str(folder)}
    build_one(site, demo, *noexec, *lasting)
    assert "noexec" in problems(site, *noexec, FARM_SCRATCH=folder)


def test_the_embedded_redis_starts_whatever_the_locale_the_kernel_and_the_first_redis_on_path(site, demo):
    # As Redis 7.2 and later do about a locale, and as all do on such a kernel.
    fussy = f"""[ "$1" = --version ] && exec {REDIS} "$@"
        [ -z "$LANG$LC_ALL$LC_COLLATE" ] || {{ echo Failed to configure LOCALE; exit 1; }}
        case $* in *"--ignore-warnings ARM64-COW-BUG") exec {REDIS} "$@" ;; esac
        echo set the following config: ignore-warnings ARM64-COW-BUG; exit 1"""
    site.env |= {"PATH": path_with(site, "redis-server", fussy), "LANG": "zh_CN.UTF-8"}
    site.env["PATH"] = path_with(site, "redis-server", "echo Redis server v=4.0.14 sha=0")
    build_one(site, demo)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo Redis server v=4.0.14 sha=0", "has version 4.0.14"),
        (
            '[ "$1" = --version ] && echo Redis server v=7.0.1 || { echo Unsupported page size; exit 1; }',
            "page size",
        ),
    ],
)
def test_a_redis_program_that_cannot_serve_is_explained_by_a_build_and_by_doctor(site, demo, script, cause):
    site.env["PATH"] = path_with(site, "redis-server", script).partition(":")[0]
    assert cause in build_one(site, demo, code=3).stderr and cause in problems(site)


def test_a_farms_redis_that_is_too_old_is_named_as_the_cause(site, demo):
    server = site.redis()
    with claiming_version(server, b"4.0") as site.env["FARM_REDIS_URL"]:
        said = build_one(site, demo, code=3).stderr, site.farm("worker", code=3).stderr, problems(site)
        assert all("and farm needs 6.0 or later" in text for text in said)
    with claiming_version(server, b"6.0") as site.env["FARM_REDIS_URL"]:
        site.env["FARM_CELERY_EVENTS"] = "true"
        for text in (site.farm("worker", code=3).stderr, problems(site)):
            assert "and celery_events needs 6.2 or later" in text and "ACL" not in text


@pytest.mark.parametrize("denied", ["-evalsha", *slow_cases("-xread", "-brpop", "-expire", "-zrevrange")])
def test_doctor_finds_a_command_that_the_acl_denies(site, denied):
    site.redis().client.execute_command("ACL", "SETUSER", "default", denied)
    assert re.search(f"'{denied[1:]}' command|can't run this command", problems(site))


def test_the_quota_of_a_cgroup_is_found_wherever_its_controller_is_mounted(namespaces, site):
    (group := site.folder / "cpuacct,cpu").mkdir()
    files = {
        group / "cpu.cfs_quota_us": 100000,
        group / "cpu.cfs_period_us": 100000,
        site.folder / "cgroup": "4:cpu,cpuacct:/docker/1f",
        site.folder / "mountinfo": f"9 8 0:1 /docker/1f {group} ro master:1 - cgroup cgroup rw,cpu,cpuacct",
    }
    for file, text in files.items():
        file.write_text(f"{text}\n")
    script = 'for name in cgroup mountinfo; do mount --bind $name /proc/$$/$name; done; exec "$@"'
    doctor = site.spawn(["unshare", "--mount", "sh", "-ec", script, "sh", FARM, "doctor", "--simulate"])
    assert "1 slot on 1 usable core" in doctor.wait().stdout


def test_what_was_meant_for_other_programs_changes_nothing_and_still_reaches_the_users_own(site, demo):
    options = "decode_responses=True&protocol=3&socket_timeout=0.00001&max_connections=1&encoding=utf-16"
    site.env["FARM_REDIS_URL"] = f"{site.redis().url}?{options}"
    absent = "redis://127.0.0.1:1/0"
    site.env |= {
        **dict.fromkeys(["CELERY_BROKER_URL", "CELERY_BROKER_READ_URL", "CELERY_BROKER_WRITE_URL"], absent),
        **dict.fromkeys(["CELERY_CONFIG_MODULE", "CELERY_LOADER", "CELERY_RESULT_BACKEND"], "shop.absent"),
        **dict.fromkeys(["CELERY_WORKER_REVOKES_MAX", "C_STRICT_APP", "WEB_CONCURRENCY"], "many"),
        "PROMETHEUS_MULTIPROC_DIR": os.devnull,
        "FARM_REDIS_PORT": "tcp://127.0.0.1:1",
        "FARM_REDIS_SERVICE_HOST": "127.0.0.1",
    }
    site.worker("a", "--simulate", "--soc", "ascend910b")
    assert "warning" not in build_one(site, demo).stderr
    assert "farm_workers 1" in Web(site).get("/metrics")
    assert site.farm("wrap", "--", "sh", "-c", "echo $CELERY_BROKER_URL").stdout == f"{absent}\n"
    build_one(site, demo, FARM_LOCAL="true")
