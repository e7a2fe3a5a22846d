import glob
import os
import random

import pytest

from farm.system.globs import Finder


def make(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()


@pytest.mark.parametrize("seed", range(10))
def test_patterns_match_what_the_standard_library_matches(tmp_path, seed):
    rng = random.Random(seed)
    folders, names = ["a", "b", "ab"], ["x.c", "y.c", "x.h"]
    make(
        tmp_path,
        *("/".join([*rng.choices(folders, k=rng.randrange(4)), rng.choice(names)]) for _ in range(20)),
    )
    finder = Finder(tmp_path)
    for _ in range(60):
        parts = rng.choices([*folders, "*", "**", "a?", "[ab]"], k=rng.randrange(3))
        pattern = "/".join([*parts, rng.choice([*names, "*", "*.c", "**"])])
        expected = {
            p for p in glob.glob(pattern, root_dir=tmp_path, recursive=True) if (tmp_path / p).is_file()
        }
        assert sorted(finder.files(pattern, whole_folders=False)) == sorted(expected), pattern


def test_a_folder_brings_all_its_files_hidden_ones_too(tmp_path):
    make(tmp_path, "src/.hidden", "src/deep/x", "other")
    assert sorted(Finder(tmp_path).files("s*")) == ["src/.hidden", "src/deep/x"]
    assert not list(Finder(tmp_path).files("s*", whole_folders=False))


def test_links_are_followed_but_not_round_a_loop(tmp_path):
    make(tmp_path, "a/x", "b/y")
    for link, target in {
        "a/b": "../b",
        "b/a": "../a",
        "a/up": "..",
        "a/broken": "no",
        "a/self": "self",
    }.items():
        (tmp_path / link).symlink_to(target)
    os.mkfifo(tmp_path / "a/pipe")
    assert sorted(Finder(tmp_path).files("**/**/**")) == ["a/b/y", "a/x", "b/a/x", "b/y"]


def test_links_that_double_at_each_level_cost_nothing_if_nothing_matches(tmp_path):
    for level in range(30):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(f"../{level + 1}")
    assert Finder(tmp_path).files("**/*.xml") == []
    (tmp_path / "29/r.xml").touch()
    assert len(Finder(tmp_path).files("0/**/*.xml", limit=100)) == 101
