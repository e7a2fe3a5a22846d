import fcntl
import os
import pty
import signal
import subprocess

import psutil
import pytest

from farm.board.messages import PROTOCOL
from tests.faults.farm_under_test import DIAGNOSTIC, LEASE, ONE, POSTS_AT_ONCE, TWO, logged
from tests.harness import FARM, heed_signals, kill_all, wait_for
from tests.marks import slow_cases


def test_a_killed_workers_compilers_die_and_its_shard_runs_elsewhere(farm, cv):
    cv.control({"match": ".", "do": "hang", "times": 1})
    a, build = farm.worker("a"), farm.submit(ONE)
    wait_for(lambda: cv.events("child"))
    farm.worker("b")
    assert cv.calls()["still_running"] == 2
    a.kill()
    farm.finish(build, ONE)
    assert "trying again; on a, the worker stopped answering" in build.stderr
    wait_for(lambda: cv.calls()["still_running"] == 0)


def test_a_killed_worker_is_not_waited_for_but_one_that_is_slow_or_reconnects_is(site, farm, gate):
    site.env["FARM_LEASE"] = "50"
    gate.hold("a")
    a, build = farm.worker("a"), farm.submit(ONE)
    gate.call(1)
    farm.worker("b")
    farm.redis.client.client_kill_filter(_type="pubsub")
    farm.let_beat("a", 4)
    a.signal(signal.SIGSTOP)
    farm.let_beat("b", 5)
    assert gate.workers == "a"
    # As systemd does, and as the end of a container does.
    kill_all([*a.descendants(), a])
    ((_, expiry),) = farm.redis.client.zrange(*farm.keys("board:*:leases"), 0, -1, withscores=True)
    gate.call(2)
    assert farm.redis.client.time()[0] < expiry - 1
    farm.finish(build, ONE)
    assert gate.workers == "ab"


