import pytest

from tests.faults.farm_under_test import ONE, THREE
from tests.harness import wait_for


def test_a_hung_compile_is_killed_with_its_child(farm, cv):
    cv.control({"match": ".", "do": "hang"})
    farm.worker("a")
    (failure,) = farm.submit(ONE, "--timeout", 4, "--json").wait(1).json["failures"]
    assert failure["state"] == "timed_out"
    assert '"child"' in (cv.folder / "calls.jsonl").read_text()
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


def test_a_kill_by_any_sign_gets_three_attempts_and_then_an_error_that_lists_them(farm, gate):
    farm.worker("a")
    signs = {
        "kill -9 $$": "asc_opc died of signal 9",
        "exit 137": "asc_opc exited 137",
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
    assert "undeclared identifier" in farm.submit(ONE).wait(1).stdout
    assert len(gate.calls) == 1
    cv.control({"match": ".", "do": "silent"})
    assert "asc_opc exited 0, but" in farm.submit(ONE).wait(1).stdout
    assert sorted(gate.workers[1:]) == ["a", "b"]
    farm.let_beat("a", 1)
    assert not farm.keys("board:*:quarantine") and farm.paused("a") == ""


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
    wait_for(lambda: "passed=False" in a.stderr)
    assert "quarantined" in farm.paused("a") and words in farm.paused("a")
    gate.spoil("a", "")
    wait_for(lambda: farm.paused("a") == "")
    assert "passed=True" in a.stderr


def test_a_kernel_built_without_its_tiling_library_is_never_published(farm, cv):
    cv.control({"match": ".", "do": "unloadable"})
    farm.worker("a")
    assert "on a, the host cannot load the tiling library" in farm.submit(THREE).wait(3).stdout
    assert not list(cv.root.rglob("*.o"))
    cv.control()
    farm.finish(farm.submit(THREE), THREE)
