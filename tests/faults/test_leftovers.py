"""What steps leave behind: daemons, files and folders. None of it may reach the next step."""

import os
import socket
import sys

import pytest

from tests.faults.farm_under_test import ONE, TWO, logged
from tests.harness import FARM, find_process, identity_of, kill_all, wait_for
from tests.job_files import contents, counts, output_of, shell, write_jobs

# It leaves its session, its folder and its variables, and has a child of its own.
DAEMON = """
(cd /; env -i setsid sh -c 'sleep 600 & echo $! > "$0.new"; mv "$0.new" "$0"; wait' {pid}.id &)
until [ -e {pid}.id ]; do sleep 0.01; done
id=$(cat {pid}.id); echo IDENTITY > {pid}.new; mv {pid}.new {pid}
""".replace("IDENTITY", identity_of("$id"))
NEST = """
import os
for _ in range(1500):
    os.mkdir("folder")
    os.chdir("folder")
    os.chmod("..", 0o500)
open("file", "w").close()
os.chmod(".", 0)
"""
# Root then has to respect modes, as any other user does.
UNPRIVILEGED = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"]


def is_alive(pid_file):
    return bool(find_process(pid_file.read_text().strip()))


@pytest.fixture
def device(site):
    site.redis()
    site.env["FARM_DEVICES"] = f"d{os.getpid()}"
    return site.env["FARM_DEVICES"]


def test_a_jobs_daemon_lives_as_long_as_the_job_and_no_longer(either_isolation, site, device):
    pid, go = site.folder / "pid", site.folder / "go"
    site.worker("a", "--slots", 2)
    script = DAEMON.format(pid=pid) + f"until [ -e {go} ]; do sleep 0.05; done"
    first = site.start("run", write_jobs(site.folder / "first/jobs.toml", shell("serve", script, devices=1)))
    wait_for(pid.exists)
    site.farm("run", write_jobs(site.folder / "other/jobs.toml", shell("beside", "true")))
    assert is_alive(pid)
    second = site.start("run", write_jobs(site.folder / "next/jobs.toml", shell("next", "true", devices=1)))
    logged(second, "Jobs wait for devices, which are held by serve on a.")
    go.touch()
    first.wait()
    assert not is_alive(pid)
    second.wait()


def test_a_jobs_daemon_dies_with_a_killed_worker(either_isolation, site, device):
    pid, a = site.folder / "pid", site.worker("a")
    job = shell("serve", DAEMON.format(pid=pid) + "sleep 600", devices=1)
    site.start("run", write_jobs(site.folder / "jobs/jobs.toml", job))
    wait_for(pid.exists)
    a.kill()
    wait_for(lambda: not is_alive(pid))


def test_a_wait_for_a_device_says_who_holds_it(site, device):
    site.worker("a")
    with socket.socket(socket.AF_UNIX) as lock:
        lock.bind(f"\0farm/device/{device}")
        job = shell("next", 'until [ -e "$1/go" ]; do sleep 0.05; done', site.folder, devices=1)
        run = site.start("run", write_jobs(site.folder / "jobs/jobs.toml", job))
        logged(run, f"next: on a, it waits for 1 device: device {device} is held by process {os.getpid()} (")
    wait_for(lambda: not site.farm("status", "last", "--json").json["waits"])
    (site.folder / "go").touch()
    run.wait()


def test_nothing_that_a_compile_leaves_reaches_the_next(either_isolation, site, farm, gate):
    pid = site.folder / "pid"
    farm.worker("a")
    (mine := site.folder / "mine").mkdir()
    (mine / "kept").touch()
    litter = (
        f"rmdir $HOME; ln -s {mine} $HOME; touch $TMPDIR/left; (cd $TMPDIR; {sys.executable} -c '{NEST}')"
    )
    gate.spoil("a", DAEMON.format(pid=pid) + litter)
    farm.submit(ONE).wait()
    assert not is_alive(pid)
    gate.spoil("a", '[ -z "$(ls $HOME)$(ls $TMPDIR)" ] || exit')
    farm.finish(farm.submit(TWO), f"{ONE},{TWO}")
    assert (mine / "kept").exists()


def test_deep_and_locked_folders_are_removed_after_a_job_a_kill_and_a_restart(site):
    site.redis()
    held = site.folder / "held"

    def start_worker():
        logged(worker := site.spawn([*UNPRIVILEGED, FARM, "worker", "--name", "a"]), "worker_started")
        return worker

    def run(then="", **keys):
        job = shell("nest", f'{sys.executable} -c "$1"; {then}', NEST, **keys)
        return site.start("run", write_jobs(site.folder / "jobs/jobs.toml", job), "--json")

    worker = start_worker()
    (runs,) = site.folder.glob("home/scratch/*/a.runs")
    assert counts(run().wait()) == {"built": 1}
    assert not list(runs.glob("*/*/sandbox"))
    assert "cannot read the output" in run(outputs=["folder"]).wait(1).stdout
    for guardian_too in (False, True):
        build = run(f"touch {held}; sleep 600")
        wait_for(held.exists)
        held.unlink()
        build.kill()
        kill_all([*(worker.descendants() if guardian_too else ()), worker])
        wait_for(lambda guardian_too=guardian_too: guardian_too or not any(runs.iterdir()))
        worker = start_worker()
        assert len(list(runs.iterdir())) == 1


def test_an_output_that_lies_too_deep_is_refused(site):
    job = shell("nest", f"mkdir -p {'a/' * 1200}; touch {'a/' * 1200}file", outputs=["a"])
    assert (
        "over 900 folders deep" in site.farm("run", write_jobs(site.folder / "j/j.toml", job), code=1).stdout
    )


def test_the_runtime_gets_its_own_numbers_for_a_containers_devices(namespaces, site):
    dev = site.folder / "dev"
    dev.mkdir()
    for name in ("null", "davinci4", "davinci10", "davinci_manager"):
        (dev / name).touch()
    container = f'mount --bind /dev/null {dev}/null && mount --rbind {dev} /dev && exec "$@"'
    script = 'echo "$1 $ASCEND_RT_VISIBLE_DEVICES" > ids'
    for devices, wanted, ids in (("", 2, "4,10 0,1"), ("10", 1, "10 1"), ("10,4", 2, "10,4 0,1")):
        job = shell("ids", script, "{device}", devices=wanted, outputs=["ids"])
        file = write_jobs(site.folder / "jobs/jobs.toml", job)
        command = ["unshare", "--mount", "--net", "sh", "-c", container, "sh", FARM, "run", file]
        site.spawn(command, FARM_DEVICES=devices).wait()
        assert contents(output_of(file) / "ids") == {"ids": f"{ids}\n".encode()}
