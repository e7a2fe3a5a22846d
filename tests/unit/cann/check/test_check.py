import json
import os
import shutil

import pytest
from click.testing import CliRunner

from farm.cli.check import command
from farm.simulator.tree_files import entry, tensor
from tests.unit.cann_trees import SOC, SmallTree, write, write_kernel


@pytest.fixture
def tree(tmp_path):
    tree = SmallTree(tmp_path / "tree")
    tree.add("Add", [entry("Add_a"), entry("Add_b")])
    tree.add("Mul")
    return tree


def run(tree, *flags):
    return CliRunner().invoke(command, ["--tree", str(tree.root), *flags], catch_exceptions=False)


def assert_finds(tree, flags, exit_code, *phrases):
    result = run(tree, "--json", *flags)
    messages = [
        f"{finding['kind']}: {finding['message']}" for finding in json.loads(result.stdout)["findings"]
    ]
    assert (result.exit_code, len(messages)) == (exit_code, len(phrases)), messages
    for message, phrase in zip(messages, phrases, strict=True):
        assert phrase in message


def test_a_sound_tree_and_its_build_pass(tree):
    tree.build()
    result = run(tree, "--built", "--strict")
    assert (result.exit_code, result.stdout) == (0, "2 operators, 3 kernels, 0 errors, 0 warnings\n")


def test_every_error_is_reported(tree):
    tree.add("Abs", [entry("Abs_a", inputs=1), entry("Abs_b", outputs=1)])
    tree.add("Cos", [entry("Cos_a")] * 2)
    tree.add("Sin", [entry("Sin_a"), entry("Sin_b", inputs=[None])])
    tree.add("Tan", optional_input_mode="no_placeholder")
    tree.source("mul").unlink()
    tree.library.unlink()
    phrases = [
        "Abs_a",
        "Abs_b",
        "both named Cos_a",
        "tiling library",
        "mul.cpp is missing",
        "a null in inputs",
    ]
    assert_finds(tree, [], 1, *phrases, "needs a simplified_key")


def test_a_copy_that_differs_from_its_original_is_an_error(tree):
    original = write(tree.root / "math/add/op_kernel/add.cpp", "// edited\n")
    assert_finds(tree, [], 1, f"differs from its original, {original}")


def test_operators_that_collide_in_the_index_are_warnings(tree):
    tree.add("Axpy", [entry("axpy_a")])
    tree.add("AxpyV2", [entry("axpy_v2_a", inputs=[])])
    assert_finds(tree, [], 0, "index: Axpy is dropped", "index: AxpyV2 is dropped")
    assert_finds(tree, ["--ops", "axpy,mul", "--strict"], 1, "together with those of AxpyV2")


@pytest.mark.parametrize(
    "fields",
    [
        {"attrs": [{"name": "n", "dtype": "int", "value": 0}]},
        {"outputs": [tensor(shape=[-1])]},
        {"outputs": [tensor(range=[])]},
        {"impl_mode": "unheard_of"},
    ],
)
def test_a_kernel_that_will_get_no_key_is_foreseen(tree, fields):
    tree.add("Abs", [entry("Abs_a", **fields)])
    tree.key_ini("abs", "[Abs]\ndefault=1")
    assert_finds(tree, [], 0, "Abs_a_high_performance has no simplifiedKey")


def test_settings_that_nothing_reads_are_warnings(tree):
    tree.key_ini("add", "[Mul]\ndefault=1")
    tree.key_ini("mul", f"[Mul]\ndefault=0\n{SOC}=1")
    tree.options("[Addd]\nsimplified_key=1")
    assert_finds(
        tree, [], 0, "[Mul] is ignored", f"{SOC} is ignored", "[Addd] names no operator of this tree. Did"
    )


def test_an_unbuilt_root_is_one_error(tree):
    assert_finds(tree, ["--built"], 1, "nothing is built")


def test_missing_files_are_found_in_any_root(tree, tmp_path):
    root = shutil.move(tree.build(), tmp_path / SOC)
    (root / SOC / "add/Add_b_high_performance.o").unlink()
    (root / f"config/{SOC}/mul.json").unlink()
    assert_finds(
        tree,
        ["--output", f"{tmp_path}/{{soc}}"],
        1,
        "Add_b_high_performance.o is missing",
        "mul.json is missing",
        "does not match the kernels that are there",
    )


def test_a_changed_entry_makes_its_kernel_stale(tree):
    tree.build()
    tree.add("Add", [entry("Add_a"), entry("Add_b", inputs=[tensor(dtype="int8")])])
    assert_finds(tree, ["--built"], 1, 'another entry: inputs[0].dtype is "float16" there, and "int8"')


def test_the_compilers_changes_to_an_echo_are_not_stale(tree):
    attr = {"name": "n", "dtype": "int", "value": None}
    tree.add("Mul", [entry("Mul_a", inputs=[tensor(range=[[1, -1]])], attrs=[attr | {"mode": "null"}])])
    tree.build()
    tree.add("Mul", [entry("Mul_a", inputs=[tensor(range=[[1, None]], ori_format="ALL")], attrs=[attr])])
    assert_finds(tree, ["--built"], 0)


def test_a_newer_source_makes_kernels_stale(tree):
    for path in tree.build().rglob("*.o"):
        os.utime(path, (1000, 1000))
    write(tree.source("add"), "// edited")
    assert_finds(tree, ["--built"], 1, f"and 1 more are older than {tree.source('add')}")


def test_kernels_that_no_entry_names_are_stale(tree):
    root = tree.build()
    write_kernel(root / SOC / "add", "Add_old", {})
    write_kernel(root / SOC / "gone", "Gone_a", {})
    assert_finds(
        tree,
        ["--built"],
        1,
        "Add_old is a kernel that no entry",
        "gone belongs to no",
        "config.json does not match",
    )
    assert_finds(tree, ["--built", "--ops", "Mul"], 1, "config.json does not match")
