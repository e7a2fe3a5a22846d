"""However a build ends, it leaves no process, and nothing that names a missing or outdated file."""

import hashlib
import json
import os
import signal
from pathlib import Path

import pytest

from farm.action import File
from farm.cann.plan.plan import plan_builds
from farm.cann.tree import find_tree
from farm.publish.manifest import OperatorOrigin
from farm.publish.output_root import OutputRoot
from farm.store.directory import DirectoryBackend
from farm.store.store import Store
from tests.harness import wait_for

OPS = "Col2im,GridSample,GridUnnormal"


def assert_all_that_is_named_is_whole(root):
    for path in root.glob("config/*/*.json"):
        document = json.loads(path.read_text())
        if "binList" in document:
            named = [entry["binInfo"]["jsonFilePath"] for entry in document["binList"]]
        else:
            named = [item["jsonPath"] for entry in document.values() for item in entry["binaryList"]]
        for name in named:
            binary = (root / name).with_suffix(".o").read_bytes()
            assert json.loads((root / name).read_text())["sha256"] == hashlib.sha256(binary).hexdigest()


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_signal_leaves_no_process_and_a_rerun_is_right(site, cv, number, code):
    cv.control({"match": "^Col2im_float16", "do": "hang"})
    build = site.start("submit", "--tree", cv.tree, "--ops", OPS, "-j", 2)
    wait_for(lambda: build.stderr.count("published") == 2 and cv.calls()["still_running"] == 2)
    build.signal(number)
    build.wait(code)
    if number == signal.SIGKILL:
        wait_for(lambda: not site.leftovers())
    assert not site.leftovers()
    assert_all_that_is_named_is_whole(cv.root)
    cv.control()
    site.farm("submit", "--tree", cv.tree, "--ops", OPS)
    cv.check("--ops", OPS)


class Crash(BaseException):
    pass


def test_a_crash_at_any_step_of_publishing_leaves_nothing_misnamed(site, demo, monkeypatch):
    site.farm("submit", *demo.flags, "--ops", "Relu,Add")
    (plan,) = plan_builds(find_tree(demo.tree), ["ascend910b"], ["Relu"])
    store = Store(DirectoryBackend(site.folder / "store"))
    folder, listing = demo.root / "ascend910b/relu", demo.root / "config/ascend910b/relu.json"
    files = {path.name: File(digest=store.put(path.read_bytes())[0]) for path in folder.iterdir()}
    entries = json.loads(listing.read_text())["binList"]
    lists = [
        File(digest=store.put(json.dumps({"binList": some}).encode())[0]) for some in (entries, entries[:1])
    ]
    kept = Path(entries[0]["binInfo"]["jsonFilePath"]).stem
    fewer = {name: file for name, file in files.items() if Path(name).stem == kept}

    origin = OperatorOrigin(type="Relu", list_name="relu", sources="")

    def publish(files, listing, steps_allowed):
        root = OutputRoot(demo.root, plan, store, simulated=True)
        lock = root.folder.lock("a test", print)
        root.open()
        allowed = iter(range(steps_allowed))

        def crashing(real):
            def step(*args, **kwargs):
                if next(allowed, None) is None:
                    raise Crash
                return real(*args, **kwargs)

            return step

        try:
            with monkeypatch.context() as patch:
                for name in ("rename", "unlink"):
                    patch.setattr(Path, name, crashing(getattr(Path, name)))
                patch.setattr(os, "replace", crashing(os.replace))
                return root.publish(plan.operators[0], files, listing, origin, {})
        except Crash:
            return False
        finally:
            assert_all_that_is_named_is_whole(demo.root)
            root.write_index()
            lock.close()
            assert_all_that_is_named_is_whole(demo.root)

    for steps in range(20):
        publish(files, lists[0], 99)
        if publish(fewer, lists[1], steps):
            break
    assert 4 <= steps < 19
