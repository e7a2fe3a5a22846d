import contextlib
import os
import shutil
import signal
import time

import pytest

from farm.services import Services
from farm.settings import Settings
from farm.system.redis_client import SOCKET_TIMEOUT
from tests.faults.farm_under_test import DIAGNOSTIC, LEASE, ONE, THREE, TWO, logged
from tests.harness import free_port, wait_for
from tests.job_files import shell, write_jobs
from tests.marks import slow_cases


def back_up(server):
    shutil.copytree(server.folder / "appendonlydir", server.folder / "backup")


def go_back(server):
    """Restarts Redis with its backup, or with nothing if it has none."""
    server.stop()
    shutil.rmtree(server.folder / "appendonlydir")
    if (server.folder / "backup").exists():
        (server.folder / "backup").rename(server.folder / "appendonlydir")
    server.start()


def test_running_compiles_survive_an_outage_longer_than_their_leases(farm, gate):
    gate.hold("a")
    a, build = farm.worker("a", slots=2), farm.submit(THREE)
    gate.call(2)
    farm.redis.stop()
    overdue = time.monotonic() + LEASE + 1
    logged(a, "redis_away")
    wait_for(lambda: time.monotonic() > overdue)
    farm.redis.start()
    farm.let_beat("a", LEASE + 1)
    gate.release()
    farm.finish(build, THREE)
    assert gate.workers == "aaa"


@pytest.mark.parametrize("data", ["empty", "older"])
def test_a_build_finishes_though_redis_loses_its_inputs_and_results(farm, gate, data):
    gate.hold("a", "b")
    farm.worker("a")
    build = farm.submit(THREE)
    gate.call(1)
    if data == "older":
        back_up(farm.redis)
    # Two kernels are built and forgotten, while the third runs.
    farm.worker("b")
    gate.release("b")
    journals = Services(Settings(redis_url=farm.redis.url)).journals
    wait_for(lambda: journals.find("last").counts.get("built") == 2)
    go_back(farm.redis)
    logged(build, "Posting its work again")
    gate.release()
    farm.finish(build, THREE)
    assert len(gate.calls) >= 5
    wait_for(lambda: len(farm.board.workers()) == 2)


def test_a_failing_build_does_not_wait_for_a_start_that_redis_has_forgotten(farm, gate):
    gate.hold("a", "b")
    farm.worker("a")
    build = farm.submit(TWO)
    gate.call(1)
    back_up(farm.redis)
    b = farm.worker("b")
    gate.call(2)
    farm.let_beat("b", 1)
    b.kill()
    go_back(farm.redis)
    gate.spoil("a", DIAGNOSTIC)
    gate.release()
    assert "error: spoiled" in build.wait(1, patience=120).stdout


def test_a_worker_takes_work_again_after_redis_host_reboots_without_a_word(cluster, cv):
    a = cluster.start_worker("a", 1)
    wait_for(lambda: any(client["cmd"] == "brpop" for client in cluster.redis.client_list()))
    # Frozen between two answers, the consumer has nothing to send again, which would reveal the reboot.
    cluster.redis.client_pause(600_000, all=False)
    wait_for(lambda: "redis_away" in a.stderr)
    cluster.network.cut("redis")
    cluster.stop_redis("empty")
    cluster.network.reboot("redis")
    cluster.start_redis()
    cluster.submit("--ops", ONE, "--wait").wait(patience=120)
    cv.check("--ops", ONE)


def test_a_redis_that_stays_away_ends_the_build_but_not_the_worker(farm, gate):
    gate.hold("a")
    farm.worker("a", FARM_REDIS_GRACE=2)
    build = farm.submit(ONE, FARM_REDIS_GRACE=2)
    gate.call(1)
    farm.redis.stop()
    said = build.wait(3).stderr
    assert f"error: Redis at {farm.redis.url} is unreachable" in said and "(redis_grace)" in said
    assert "is unreachable" in farm.submit(ONE).wait(3).stderr
    gate.release()
    farm.redis.start()
    farm.finish(farm.submit(ONE, "--wait"), ONE)


def test_a_full_redis_ends_the_build_with_the_cause_and_can_be_trimmed(site, farm, gate):
    gate.hold("a")
    farm.worker("a")
    build = farm.submit(ONE, FARM_REDIS_GRACE=2)
    gate.call(1)
    farm.redis.client.config_set("maxmemory", 1)
    gate.release()
    assert f"error: Redis at {farm.redis.url} is full. Raise its maxmemory" in build.wait(3).stderr
    site.farm("cache", "gc", "--limit", 1)
    farm.redis.client.config_set("maxmemory", 0)
    farm.finish(farm.submit(ONE, "--wait"), ONE)


@contextlib.contextmanager
def as_replica(client):
    # Of a primary that never answers, so that it keeps its data.
    client.replicaof("127.0.0.1", free_port())
    yield
    client.replicaof("NO", "ONE")


@contextlib.contextmanager
def as_stale_replica(client):
    client.config_set("replica-serve-stale-data", "no")
    with as_replica(client):
        yield


@contextlib.contextmanager
def short_of_replicas(client):
    client.config_set("min-replicas-to-write", 1)
    yield
    client.config_set("min-replicas-to-write", 0)


