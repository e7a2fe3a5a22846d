import pytest

from farm.cann.plan.command_lists import emit_commands, listed_args, plan_from_commands
from farm.cann.plan.invocation import parse_invocation
from farm.errors import InputError
from farm.simulator.tree_files import entry
from tests.unit.cann_trees import SmallTree, append, write


@pytest.fixture
def tree(tmp_path):
    tree = SmallTree(tmp_path / "it's $(a) tree")
    tree.add("Add", [entry("Add_b"), entry("Add_a"), entry("Add_c")], status_check="false")
    tree.add("Mul")
    write(tree.modes_file, "Add=high_performance,high_precision")
    emit_commands(tree.plans()[0], tree.output, tree.output / "opc_cmd", 2, {})
    return tree


def replace(tree, name, old, new, count=1):
    path = tree.output / "opc_cmd" / name
    write(path, path.read_text().replace(old, new, count))


def test_emitted_commands_read_back_as_the_plan(tree):
    replace(tree, "opc_cmd.sh", "asc_opc", "\ufeff#!/bin/sh\r\n\r\n  asc_opc")
    [(plan, root)] = plan_from_commands(tree.output, None)
    assert (plan.operators, plan.warnings, plan.complete, root) == (
        tree.plans()[0].operators,
        [],
        False,
        tree.output,
    )


def test_extra_flags_survive_the_shell(tree, tmp_path):
    emit_commands(tree.plans()[0], tree.output, tmp_path, None, {"kernel-template-input": "a=1;b='2'"})
    calls = [parse_invocation(args, tmp_path) for args in listed_args(tmp_path / "opc_cmd.sh")]
    assert [call.kernels[0].flags["kernel-template-input"] for call in calls] == ["a=1;b='2'"] * 7


def test_folder_and_list_come_from_the_lines(tree):
    for name in ("opc_cmd.sh", "out_cmd.sh"):
        replace(tree, name, "ascend910b/mul/", "ascend910b/times/")
    replace(tree, "out_cmd.sh", "/mul.json", "/product.json")
    operator = plan_from_commands(tree.output, None)[0][0].operators[1]
    assert (operator.folder, operator.list_name) == ("times", "product")


def test_an_identical_repeat_is_compiled_once(tree):
    for path in tree.output.glob("opc_cmd/*.sh"):
        append(path, path.read_text())
    assert plan_from_commands(tree.output, None)[0][0].operators == tree.plans()[0].operators


def test_keys_that_the_shards_dropped_are_a_warning(tree):
    tree.add("Mul", optional_input_mode="gen_placeholder")
    assert (
        "The shards of Mul lack optional_input_mode"
        in plan_from_commands(tree.output, None)[0][0].warnings[0]
    )


@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        ("opc_cmd.sh", "=dynamic\n", "=dynamic; true\n", "opc_cmd.sh:1: 'true' is not a flag"),
        ("opc_cmd.sh", "\nasc_opc", "\necho", "opc_cmd.sh:2: .* not of 'echo'"),
        ("opc_cmd.sh", "=dynamic\n", '="dynamic\n', "opc_cmd.sh:1: No closing quotation"),
        ("out_cmd.sh", "python3", "# python3", "must pair up"),
        ("out_cmd.sh", "json_0", "json_1", "out_cmd.sh:1: Its shard and folder"),
        ("out_cmd.sh", "/config/", "/../", "out_cmd.sh:1: The folder must be"),
        ("out_cmd.sh", "/add.json", "/plus.json", "opc_cmd.sh:2: Line 1 fills the same folder"),
        ("out_cmd.sh", "/mul.json", "/add.json", "opc_cmd.sh:5: Line 1 fills the same list"),
        (
            "add/add_binary_high_precision.json_0",
            "b_high_precision",
            "b_high_performance",
            "line 3 are both named",
        ),
    ],
)
def test_a_bad_line_is_named(tree, name, old, new, complaint):
    replace(tree, name, old, new)
    with pytest.raises(InputError, match=complaint):
        plan_from_commands(tree.output, None)


def test_reading_calls_alone_skips_the_lines_that_are_none(tree):
    replace(tree, "opc_cmd.sh", "asc_opc", "echo", count=4)
    (args,) = listed_args(tree.output / "opc_cmd/opc_cmd.sh")
    assert parse_invocation(args, tree.output).op_type == "Mul"
