from types import SimpleNamespace

import pytest

from farm.store.timed import TimedBackend


def test_threads_that_wait_side_by_side_spend_the_same_seconds_and_keep_what_each_earns(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("farm.store.timed.time", SimpleNamespace(monotonic=lambda: clock.now))
    backend = TimedBackend("somewhere", object, 2, "timeout")
    for _ in range(50):
        since, clock.now = clock.now, clock.now + 0.3
        for _ in range(10):
            assert backend._spend(since) > 1
            backend._earn(0.1)
    assert backend.seconds_waited == pytest.approx(15)
