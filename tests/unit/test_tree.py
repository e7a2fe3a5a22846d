import pytest

from farm.cann.tree import find_tree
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
    with pytest.raises(InputError, match="-DENABLE_BINARY=TRUE"):
        find_tree(tmp_path)
