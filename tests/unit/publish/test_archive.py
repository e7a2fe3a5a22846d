import shutil
from datetime import datetime

import pytest

from farm.errors import InputError
from farm.publish.archive import Archive
from farm.publish.run_manifest import RunManifest
from tests.unit.cann_trees import write


@pytest.fixture
def archive(tmp_path):
    return Archive(tmp_path, tmp_path.parent / "nightly.toml", ["ops"])


def add_run(archive, state):
    run, now = archive.begin_run(keep=100), datetime.now()
    facts = {
        "run": run.name,
        "build": "",
        "toolkit": None,
        "simulated": False,
        "started": now,
        "finished": now,
    }
    if state != "killed":
        run.write(
            {"manifest.json": RunManifest(state=state, cells=[], packages={}, **facts).model_dump_json()}
        )
    if state == "built":
        archive.point_latest_at(run.folder)
    return run


def test_pruning_spares_latest_and_all_that_farm_did_not_write(tmp_path, archive):
    green, old, renamed, *kept = (add_run(archive, state) for state in ["built", *["failed"] * 4])
    shutil.copytree(old.folder, tmp_path / "a copy")
    renamed.folder.rename(tmp_path / "release")
    (tmp_path / "2020-01-01_0001").mkdir()
    with pytest.raises(InputError, match="is a link to"), old.recording_changes():
        (old.folder / "link").symlink_to(tmp_path / "release")

    archive.prune(keep=2)

    others = {"latest", "a copy", "release", "2020-01-01_0001"}
    assert {path.name for path in tmp_path.glob("[!.]*")} == others | {run.name for run in (green, *kept)}
    assert any((tmp_path / "release").iterdir())


@pytest.mark.parametrize(
    ("nights", "kept"),
    [("bbbff", ".bbff"), ("bbcck", "bb.ck"), ("fkfcf", ".kfcf"), ("cfff", "..ff"), ("bfbfb", "..bfb")],
)
def test_two_finished_nights_stay_and_two_green_ones(archive, nights, kept):
    states = {state[0]: state for state in ("built", "failed", "cancelled", "killed")}
    runs = [add_run(archive, states[letter]) for letter in nights]
    archive.prune(keep=2)
    left = "".join(letter if run.folder.exists() else "." for letter, run in zip(nights, runs, strict=True))
    assert left == kept


@pytest.mark.parametrize("state", ["failed", "killed"])
def test_pruning_leaves_what_a_user_has_added_to_a_run(archive, state):
    run = archive.begin_run(keep=9)
    notes = write(run.folder / "logs/notes.txt", "mine")
    with run.recording_changes():
        write(run.folder / "package.tar", "the night's")
    write(run.log("package/ops"), "the night's")
    if state != "killed":
        run.write({"manifest.json": ""})
    run.remove()
    assert sorted(run.folder.rglob("*")) == [notes.parent, notes] and not archive.runs()


def test_a_number_is_used_up_even_if_its_run_is_removed(archive):
    shutil.rmtree((first := add_run(archive, "failed")).folder)
    assert add_run(archive, "failed").name != first.name


def test_a_file_that_has_moved_keeps_its_runs(tmp_path, archive):
    run = add_run(archive, "built")
    moved = Archive(tmp_path, tmp_path / "elsewhere/nightly.toml", ["ops", "new"])
    assert [one.name for one in moved.runs()] == [run.name]
    assert not Archive(tmp_path, tmp_path / "elsewhere/nightly.toml", ["other"]).runs()
    own = add_run(Archive(tmp_path, tmp_path / "second.toml", ["ops"]), "built")
    assert [one.name for one in Archive(tmp_path, tmp_path / "second.toml", ["ops"]).runs()] == [own.name]


def test_a_folder_called_latest_is_never_replaced(tmp_path, archive):
    (tmp_path / "latest").mkdir()
    with pytest.raises(InputError, match="not a symbolic link"), archive.held(print):
        pass
