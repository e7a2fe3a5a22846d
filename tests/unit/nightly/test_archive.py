import shutil

import pytest

from farm.errors import InputError
from farm.nightly.archive import Archive


def test_pruning_spares_latest_and_all_that_farm_did_not_write(tmp_path):
    archive = Archive(tmp_path)
    green, old, renamed, *kept = (archive.begin_run() for _ in range(5))
    archive.point_latest_at(green)
    shutil.copytree(old.folder, tmp_path / "a copy")
    renamed.folder.rename(tmp_path / "release")
    (tmp_path / "2020-01-01_0001").mkdir()
    (old.folder / "link").symlink_to(tmp_path / "release")

    archive.prune(keep=2)

    ours = {run.name for run in (green, *kept)}
    assert {path.name for path in tmp_path.iterdir()} == ours | {
        "latest",
        "a copy",
        "release",
        "2020-01-01_0001",
    }
    assert any((tmp_path / "release").iterdir())


def test_a_folder_called_latest_is_never_replaced(tmp_path):
    (tmp_path / "latest").mkdir()
    with pytest.raises(InputError, match="not a symbolic link"), Archive(tmp_path).held(print):
        pass
