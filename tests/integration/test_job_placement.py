"""Jobs on a farm of several workers: exclusive cores and devices, fairness, and a run on every host."""

import os
import signal

import psutil
import pytest

from farm.services import Services
from farm.settings import Settings
from tests.harness import wait_for
from tests.job_files import contents, counts, need_two_cores, output_of, shell, write_jobs

# Takes a lock of its own on its core and its device, and notes it if either was held. Job 0 first hangs.
HOLD = """
cd "$1"
core=$(awk '/Cpus_allowed_list/ {print $2}' /proc/self/status)
exec 100> "core-$core" 101> "device-$VISIBLE"
flock -n 100 && flock -n 101 || echo "$2 on $core and $VISIBLE" >> clashes
if [ "$2" = 0 ] && [ ! -e hung ]; then echo $$ > pid; mv pid hung; exec sleep 600; fi
echo "$2" >> ran
sleep 0.05
"""


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def test_no_two_jobs_share_a_core_or_a_device_even_when_a_worker_is_killed(site):
    need_two_cores()
    site.redis()
    site.env |= {"FARM_LEASE": "5", "FARM_DEVICE_VARIABLE": "VISIBLE"}
    devices = [f"{name}{os.getpid()}" for name in "xy"]
    flags, marks = ("--slots", 2, "--devices", ",".join(devices)), site.folder
    job = {"name": "hold-{n}", "command": ["bash", "-c", HOLD, "hold", str(marks), "{n}"], "cores": 1}

    def start(name, numbers):
        file = write_jobs(site.folder / name / "jobs.toml", job | {"devices": 1, "matrix": {"n": numbers}})
        return site.start("run", file, "--json")

    doomed = site.worker("a", *flags)
    first = start("first", [0])
    orphan = psutil.Process(int(wait_for(lambda: lines(marks / "hung"))[0]))
    try:
        # With the guardian gone too, nothing stops the job, and only its inherited locks protect it.
        for child in psutil.Process(doomed.pid).children():
            if any(word.endswith("guardian.py") for word in child.cmdline()):
                child.kill()
        doomed.kill()
        survivor = site.worker("b", *flags)
        second = start("second", list(range(1, 41)))
        wait_for(lambda: "job_waiting" in survivor.stderr or lines(marks / "clashes"))
        assert orphan.status() != psutil.STATUS_ZOMBIE
        site.worker("a", *flags)
        assert (counts(first.wait()), counts(second.wait())) == ({"built": 1}, {"built": 40})
    finally:
        if orphan.is_running():
            orphan.kill()
    assert not lines(marks / "clashes")
    assert sorted(path.name for path in marks.glob("device-*")) == [f"device-{id}" for id in devices]


def small_jobs(site, **keys):
    """They keep a worker busy for a long time, unless the large job has run."""
    script = 'grep -q large "$1" || sleep 0.4; echo small >> "$1"'
    (site.folder / "order").touch()
    return shell("small-{n}", script, site.folder / "order", matrix={"n": list(range(60))}, **keys)


def large_job(site, **keys):
    return shell("large", 'echo large >> "$1"', site.folder / "order", **keys)


def assert_large_was_not_last(site):
    assert lines(site.folder / "order").index("large") < 55


def test_a_large_job_is_not_starved_by_small_ones_of_its_build(site):
    need_two_cores()
    # With a core of its own, the first job goes ahead of the small ones, which then fill its place.
    jobs = [small_jobs(site), shell("first", "sleep 0.2", cores=1), large_job(site, cores=2, after=["first"])]
    site.farm("run", write_jobs(site.folder / "jobs/all.toml", *jobs), "-j", 2)
    assert_large_was_not_last(site)


@pytest.mark.parametrize("worker", ["a", "b"], ids=["on_its_worker", "on_another_worker_of_the_host"])
def test_a_large_job_is_not_starved_by_another_build(site, worker):
    need_two_cores()
    site.redis()
    for name in {"a", worker}:
        site.worker(name, "--slots", 2, "--label", name, "--devices", f"p{os.getpid()},q{os.getpid()}")
    small = write_jobs(site.folder / "jobs/small.toml", small_jobs(site, requires=["a"], devices=1))
    large = write_jobs(site.folder / "jobs/large.toml", large_job(site, requires=[worker], devices=2))
    busy = site.start("run", small)
    wait_for(lambda: lines(site.folder / "order"))
    site.farm("run", large)
    busy.wait()
    assert_large_was_not_last(site)


def test_a_host_that_is_paused_or_leaves_shows_among_the_results(site):
    redis = site.redis()
    site.env |= {"FARM_WORKER_GRACE": "2", "FARM_PASS_ENV": "WHO"}
    workers = {name: site.worker(name, "--label", "rack", WHO=name) for name in ("good", "leaves", "paused")}
    script = 'echo $WHO > who; if [ -e "$1" ] && [ $WHO = leaves ]; then rm "$1"; sleep 600; fi'
    job = shell("check", script, site.folder / "hang", on="every-host", requires=["rack"], outputs=["who"])
    nowhere = shell("nowhere", "true", on="every-host", requires=["gpu"], optional=True)
    file = write_jobs(site.folder / "jobs/hosts.toml", job, nowhere)
    assert counts(site.farm("run", file, "--json")) == {"built": 3, "skipped": 1}

    board = Services(Settings(redis_url=redis.url)).board
    board.drain("paused")
    wait_for(lambda: any(worker.paused for worker in board.workers()))
    (site.folder / "hang").touch()
    run = site.start("run", file, "-k", "--json", "--only", "check")
    wait_for(lambda: not (site.folder / "hang").exists())
    for number in (signal.SIGTERM, signal.SIGINT):
        workers["leaves"].signal(number)

    failures = {step["name"]: step["message"] for step in run.wait(3).json["failures"]}
    assert failures.keys() == {"check@leaves", "check@paused"} and "drained" in failures["check@paused"]
    assert contents(output_of(file) / "check") == {"good/who": b"good\n"}