@pytest.mark.parametrize("refusing", [as_replica, *slow_cases(as_stale_replica, short_of_replicas)])
def test_a_redis_that_refuses_for_a_while_is_an_outage_like_any_other(site, farm, cv, gate, refusing):
    gate.hold("a")
    a, build = farm.worker("a", slots=2), farm.submit(THREE)
    gate.call(2)
    with refusing(farm.redis.client):
        late = farm.submit(ONE, "--output", site.folder / "other", "--wait")
        gate.release()
        for process in (a, build, late):
            logged(process, "redis_away")
        # Long enough for Celery to lose patience, if it would.
        over = time.monotonic() + LEASE
        wait_for(lambda: time.monotonic() > over)
    farm.finish(build, THREE)
    late.wait()
    assert gate.workers == "aaaa" and a.is_running and "Traceback" not in a.stderr


@pytest.mark.parametrize(
    "kind", ["ticket:*", "events:*", "build*", *slow_cases("queue*", "leases", "posted:*")]
)
def test_a_build_recovers_from_the_eviction_of_any_kind_of_key(farm, gate, kind):
    gate.hold("a")
    a, build = farm.worker("a"), farm.submit(THREE)
    gate.call(1)
    a.kill()
    farm.redis.client.delete(*farm.keys(f"board:*:{kind}"))
    farm.worker("b")
    farm.finish(build, THREE)


def test_a_build_whose_tickets_keep_vanishing_ends_with_the_fix(farm, gate):
    gate.hold("a")
    farm.worker("a")
    build = farm.submit(ONE)

    def evict():
        farm.redis.client.delete("nothing", *farm.keys("board:*:ticket:*"), *farm.keys("board:*:leases"))
        return not build.is_running

    wait_for(evict)
    assert "maxmemory-policy noeviction" in build.wait(3).stderr


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru", "allkeys-lru", "allkeys-random"])
def test_a_file_that_redis_has_no_room_for_ends_the_build_with_the_fix(site, policy):
    site.redis("--maxmemory", "12mb", "--maxmemory-policy", policy)
    site.worker("a")
    file = write_jobs(site.folder / "jobs/jobs.toml", shell("read", "true", inputs=["large"]))
    (file.parent / "large").write_bytes(os.urandom(30 << 20))
    assert "maxmemory" in site.farm("run", file, code=3, FARM_REDIS_GRACE=2).output


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru"])
def test_a_build_can_be_cancelled_while_redis_is_full(site, farm, gate, policy):
    gate.hold("a")
    farm.worker("a")
    build = farm.submit(ONE, FARM_REDIS_GRACE=3600)
    gate.call(1)
    farm.redis.client.config_set("maxmemory-policy", policy)
    farm.redis.client.config_set("maxmemory", 1)
    logged(build, "is full")
    assert "is cancelled" in site.farm("cancel", "last").stdout
    build.wait(130)


def test_uploads_over_a_slow_link_are_sent_once_and_leases_hold(site, cluster):
    site.env["FARM_LEASE"] = "10"
    a = cluster.start_worker("a", 12)
    cluster.network.limit("a", "16mbit")
    script = "head -c 3000000 /dev/urandom > made"
    job = shell("make-{n}", script, matrix={"n": list(range(12))}, outputs=["made"])
    run = cluster.start_command("run", write_jobs(site.folder / "jobs/jobs.toml", job), "--wait").wait()
    assert "trying again" not in run.stderr and "redis_away" not in a.stderr
    assert cluster.redis.info("stats")["total_net_input_bytes"] < 13 * 3_000_000


@pytest.mark.slow
def test_a_build_that_uploads_slowly_is_not_cut_shows_as_running_and_can_be_cancelled(site, cluster):
    site.env["FARM_LEASE"] = "10"
    cluster.start_worker("a", 1)
    # One chunk then takes longer than any small command may.
    cluster.network.limit("submitter", "1mbit")
    file = write_jobs(site.folder / "jobs/jobs.toml", shell("read", "true", inputs=["large"]))
    (file.parent / "large").write_bytes(os.urandom(100 << 20))
    run = cluster.start_command("run", file, "--wait")
    wait_for(lambda: cluster.redis.keys("farm:store:*.tmp"))
    cancel_while_it_shows_as_running(site, cluster, run)


def cancel_while_it_shows_as_running(site, cluster, run):
    url, later = f"unix://{cluster.socket}", time.time() + 2 * SOCKET_TIMEOUT
    journals = Services(Settings(redis_url=url)).journals
    wait_for(lambda: journals.find("last").updated > later)
    assert "is cancelled" in site.farm("cancel", "last", FARM_REDIS_URL=url).stdout
    assert "redis_away" not in run.wait(130).stderr


def test_a_build_can_be_cancelled_while_redis_evicts_the_request(site, farm, gate):
    gate.hold("a")
    farm.worker("a")
    build = farm.submit(ONE)
    gate.call(1)
    build.signal(signal.SIGSTOP)
    cancel = site.start("cancel", "last")
    farm.redis.client.delete(*wait_for(lambda: farm.keys("store:*.cancel")), *farm.keys("store:*:builds*"))
    build.signal(signal.SIGCONT)
    assert "is cancelled" in cancel.wait().stdout
    build.wait(130)


def test_a_build_that_publishes_slowly_shows_as_running_and_can_be_cancelled(site, cluster):
    site.env["FARM_LEASE"] = "10"
    a = cluster.start_worker("a", 1)
    cluster.network.limit("submitter", "1mbit")
    job = shell("make", "head -c 50000000 /dev/urandom > made", outputs=["made"])
    run = cluster.start_command("run", write_jobs(site.folder / "jobs/jobs.toml", job), "--wait")
    logged(a, "step_built")
    cancel_while_it_shows_as_running(site, cluster, run)
