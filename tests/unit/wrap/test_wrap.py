"""The parts of `farm wrap` that need no processes."""

import os
import time

from farm.board.messages import Needs
from farm.coordinator.estimates import Estimates
from farm.coordinator.graph import Step, Target
from farm.store.caches import Caches
from farm.store.directory import DirectoryBackend
from farm.store.history import History, PastRun
from farm.store.snapshot import Snapshot
from farm.store.store import Store


def test_a_settled_file_is_read_again_when_only_its_change_time_tells(tmp_path, monkeypatch):
    monkeypatch.setattr("farm.system.files.SETTLED_SECONDS", -1)
    snapshot, path = Snapshot(), tmp_path / "a.h"
    snapshot.trusts_stamps = True
    path.write_text("one")
    before, first = path.stat(), snapshot.add_file(path)
    assert snapshot.add_file(path) is first
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert snapshot.read(snapshot.add_file(path).digest) == b"two"


def test_a_file_just_written_is_not_trusted_to_keep_still(tmp_path):
    snapshot, path = Snapshot(), tmp_path / "a.h"
    snapshot.trusts_stamps = True
    path.touch()
    os.utime(path, (time.time() + 3600,) * 2)
    assert snapshot.add_file(path) is not snapshot.add_file(path)


def test_a_waiting_caller_is_not_overtaken_by_a_later_one_with_a_longer_kernel(tmp_path):
    history = History(Caches(Store(DirectoryBackend(tmp_path)), tmp_path))
    steps = [
        Step(name, Needs(kind="compile"), None, 1, urgent=name != "unasked") for name in ("a", "b", "unasked")
    ]
    target = Target("Add", "soc", steps)
    for step, seconds in zip(steps, (1, 100, 1000), strict=True):
        step.target = target
        history.of("soc", "Add").runs[step.name] = PastRun(seconds, 0, "", False)
    estimates = Estimates(history, 0)
    first, second, unasked = (estimates.rank([step]) for step in steps)
    assert first > second > unasked