@pytest.mark.parametrize("log", ["a closed terminal", "a pipe that nobody reads", *slow_cases("a full disk")])
def test_a_log_that_cannot_be_written_costs_no_compile(site, farm, cv, gate, log):
    reader, writer = pty.openpty() if "terminal" in log else os.pipe()
    if "pipe" in log:
        os.write(writer, b"x" * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
    elif "disk" in log:
        os.dup2(os.open("/dev/full", os.O_WRONLY), writer)
    gate.hold("a")
    command = [FARM, "worker", "--name", "a", "--soc", cv.soc, "--slots", "2"]
    with subprocess.Popen(
        command, env=site.env, stderr=writer, start_new_session=True, preexec_fn=heed_signals
    ) as a:
        try:
            build = farm.submit(TWO, "--wait")
            gate.call(2)
            if "terminal" in log:
                os.close(reader)
            a.send_signal(signal.SIGHUP)
            wait_for(lambda: farm.paused("a") == "stopping")
            a.send_signal(signal.SIGHUP)
            farm.let_beat("a", 1)
            farm.worker("b")
            gate.release()
            assert a.wait(120) == 0
        finally:
            a.kill()
    farm.finish(build, TWO)
    assert gate.workers == "aa"


def test_a_build_whose_progress_cannot_be_written_goes_on(site, farm, cv):
    farm.worker("a")
    command = ["sh", "-c", 'exec "$@" 2> /dev/full', "sh", FARM, "submit", "--tree", cv.tree, "--ops", TWO]
    farm.finish(site.spawn(command), TWO)


def test_the_next_start_cleans_up_even_if_the_guardian_died_too(plain_folders, site, farm, gate):
    gate.hold("a")
    a, build = farm.worker("a"), farm.submit(ONE)
    orphan = gate.call(1)
    (left,) = site.folder.glob("a/scratch/*/a.runs/*")
    (guardian,) = [child for child in psutil.Process(a.pid).children() if child.pid != orphan.pid]
    guardian.kill()
    a.kill()
    assert orphan.is_running and left.exists()
    farm.worker("a")
    assert not orphan.is_running and not left.exists()
    gate.release()
    farm.finish(build, ONE)


def test_a_frozen_workers_late_failure_changes_nothing(farm, gate):
    gate.hold("a", "b")
    gate.spoil("a", DIAGNOSTIC)
    a, build = farm.worker("a"), farm.submit(ONE)
    late = gate.call(1)
    a.signal(signal.SIGSTOP)
    gate.release("a")
    farm.worker("b")
    wait_for(lambda: gate.workers == "ab" and not late.is_running)
    a.signal(signal.SIGCONT)
    logged(a, "result_too_late", "step_handed_back")
    gate.release("b")
    farm.finish(build, ONE)
    wait_for(lambda: farm.paused("a") == "")


def test_a_worker_that_was_cut_off_drops_its_compile_and_works_again(cluster, cv, gate):
    gate.hold("a", "b")
    a = cluster.start_worker("a", 1)
    build = cluster.submit("--ops", ONE, "--wait")
    stale = gate.call(1)
    cluster.network.cut("a")
    b = cluster.start_worker("b", 1)
    assert gate.call(2).worker == "b" and stale.is_running
    cluster.network.fix("a")
    logged(a, "step_handed_back")
    assert not stale.is_running
    gate.release()
    build.wait()
    b.kill()
    cluster.submit("--ops", TWO, "--wait").wait()
    assert gate.workers == "abaa"
    cv.check("--ops", f"{ONE},{TWO}")


@pytest.mark.slow
def test_a_compile_that_outlasts_many_leases_runs_once(farm, gate):
    gate.hold("a")
    farm.worker("a", slots=2)
    build = farm.submit(ONE)
    gate.call(1)
    farm.let_beat("a", 4 * LEASE)
    gate.release()
    farm.finish(build, ONE)
    assert gate.workers == "a"


def test_three_lost_leases_end_the_build_and_name_the_hosts(farm, gate):
    gate.hold(*"abc")
    workers = {name: farm.worker(name) for name in "abc"}
    build = farm.submit(ONE)
    for number in (1, 2, 3):
        workers[gate.call(number).worker].kill()
    assert f"lost its lease three times in a row, on {', '.join(gate.workers)}." in build.wait(3).stdout


def test_when_the_last_worker_leaves_only_a_waiting_build_goes_on(site, farm, gate):
    gate.hold("a")
    site.env["FARM_WORKER_GRACE"] = "2"
    a, patient = farm.worker("a", slots=3), farm.submit(ONE, "--wait")
    hasty = farm.submit(TWO, "--output", site.folder / "other")
    gate.call(3)
    a.kill()
    assert "No worker is connected" in hasty.wait(3).stdout
    logged(patient, "Waiting for a worker with soc ascend950")
    farm.worker("b")
    farm.finish(patient, ONE)


def test_sigterm_lets_the_running_compile_finish_and_starts_no_other(farm, gate):
    gate.hold("a")
    a, build = farm.worker("a"), farm.submit(TWO, "--threads", 1)
    gate.call(1)
    a.signal(signal.SIGTERM)
    wait_for(lambda: farm.paused("a") == "stopping")
    gate.release()
    assert "step_built" in a.wait().stderr
    assert farm.paused("a") is None
    farm.worker("b")
    farm.finish(build, TWO)
    assert gate.workers == "ab"


def test_a_second_sigterm_hands_the_work_back_without_waiting_for_its_lease(site, farm, gate):
    gate.hold("a")
    site.env["FARM_LEASE"] = "3600"
    a, build = farm.worker("a"), farm.submit(ONE)
    running = gate.call(1)
    a.signal(signal.SIGTERM)
    logged(a, "stopping")
    a.signal(signal.SIGTERM)
    a.wait()
    assert not running.is_running
    farm.worker("b")
    farm.finish(build, ONE)
    assert "trying again" not in build.stderr


@pytest.mark.slow
def test_a_worker_that_gets_no_messages_leaves_instead_of_holding_up_builds(farm):
    a = farm.worker("a")
    farm.redis.client.execute_command("ACL", "SETUSER", "default", "-lpush")
    build = farm.submit(ONE, FARM_WORKER_GRACE=1)
    assert "Celery receives no messages" in a.wait(3).stderr
    assert "No worker is connected" in build.wait(3).stdout


def test_a_worker_that_hears_of_tiling_keys_while_it_starts_waits_for_celery(farm):
    build = farm.submit(ONE, **POSTS_AT_ONCE)
    wait_for(lambda: farm.keys("board:*:ticket:*"))
    farm.redis.client.rpush(f"farm:board:{PROTOCOL}:inbox:a", *['{"what":"look"}'] * 20_000)
    a = farm.worker("a")
    wait_for(lambda: not (a.is_running and build.is_running))
    assert a.is_running, a.stderr
    farm.finish(build, ONE)


def test_a_name_in_use_on_the_farm_is_refused(site, farm):
    farm.worker("a")
    twin = site.farm("worker", "--name", "a", code=2, FARM_HOME=site.folder / "twin")
    assert "A worker named a is already on this farm" in twin.stderr
