import threading
import time

import psutil

from farm.system.guardian import Guardian
from farm.system.process import Launch, Supervisor, Watch


def test_a_program_is_not_charged_with_the_workers_own_peak_memory(tmp_path):
    guardian = Guardian(tmp_path / "scratch")
    library = len(b"x" * (128 << 20))
    ended = Supervisor(guardian).run(Launch(["true"], {}, "/"), print, Watch(60, threading.Event()))
    guardian.close()
    assert 0 < ended.memory < psutil.Process().memory_info().rss + library / 2


def test_the_quickest_program_still_takes_time(tmp_path, monkeypatch):
    guardian, now = Guardian(tmp_path / "scratch"), time.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now)
        ended = Supervisor(guardian).run(Launch(["true"], {}, "/"), print, Watch(60, threading.Event()))
    guardian.close()
    assert ended.seconds == 0.001
