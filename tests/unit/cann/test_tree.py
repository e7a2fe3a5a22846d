import pytest

from farm.cann.tree import find_root, find_tree
from farm.errors import InputError
from tests.unit.cann_trees import SOC, SmallTree, write


def test_an_unprepared_tree_is_found_from_inside(tmp_path):
    SmallTree(tmp_path, "nn")
    tree = find_tree(tmp_path / "scripts/kernel")
    assert (tree.root, tree.profile.name, tree.socs()) == (tmp_path, "nn", [])


def test_an_unknown_project_follows_math_unless_told_otherwise(tmp_path):
    SmallTree(tmp_path, "fork")
    assert [find_tree(tmp_path, profile).profile.name for profile in (None, "CV")] == ["math", "cv"]
    with pytest.raises(InputError, match="Did you mean math"):
        find_tree(tmp_path, "maths")


def test_an_empty_ops_info_file_names_no_soc(tmp_path):
    tree = SmallTree(tmp_path)
    tree.add("Add")
    write(tree.config / "aic-ascend950-ops-info.ini", "\n")
    assert find_tree(tmp_path).socs() == [SOC]


def test_outside_a_tree_the_error_says_how_to_configure_one(tmp_path):
    with pytest.raises(InputError, match="farm prepare --soc"):
        find_tree(tmp_path)


def test_a_checkout_is_found_before_a_configured_project_around_it(tmp_path):
    SmallTree(tmp_path)
    write(tmp_path / "ops/CMakeLists.txt", "PROJECT (math)")
    write(tmp_path / "ops/scripts/kernel/binary_config/ascendc_config.json", [])
    assert find_root(write(tmp_path / "ops/math/CMakeLists.txt", "project(inner)").parent) == tmp_path / "ops"


def test_the_cache_reads_alike_however_it_was_saved(tmp_path):
    lines = [
        "\ufeff// A:BOOL=ON",
        "CMAKE_PROJECT_NAME:STATIC=nn",
        "#B:BOOL=ON",
        " C:STRING = a=b:c ",
        "D:BOOL=",
    ]
    write(tmp_path / "build/CMakeCache.txt", "\r\n".join(lines))
    assert find_tree(tmp_path).cache == {"CMAKE_PROJECT_NAME": "nn", "C": "a=b:c", "D": ""}
