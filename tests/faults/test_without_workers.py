"""A farm that cannot build, and a worker's probes."""

import os
import signal
import time
from http.client import HTTPConnection

from tests.faults.farm_under_test import ONE, TWO, logged
from tests.harness import free_port, wait_for
from tests.job_files import shell, write_jobs
from workers.health import STUCK_AFTER_SECONDS, Health


def test_local_builds_here_and_the_errors_of_a_farm_name_it(site, farm, cv):
    site.env["FARM_WORKER_GRACE"] = "0.1"
    assert "pass --local" in farm.submit(ONE).wait(3).stdout
    farm.finish(build := farm.submit(ONE, "--local", "--json"), ONE)
    assert site.farm("status", "mine", "--json").json["build"] == build.json["build"]
    farm.redis.stop()
    assert "pass --local" in farm.submit(TWO).wait(3).stderr
    assert build.json["build"] in site.farm("attach", "mine", code=3).stderr
    assert ONE in site.farm("logs", build.json["build"]).stdout
    assert build.json["build"] in site.farm("status", "--local").stdout


def test_local_fallback_uses_the_farm_if_it_can_and_else_its_cache_and_this_host(site, farm, gate):
    site.env["FARM_LOCAL_FALLBACK"] = "true"
    a = farm.worker("a")
    farm.finish(build := farm.submit(ONE, "--json"), ONE)
    assert build.json["warnings"] == []
    a.signal(signal.SIGTERM)
    a.wait()
    site.worker("b", "--soc", "ascend910b")
    farm.finish(build := farm.submit(f"{ONE},{TWO}", "--json"), f"{ONE},{TWO}")
    assert "No worker of the farm has its toolkit for ascend950" in build.json["warnings"][0]
    assert [call.worker for call in gate.calls] == ["a", "local", "local"]
    farm.redis.stop()
    farm.finish(build := farm.submit(TWO), TWO)
    assert "runs on this host" in build.stderr and "unreachable" in build.stderr


def test_local_fallback_serves_a_job_whose_toolkit_no_worker_has(site, farm):
    site.worker("a", PATH=os.defpath, ASCEND_HOME_PATH="")
    file = write_jobs(site.folder / "jobs.toml", shell("needy", "true", requires=["cann"]))
    assert "runs on this host" in site.farm("run", file, FARM_LOCAL_FALLBACK="true").stderr


def test_no_build_waits_for_a_worker_that_has_left_for_good(site, farm):
    site.worker("a")
    b = site.worker("b", "--exit-when-idle", 3600)
    first = shell("first", f"touch {site.folder}/begun; until [ -e {site.folder}/go ]; do sleep 0.1; done")
    file = write_jobs(
        site.folder / "jobs.toml", first, shell("each", "true", after=["first"], on="every-host")
    )
    build = site.start("run", file, "--wait", FARM_WORKER_GRACE=0.1)
    wait_for((site.folder / "begun").exists)
    farm.let_beat("a", 2)
    b.kill()
    (site.folder / "go").touch()
    assert "no worker has worker b" in build.wait(3).stdout


def test_a_frozen_redis_does_not_hold_a_worker_past_its_deadline(site, farm):
    a = farm.worker("a", "--stop-within", 0.1)
    farm.redis.process.signal(signal.SIGSTOP)
    a.signal(signal.SIGTERM)
    assert "worker_stopped" not in a.wait().stderr


def test_a_worker_is_alive_while_redis_is_away_and_ready_only_while_it_takes_work(site, farm):
    def probe(path):
        (connection := HTTPConnection("127.0.0.1", port)).request("GET", path)
        with connection.getresponse() as response:
            return response.status, response.read().decode().strip()

    farm.redis.stop()
    worker = site.start("worker", "--name", "a", "--health-port", port := free_port())
    logged(worker, "waiting_for_redis")
    assert (probe("/live"), probe("/ready")) == ((200, "starting"), (503, "starting"))
    assert "Choose another health_port" in site.farm("worker", "--health-port", port, code=2).stderr
    logged(other := site.start("worker"), "waiting_for_redis")
    other.signal(signal.SIGTERM)
    other.wait()
    farm.redis.start()
    wait_for(lambda: probe("/ready") == (200, "ready"))
    farm.board.drain("a")
    wait_for(lambda: probe("/ready") == (503, "paused"))
    farm.redis.stop()
    wait_for(lambda: probe("/live") == (200, "waiting for Redis"))


def test_a_worker_whose_loop_stands_still_is_not_alive():
    (health := Health()).last_turn = lambda: time.monotonic() - STUCK_AFTER_SECONDS - 1
    assert health.answer("/live") == (503, "stuck")
