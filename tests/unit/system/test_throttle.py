from types import SimpleNamespace

import pytest

from farm.system.throttle import CpuThrottle


@pytest.mark.parametrize(("cpu_seconds", "pause"), [(0, 1), (2, 8)])
def test_the_pause_follows_the_cpu_time_of_the_last_run(monkeypatch, cpu_seconds, pause):
    clock = SimpleNamespace(now=100, cpu=0, monotonic=lambda: clock.now, thread_time=lambda: clock.cpu)
    monkeypatch.setattr("farm.system.throttle.time", clock)
    throttle = CpuThrottle(0.25, min_pause=1)
    assert throttle.is_due
    with throttle.running():
        clock.now, clock.cpu = 150, cpu_seconds
    assert not throttle.is_due and throttle.seconds_until_due == pause
    clock.now += pause
    assert throttle.is_due
