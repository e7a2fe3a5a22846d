import os
import time

import pytest

from workers.scratch import ABANDONED_AFTER_SECONDS, take_scratch


@pytest.fixture
def root(tmp_path):
    return tmp_path / "scratch"


@pytest.fixture
def take(root, tmp_path, monkeypatch):
    def take(name="local", host="one", boot="first"):
        (tmp_path / "boot_id").write_text(boot)
        monkeypatch.setattr("workers.scratch._BOOT_ID", tmp_path / "boot_id")
        monkeypatch.setattr("socket.gethostname", lambda: host)
        return take_scratch(root, name)

    return take


def unlock(scratch):
    """So a worker looks when it is dead, and from another host when NFS keeps the locks apart."""
    os.close(scratch.lock)
    return scratch


def let_a_day_pass(root):
    for path in root.rglob("*"):
        os.utime(path, (time.time() - ABANDONED_AFTER_SECONDS - 60,) * 2)


@pytest.mark.parametrize("other", [{"host": "two"}, {"boot": "second"}])
def test_another_hosts_folder_stays_until_nobody_has_renewed_it_for_a_day(root, take, other):
    theirs, ours = unlock(take(**other)), take()
    assert theirs.folder.exists() and theirs.folder.parent != ours.folder.parent
    let_a_day_pass(root)
    theirs.renew(), ours.renew()
    assert theirs.folder.exists() and ours.folder.exists()
    let_a_day_pass(root)
    ours.renew()
    assert list(root.iterdir()) == [ours.folder.parents[1]]


def test_a_dead_workers_folder_goes_at_its_next_start_and_a_locked_one_never(root, take):
    dead, live = unlock(take()), take()
    assert not dead.folder.exists() and live.name == dead.name
    let_a_day_pass(root)
    assert take().name == "local-2" and live.folder.exists()


def test_an_earlier_releases_folder_goes_after_a_day_and_a_users_stays(root, take):
    for folder in ("local.runs/abcdef/0", "mine.runs/1"):
        (root / folder).mkdir(parents=True)
    (root / "local.lock").touch()
    ours = take()
    assert (root / "local.runs/abcdef/0").exists()
    let_a_day_pass(root)
    take()
    assert set(root.iterdir()) == {ours.folder.parents[1], root / "mine.runs"}
    assert (root / "mine.runs/1").exists()
