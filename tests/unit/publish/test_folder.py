import pytest

from farm.action import File, digest_of
from farm.errors import InputError
from farm.publish.folder import Folder
from farm.publish.manifest import Entry


def test_an_edit_that_is_made_while_the_new_files_are_fetched_is_not_lost(tmp_path):
    class SlowStore:
        def blobs(self, _):
            (tmp_path / "job/note").write_text("edited")
            return [b"new"]

    folder, entry = Folder(tmp_path), Entry(folders=["job"])
    folder.replace("job", entry, {"job/note": b"old"})
    with pytest.raises(InputError, match="which farm did not write"):
        folder.replace("job", entry, {"job/note": File(digest=digest_of(b"new"))}, SlowStore())
    assert (tmp_path / "job/note").read_text() == "edited"
