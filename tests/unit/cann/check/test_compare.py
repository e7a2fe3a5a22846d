import json
import shutil

import pytest
from click.testing import CliRunner

from farm.cann.check.compare import compare_roots
from farm.cli.compare import command
from farm.errors import InputError
from farm.simulator.tree_files import entry
from tests.unit.cann_trees import SOC, SmallTree, write

KERNEL = f"{SOC}/add/Add_a_high_performance"
LIST = f"config/{SOC}/add.json"


@pytest.fixture
def roots(tmp_path):
    tree = SmallTree(tmp_path)
    tree.add("Add", [entry("Add_a"), entry("Add_b")])
    return tree.build(), shutil.copytree(tree.output, tmp_path / "copy")


def run(roots, *flags):
    return CliRunner().invoke(command, [*map(str, roots), *flags], catch_exceptions=False)


def found(roots):
    return [(one.kind, one.field, one.a, one.b) for one in compare_roots(*roots)]


def test_logs_do_not_make_roots_differ(roots):
    write(roots[0] / "build_logs/add.log", "slow")
    result = run(roots)
    assert (result.exit_code, result.output) == (0, "The two roots are equal.\n")


def test_a_deleted_kernel_is_one_difference(roots):
    for path in roots[1].glob(f"{KERNEL}.*"):
        path.unlink()
    result = run(roots)
    assert result.exit_code == 1
    assert (
        result.output == f"kernel {KERNEL}.json\n  present in A, absent in B\nFiles that differ: kernel 1.\n"
    )


def test_a_changed_object(roots):
    write(roots[1] / f"{KERNEL}.o", "other")
    [difference] = json.loads(run(roots, "--json").output)["differences"]
    assert (difference["kind"], difference["path"]) == ("object", f"{KERNEL}.o")


def test_a_changed_key_is_shown_down_to_the_field(roots):
    index = roots[1] / f"config/{SOC}/binary_info_config.json"
    write(index, index.read_text().replace("p=1", "p=2", 1))
    field = "Add.binaryList[Add_a_high_performance].simplifiedKey[0]"
    assert found(roots) == [("index", field, '"Add/d=0,p=1/1,2"', '"Add/d=0,p=2/1,2"')]


def test_a_missing_entry_does_not_shift_the_others(roots):
    write(roots[0] / LIST, {"binList": json.loads((roots[0] / LIST).read_text())["binList"][1:]})
    assert found(roots) == [("list", "binList[Add_a_high_performance]", "absent", "present")]


def test_reordered_and_broken_lists_differ(roots):
    write(roots[0] / LIST, {"binList": json.loads((roots[0] / LIST).read_text())["binList"][::-1]})
    assert found(roots)[0][:2] == ("list", "order or spacing")
    write(roots[0] / LIST, "{")
    assert found(roots) == [("list", None, "not valid JSON", "valid JSON")]


def test_folders_that_are_no_roots_are_not_called_equal(tmp_path):
    with pytest.raises(InputError, match="not an output root"):
        compare_roots(tmp_path, tmp_path)
