import contextlib
import shutil
from pathlib import Path

import pytest
import zstandard

from tests.faults.cluster import covering
from tests.faults.farm_under_test import ONE, THREE, TWELVE
from tests.harness import FARM, wait_for
from tests.trees import contents


def seen_by(process, path):
    return Path(f"/proc/{process.pid}/root{path}")


@pytest.mark.parametrize("place", ["the same Redis", "a second Redis", "a directory"])
def test_a_worker_that_cannot_see_the_tree_builds_it_through_the_store(namespaces, site, farm, cv, place):
    second, folder = site.redis(), site.folder / "shared"
    site.env["FARM_STORE"] = {"a second Redis": second.url, "a directory": str(folder)}.get(place, "")
    worker = farm.confined_worker("a", covering([cv.tree, site.folder / "home"]))
    assert not list(seen_by(worker, cv.tree).iterdir())
    farm.finish(farm.submit(THREE), THREE)
    used = {"the same Redis": farm.keys("store:*"), "a second Redis": second.client.keys()}
    assert [name for name, found in {**used, "a directory": folder.exists()}.items() if found] == [place]


def test_a_worker_with_another_store_is_named(site, farm):
    farm.worker("a", FARM_STORE=site.folder / "elsewhere")
    assert "a cannot find its inputs. Give workers and" in farm.submit(ONE).wait(3).stdout


@pytest.mark.parametrize("damage", ["missing", "garbled", "swapped"])
def test_damaged_inputs_are_sent_again_and_damaged_results_built_again(farm, cv, gate, damage):
    first = farm.worker("a", slots=2)
    farm.finish(farm.submit(TWELVE), TWELVE)
    before = contents(cv.root)
    shutil.rmtree(cv.root)
    # A new worker has no copy of the inputs.
    first.popen.terminate()
    first.wait()
    farm.worker("b", slots=2)
    wrong = b"garbage" if damage == "garbled" else zstandard.compress(b"another file")
    for key in farm.keys("store:v1:blobs:*"):
        farm.redis.client.delete(key)
        if damage != "missing":
            farm.redis.client.hset(key, mapping={"size": len(wrong), "0": wrong})
    farm.finish(farm.submit(TWELVE), TWELVE)
    assert contents(cv.root) == before and gate.workers.count("b") == 12


def test_a_shard_moves_off_a_full_disk_and_the_worker_rests_until_there_is_room(namespaces, site, farm, gate):
    scratch = site.folder / "small"
    a = farm.confined_worker(
        "a", covering([scratch], "size=64m"), FARM_SCRATCH=scratch, FARM_MIN_FREE_DISK="48MiB"
    )
    # The compile fails whatever happens next, as the worker may free its input cache just in time.
    gate.spoil("a", f"echo 'No space left on device'; cat /dev/zero > {scratch}/filler; exit 1")
    assert "on a, the scratch disk is full" in farm.submit(ONE).wait(3).stdout
    wait_for(lambda: "low on disk" in farm.paused("a"))
    seen_by(a, scratch / "filler").unlink()
    wait_for(lambda: farm.paused("a") == "")

    gate.hold("a")
    build = farm.submit(ONE)
    gate.call(2)
    farm.worker("b")
    gate.release()
    farm.finish(build, ONE)
    assert gate.workers == "aab" and not farm.keys("board:*:suspicions:*")


def test_a_full_output_disk_leaves_nothing_half_written(namespaces, site, farm, cv, gate):
    disk = site.folder / "small"
    holder = site.spawn(
        ["unshare", "--mount", *covering([disk], "size=1m"), "sh", "-c", "echo up; exec sleep 1h"]
    )
    wait_for(lambda: holder.stdout)
    root, filler = seen_by(holder, disk / "bin"), seen_by(holder, disk / "filler")
    farm.worker("a", slots=2)

    def submit(ops):
        flags = ["--tree", cv.tree, "--ops", ops, "--output", disk / "bin"]
        return site.spawn(["nsenter", "--mount", "--target", holder.pid, FARM, "submit", *flags])

    submit(ONE).wait()
    before = contents(root)
    with open(filler, "wb", buffering=0) as file, contextlib.suppress(OSError):
        # Room for the logs and for a part of the kernels.
        file.truncate(file.write(bytes(1 << 20)) - (80 << 10))
    assert f"Cannot write to {disk}/bin: No space left on device" in submit(TWELVE).wait(3).stderr
    assert contents(root) == before and not (root / ".farm/staging").exists()
    filler.unlink()
    submit(TWELVE).wait()
    cv.check("--ops", f"{ONE},{TWELVE}", "--output", root)
    assert len(gate.calls) == 13
