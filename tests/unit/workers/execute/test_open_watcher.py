from pathlib import Path

import pytest

from workers.execute.open_watcher import OpenWatcher


@pytest.fixture
def open_watcher(tmp_path):
    return OpenWatcher(tmp_path)


@pytest.fixture
def libraries(tmp_path):
    """Two sandboxes' links to one file."""
    (tmp_path / "original").write_text("library")
    links = [tmp_path / name / "tiling.so" for name in ("one", "two")]
    for link in links:
        link.parent.mkdir()
        link.hardlink_to(tmp_path / "original")
    return links


def test_only_the_sandbox_that_opened_the_shared_file_counts(open_watcher, libraries):
    with (
        open_watcher.watching([libraries[0].parent]) as first,
        open_watcher.watching([libraries[1].parent]) as second,
    ):
        libraries[1].read_text()
        assert (first(), second()) == (False, True)


def test_looking_without_opening_does_not_count(open_watcher, libraries):
    with open_watcher.watching([libraries[0].parent]) as opened:
        assert [path.stat().st_size for path in libraries[0].parent.iterdir()] == [7]
        assert not opened()


def test_a_failed_watch_counts_as_opened(open_watcher, tmp_path):
    with open_watcher.watching([tmp_path / "absent"]) as opened:
        assert opened()


def test_an_overflow_counts_as_opened_for_everyone(open_watcher, libraries):
    limit = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    other = libraries[1].with_name("other")
    with open_watcher.watching([libraries[0].parent]) as quiet, open_watcher.watching([other.parent]):
        # Two files in turn, since equal events in a row are merged.
        for _ in range(limit // 2 + 1):
            libraries[1].read_bytes()
            other.write_bytes(b"")
        assert quiet()
