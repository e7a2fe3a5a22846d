from farm.store import upload_queue
from farm.store.upload_queue import Upload, UploadQueue
from farm.system.retrying import Unavailable


def test_an_outage_pauses_all_and_what_waited_starts_when_somebody_waits_after_it(monkeypatch):
    def fail():
        raise Unavailable("away")

    now, warnings, done = [0], [], []
    monkeypatch.setattr(upload_queue, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    queue = UploadQueue(warnings.append)
    queue.add("a", Upload(fail))
    assert queue.wait_for("a") is warnings[0] and queue.finish(60)
    queue.add("b", Upload(lambda: done.append("b")))
    assert queue.wait_for("b") and not done
    now[0] += upload_queue.PAUSE_SECONDS
    assert queue.wait_for("b") is None and done == ["b"] and len(queue.unfinished) == 1
