import signal
import sys

from tests.faults.farm_under_test import ONE, THREE, TWO, logged
from tests.harness import wait_for


def test_a_killed_coordinators_work_is_dropped_unless_another_build_wants_it(site, farm, cv, gate):
    gate.hold("a")
    farm.worker("a", slots=3)
    other = farm.submit(ONE, "--output", site.folder / "other")
    shared = gate.call(1)
    doomed = farm.submit(f"{ONE},{THREE}")
    gate.call(3)
    wait_for(lambda: len(farm.keys("board:*:ticket:*")) == 4)
    doomed.kill()
    wait_for(lambda: len(farm.keys("board:*:ticket:*")) == 1)
    wait_for(lambda: [call for call in gate.calls if call.is_running] == [shared])
    gate.release()
    other.wait()
    cv.check("--ops", ONE, "--output", site.folder / "other")
    assert len(gate.calls) == 3
    farm.finish(farm.submit(f"{ONE},{THREE}"), f"{ONE},{THREE}")
    assert {key.split(b":")[3] for key in farm.keys("board:*")} <= {
        b"toolkit",
        b"clock",
        b"arches",
        b"idle",
        b"last-seen",
        b"connected",
        b"disconnected",
    }


def test_a_coordinator_that_wakes_after_its_build_expired_posts_it_again(farm, gate):
    gate.hold("a")
    farm.worker("a")
    build = farm.submit(TWO)
    dropped = gate.call(1)
    build.signal(signal.SIGSTOP)
    wait_for(lambda: not dropped.is_running)
    gate.release()
    build.signal(signal.SIGCONT)
    farm.finish(build, TWO)


def test_the_second_build_into_a_root_waits_and_says_for_whom(site, farm, cv, gate):
    gate.hold("a")
    farm.worker("a")
    first = farm.submit(ONE, "--json")
    lock = cv.root / ".farm/lock"
    wait_for(lambda: lock.exists() and lock.read_text())
    second = farm.submit(TWO)
    logged(second, f"process {first.pid}), which is writing to {cv.root}")
    (wait,) = wait_for(lambda: site.farm("status", "last", "--json").json["waits"])
    gate.release()
    assert f"Waiting for build {first.wait().json['build']}" in second.stderr
    assert (wait["cause"], wait["builds"]) == ("lock", [first.json["build"]])
    farm.finish(second, f"{ONE},{TWO}")


# The command, on an output disk where a swap stalls half-way until the build has been cancelled.
STALLED_SWAP = """
import pathlib, threading
from farm.cli.main import main
from farm.system.threads import WorkThread

closing = threading.Event()

def close(thread, *args, real=WorkThread.close):
    closing.set()
    real(thread)

def rename(path, target, real=pathlib.Path.rename):
    real(path, target)
    if "aside" in target.parts and target.is_dir():
        open("stalled", "w").close()
        closing.wait()

WorkThread.close, pathlib.Path.rename = close, rename
main()
"""


def test_a_cancel_leaves_no_operator_between_its_old_files_and_its_new(site, farm, cv):
    farm.worker("a")
    farm.finish(farm.submit(ONE), ONE)
    next(cv.root.rglob("*.o")).write_bytes(b"an older build's")
    build = site.spawn([sys.executable, "-c", STALLED_SWAP, "submit", "--tree", cv.tree, "--ops", ONE])
    wait_for((site.folder / "stalled").exists)
    site.farm("cancel", "last")
    build.wait(130)
    cv.check("--ops", ONE)
