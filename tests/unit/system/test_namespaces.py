import os
import random
import subprocess

import pytest

from farm.system.namespaces import Namespaces, find_commands
from farm.system.view import SYSTEM_FOLDERS, View

TRY_EACH = (
    'for f; do if ! cat "$f"; then echo hidden; elif (: >> "$f"); then echo write; else echo read; fi; done'
)


@pytest.mark.parametrize("rest", ["hidden", "write"])
@pytest.mark.parametrize("seed", range(10))
def test_a_program_has_exactly_the_access_that_its_view_gives(tmp_path, seed, rest):
    chance, folders = random.Random(seed), [tmp_path]
    for number in range(12):
        folders.append(chance.choice(folders) / f"folder {number}")
        folders[-1].mkdir()
        (folders[-1] / "file").touch()
    links = [chance.choice(folders) / f"link{number}" for number in range(4)]
    for link in links:
        target = chance.choice(folders[1:])
        link.symlink_to(chance.choice([target, os.path.relpath(target, link.parent)]))
    ruled = chance.sample([*folders[1:], *links, *(folder / "file" for folder in folders[1:4])], 8)
    rules = [(str(path), chance.choice(["hidden", "read", "write"])) for path in ruled]
    view = View([*((folder, "read") for folder in SYSTEM_FOLDERS), *rules], rest)
    # What is shown can also be reached by the path that its rule has.
    shown = [f"{path}/file" for path, access in rules if access != "hidden" and os.path.isdir(path)]
    files = [*(f"{folder}/file" for folder in folders[1:]), *shown]
    command = Namespaces(find_commands(), view).command(["/bin/sh", "-c", TRY_EACH, "sh", *files], "/", {})
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.split() == list(map(view.access, files))


def test_the_nearest_rule_counts_and_the_later_of_two():
    view = View([("/a", "read"), ("/a/b", "write"), ("/a/b", "hidden"), ("/a/b/c", "write"), ("/", "write")])
    assert list(map(view.access, ["/a/x", "/ab", "/a/b/x", "/a/b/c/x"])) == [
        "read",
        "hidden",
        "hidden",
        "write",
    ]


def test_a_signal_is_told_from_an_exit_status():
    status = Namespaces(find_commands(), View([])).status_of_program
    assert list(map(status, [0, 1, 128, 130, 137, 139, 255, -9])) == [0, 1, 128, 130, -9, -11, 255, -9]
