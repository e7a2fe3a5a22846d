import pytest

from tests.faults.farm_under_test import DIAGNOSTIC, NO_HEADER, ONE, THREE, TWELVE, TWO, logged
from tests.harness import wait_for


def test_a_hung_compile_is_killed_with_its_child(farm, cv):
    cv.control({"match": ".", "do": "hang"})
    farm.worker("a")
    (failure,) = farm.submit(ONE, "--timeout", 8, "--json").wait(1).json["failures"]
    assert failure["state"] == "timed_out"
    assert cv.events("child")
    wait_for(lambda: cv.calls()["still_running"] == 0)


def test_a_killed_compile_moves_to_another_host_with_more_memory(farm, cv, gate):
    cv.control({"match": ".", "do": "kill", "times": 1})
    gate.hold("a", "b")
    farm.worker("a")
    build = farm.submit(ONE, FARM_DEFAULT_MEMORY="1GiB")
    gate.call(1)
    farm.worker("b")
    gate.release("a")
    assert gate.call(2).worker == "b"
    (ticket,) = farm.keys("board:*:ticket:*")
    assert int(farm.redis.client.hget(ticket, "memory")) == 2 << 30
    gate.release()
    farm.finish(build, ONE)
    assert farm.paused("a") == ""


def test_a_kill_by_any_sign_gets_three_attempts_and_then_an_error_that_lists_them(
    either_isolation, site, farm, gate
):
    farm.worker("a")
    signs = {
        "kill -9 $$": "asc_opc died of signal 9",
        "exit 137": "asc_opc "
        + ("exited 137" if site.env["FARM_ISOLATION"] == "off" else "died of signal 9"),
        "echo 'make: *** [k.o] Killed'; exit 1": "a child of asc_opc was killed",
    }
    by_attempt = "".join(f"{number}) {script};; " for number, script in enumerate(signs, 1))
    gate.spoil("a", f"case $(wc -l < $gate/calls) in {by_attempt}esac")
    (failure,) = farm.submit(ONE, "--json").wait(3).json["failures"]
    assert all(f"on a, {words}" in failure["message"] for words in signs.values())
    assert len(gate.calls) == 3


def test_a_diagnostic_is_not_retried_and_a_failure_on_both_hosts_blames_neither(farm, cv, gate):
    farm.worker("a")
    farm.worker("b")
    cv.control({"match": ".", "do": "fail"})
    said = farm.submit(ONE).wait(1).stdout
    assert len(gate.calls) == 1
    assert "undeclared identifier" in said and f"(ascend950) on {gate.workers}\n" in said
    cv.control({"match": ".", "do": "silent"})
    assert "(ascend950) on a, b\n    asc_opc exited 0, but" in farm.submit(ONE).wait(1).stdout
    assert sorted(gate.workers[1:]) == ["a", "b"]
    farm.let_beat("a", 1)
    assert not farm.keys("board:*:suspicions:*") and farm.paused("a") == ""


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("exit 0", "asc_opc exited 0, but"),
        ("echo 'An OSError occurred: no libz, when load tiling so x'", "cannot load the tiling library"),
    ],
    ids=["unexplained", "unloadable"],
)
def test_a_host_that_alone_fails_is_quarantined_until_the_action_passes_there(farm, gate, script, words):
    gate.hold("a")
    gate.spoil("a", script)
    a, build = farm.worker("a", FARM_PROBATION=1), farm.submit(ONE)
    gate.call(1)
    farm.worker("b")
    gate.release()
    farm.finish(build, ONE)
    assert words in wait_for(lambda: farm.paused("a")) and "quarantined" in farm.paused("a")
    gate.spoil("a", "")
    wait_for(lambda: farm.paused("a") == "")
    logged(a, "passed=True")


def test_a_host_that_lacks_a_system_header_fails_no_build_and_is_quarantined(farm, gate):
    gate.spoil("a", NO_HEADER)
    farm.worker("a", slots=2)
    farm.worker("b")
    farm.finish(farm.submit(TWELVE), TWELVE)
    assert "'cstdint' file not found" in wait_for(lambda: farm.paused("a"))
    before = gate.workers.count("a")
    farm.finish(farm.submit(THREE), THREE)
    assert gate.workers.count("a") == before


def test_a_failure_that_may_be_the_hosts_waits_for_a_worker_that_has_just_dropped_out(site, farm, gate):
    site.env["FARM_LEASE"] = "30"
    gate.spoil("a", NO_HEADER)
    gate.hold("a")
    farm.worker("a")
    build = farm.submit(ONE)
    call, b = gate.call(1), farm.worker("b")
    farm.let_beat("a", 1)
    b.popen.terminate()
    b.wait()
    gate.release()
    wait_for(lambda: not call.is_running)
    farm.worker("b")
    farm.finish(build, ONE)


def test_a_compiler_that_fails_by_chance_costs_no_worker(farm, cv, gate):
    cv.control({"match": ".", "do": "silent", "times": 1})
    gate.hold("a", "b")
    workers, build = [farm.worker(name) for name in "ab"], farm.submit(TWELVE)
    gate.call(2)
    gate.release()
    farm.finish(build, TWELVE)
    wait_for(lambda: not farm.keys("board:*:suspicions:*"))
    for worker in workers:
        logged(worker, "passed=True")
        assert "worker_paused" not in worker.stderr


def test_a_quarantined_worker_gets_the_work_that_has_no_other(farm, gate):
    gate.spoil("a", f'case "$*" in *iou3d.py*) {NO_HEADER};; esac')
    gate.hold("a")
    farm.worker("a", FARM_WORKER_GRACE=3)
    build = farm.submit(ONE)
    gate.call(1)
    b = farm.worker("b")
    gate.release()
    build.wait()
    wait_for(lambda: farm.paused("a"))
    b.popen.terminate()
    b.wait()
    bystander = farm.submit(TWO)
    farm.finish(bystander, f"{ONE},{TWO}")
    assert "Only quarantined workers have" in bystander.stderr and "quarantined" in farm.paused("a")


def test_a_line_of_megabytes_delays_no_other_compile(site, farm, gate):
    gate.hold("a")
    a, other = farm.worker("a", slots=2), farm.submit(ONE, "--output", site.folder / "other")
    gate.call(1)
    noise = "yes '*** 1% http://' | head -c 2500000 | tr -d '\\n'"
    (gate.folder / "a.lock").unlink()
    gate.spoil("a", f"{noise}; {DIAGNOSTIC}")
    failed = farm.submit(TWO).wait(1)
    assert "error: spoiled" in failed.stdout and len(failed.output) < 20_000
    gate.spoil("a", "")
    gate.release()
    other.wait()
    assert "trying again" not in other.stderr and "step_handed_back" not in a.stderr


def test_a_kernel_built_without_its_tiling_library_is_never_published(farm, cv):
    cv.control({"match": ".", "do": "unloadable"})
    farm.worker("a")
    assert "on a, the host cannot load the tiling library" in farm.submit(THREE).wait(3).stdout
    assert not list(cv.root.rglob("*.o"))
    cv.control()
    farm.finish(farm.submit(THREE), THREE)
