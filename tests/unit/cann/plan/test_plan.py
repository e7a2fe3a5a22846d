import json
import random
import re

import pytest

from farm.cann.parsing import MAX_KERNELS_PER_OPERATOR, MAX_NESTING, MAX_TEXT_BYTES, read_json
from farm.cann.plan.command_lists import emit_commands
from farm.cann.plan.hashed_name import hashed_name
from farm.errors import InputError
from farm.simulator.tree_files import entry, tensor
from tests.unit.cann_trees import SOC, SmallTree, append, write


@pytest.fixture
def tree(tmp_path):
    return SmallTree(tmp_path / "tree")


def refusal(tree, **selection):
    with pytest.raises(InputError) as caught:
        tree.plans(**selection)
    return str(caught.value)


@pytest.mark.parametrize(
    ("project", "op_file", "name", "folder", "list_name"),
    [
        ("math", "add_apt", "add", "add_apt", "add_apt"),
        ("cv", "add_910b", "add_910b", "add_910b", "add_910b"),
        ("nn", "add_910b_apt", "add", "add", "add_910b_apt"),
        ("nn", "dynamic_rnn_v2", "dynamic_rnnv2", "dynamic_rnnv2", "dynamic_rnn_v2"),
        ("nn", "embedding_bag_apt", "embedding_bag", "embedding_bag", "embedding_bag"),
    ],
)
def test_each_profile_names_folders_and_lists(tmp_path, project, op_file, name, folder, list_name):
    tree = SmallTree(tmp_path, project)
    tree.add("Add", op_file=op_file, name=name)
    operator = tree.operator()
    assert (operator.name, operator.folder, operator.list_name) == (name, folder, list_name)


def test_only_dynamic_sections_are_operators(tree):
    tree.add("Add")
    append(
        tree.config / f"aic-{SOC}-ops-info.ini",
        "opInterface.value=plus\n[Mul]\ndynamicShapeSupport.flag=false",
    )
    [plan] = tree.plans()
    assert ([one.kernels[0].flags["main_func"] for one in plan.operators], plan.warnings) == (["plus"], [])


def test_an_entry_reaches_the_compiler_as_written(tree):
    written = {
        "outputs": [],
        "new": 1.0,
        "bin_filename": "Add_a",
        "inputs": [None, [tensor(index="0", note="é")]],
    }
    path = tree.add("Add", [written], _comment="x", dynamic_param_mode="unfolded")
    text = path.read_text().replace('"op_type"', '"op_type": "Old", "op_type"').replace("\n", "\r\n")
    write(path, text.encode("utf-8-sig"))
    entries = [written | {"bin_filename": "Add_a_high_performance"}]
    expected = {"dynamic_param_mode": "unfolded", "op_list": entries, "op_type": "Add"}
    assert tree.operator().kernels[0].document == json.dumps(expected, separators=(",", ":"))


@pytest.mark.parametrize(("soc", "core"), [(SOC, "VectorCore"), ("ascend310p", "AiCore")])
def test_a_nameless_entry_gets_a_hashed_name_in_each_mode(tree, soc, core):
    nameless = {"inputs": [tensor()], "outputs": [], "attrs": []}
    tree.add("Add", [nameless], soc=soc)
    write(tree.modes_file, "Add=high_performance,high_precision")
    expected = [
        hashed_name("Add", nameless, core, flag) for flag in ("high_performance,optional", "high_precision")
    ]
    kernels = tree.operator().kernels
    assert [kernel.name for kernel in kernels] == expected
    assert [json.loads(kernel.document)["op_list"][0]["bin_filename"] for kernel in kernels] == expected


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ([entry("Add_a"), entry("Add_a")], "op_list[0] and op_list[1] are both named Add_a_high_performance"),
        ([entry(None, attrs=[]), entry(None, attrs=[], extra=1)], "op_list[0] and op_list[1] are both named"),
        ([entry("../Add")], "op_list[0].bin_filename: '../Add_high_performance' is not a valid name"),
        ([entry("A" * 190)], "is not a valid name"),
        ([entry("")], "op_list[0].bin_filename"),
        ([entry(None)], "op_list[0]: add a bin_filename"),
        ([entry("Add_a", inputs=[[tensor(shape="-2")]])], "kernel Add_a, op_list[0].inputs[0][0].shape: "),
        ([entry("Add_a", attrs=[{"name": "n", "dtype": "int"}])], "op_list[0].attrs[0]: give exactly one"),
        ([{"bin_filename": "Add_a", "inputs": []}], "kernel Add_a, op_list[0].outputs: Field required"),
        (["Add_a"], "op_list[0]: Input should be an object"),
        ([{}] * (MAX_KERNELS_PER_OPERATOR + 1), "the limit is 10,000"),
    ],
)
def test_bad_entries_are_refused_by_file_kernel_and_field(tree, entries, complaint):
    path = tree.add("Add", entries)
    assert re.match(f"{re.escape(str(path))}.*{re.escape(complaint)}", refusal(tree))


def test_a_kernel_may_not_be_named_like_a_deterministic_variant(tree):
    tree.add("Add")
    write(tree.modes_file, "Add=fast,fast_deterministic")
    assert "named like the deterministic variant" in refusal(tree)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"op_type": "Add",}', "not valid JSON: .* line 1"),
        ("[]", "the top level: Input should be an object"),
        ("{}".encode("utf-16"), "Save it as UTF-8"),
        ("[" * 100_000, "deeper than the limit"),
        (b" " * (MAX_TEXT_BYTES + 1), "larger than the limit"),
    ],
    ids=["syntax", "shape", "encoding", "nesting", "size"],
)
def test_bad_files_are_refused(tree, content, complaint):
    write(tree.add("Add"), content)
    assert re.search(f"add_binary.json.*{complaint}", refusal(tree))


@pytest.mark.parametrize("seed", range(20))
def test_brackets_in_strings_do_not_count_as_nesting(tmp_path, seed):
    rng, value = random.Random(seed), 0
    for _ in range(MAX_NESTING):
        text = "".join(rng.choices('[]{}"\\a', k=rng.randrange(6)))
        value = rng.choice([[text, value], {text: value}])
    assert read_json(write(tmp_path / "fits.json", value)) == value
    with pytest.raises(InputError, match="deeper"):
        read_json(write(tmp_path / "deep.json", [value]))


def test_operators_without_kernels_are_skipped_with_a_warning(tree):
    tree.add("Add", [])
    tree.add("Mul").unlink()
    [plan] = tree.plans()
    assert (plan.operators, [warning[:14] for warning in plan.warnings]) == (
        [],
        ["Add is skipped", "Mul is skipped"],
    )


def test_config_files_are_also_found_in_the_source_tree(tree):
    copy = tree.add("Add")
    write(tree.root / f"experimental/add/op_host/config/{SOC}/add_binary.json", "unused")
    original = write(tree.root / f"math/add/op_host/config/{SOC}/add_binary.json", copy.read_text())
    key_ini = write(original.with_name("add_simplified_key.ini"), "")
    assert tree.operator().binary_json == copy
    copy.unlink()
    assert (tree.operator().binary_json, tree.operator().key_ini) == (original, key_ini)


def test_a_missing_script_is_refused(tree):
    tree.add("Add")
    tree.operator().script.unlink()
    assert "add.py, the script of Add, is missing" in refusal(tree)


@pytest.mark.parametrize(
    ("op_file", "complaint"), [("../add", "not a valid name"), ("binary_info_config", "replace the index")]
)
def test_an_op_file_that_would_harm_the_output_is_refused(tree, op_file, complaint):
    tree.add("Add", op_file=op_file)
    assert complaint in refusal(tree)


def test_two_operators_may_not_share_a_folder_even_if_one_is_selected(tree):
    tree.add("Add")
    tree.add("Plus", op_file="add")
    assert "Add and Plus would share the folder add" in refusal(tree, ops=["Plus"])


@pytest.mark.parametrize(
    ("ops", "expected"),
    [(["add"], ["Add"]), (["MAT_MUL_V3", "Add"], ["Add", "MatMulV3"]), (["a*", "ADD"], ["Add", "AddN"])],
)
def test_operators_are_selected_by_type_directory_or_glob(tree, ops, expected):
    for op_type in ("Add", "AddN", "MatMulV3"):
        tree.add(op_type)
    write(tree.add("Broken"), "{")
    [plan] = tree.plans(ops=ops)
    assert ([operator.type for operator in plan.operators], plan.complete) == (expected, False)


def test_a_pattern_must_match_in_one_selected_soc(tree):
    tree.add("Add")
    tree.add("MatMulV3", soc="ascend950")
    assert [len(plan.operators) for plan in tree.plans(ops=["Add"])] == [1, 0]
    assert "No operator of ascend950 matches 'Add'" in refusal(tree, socs=["Ascend950"], ops=["Add"])
    assert "Did you mean MatMulV3?" in refusal(tree, ops=["MatMul"])


def test_socs_must_be_prepared(tree):
    assert "--prepare" in refusal(tree)
    tree.add("Add")
    assert f"not prepared for 'ascend910', only for {SOC}" in refusal(tree, socs=["ascend910"])


def test_socs_that_share_a_script_get_one_warning(tree):
    tree.add("Add")
    tree.add("Add", soc="ascend950")
    [warning] = [warning for plan in tree.plans() for warning in plan.warnings]
    assert "ascend910b and ascend950 share the script add.py" in warning
    assert tree.plans(socs=[SOC])[0].warnings == []


def test_an_unreadable_dynamic_flag_is_a_warning(tree):
    tree.add("Add")
    append(tree.config / f"aic-{SOC}-ops-info.ini", '[Mul]\ndynamicShapeSupport.flag="true"')
    assert "[Mul] is skipped" in tree.plans()[0].warnings[0]


def configure(tree, **options):
    append(
        tree.root / "build/CMakeCache.txt",
        "".join(f"{name}:STRING={value}\n" for name, value in options.items()),
    )


def test_only_the_configured_socs_are_built(tree):
    tree.add("Add")
    tree.add("Abs", soc="ascend950")
    assert [plan.soc for plan in tree.plans()] == [SOC, "ascend950"]
    configure(tree, ASCEND_COMPUTE_UNIT="Ascend950;")
    assert [plan.soc for plan in tree.plans()] == ["ascend950"]
    assert f"farm prepare --soc {SOC}" in refusal(tree, socs=[SOC])


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"ENABLE_OOM": "FALSE", "ENABLE_DUMP_CCE": "OFF", "BISHENG_FLAGS": ""}, {}),
        (
            {"ENABLE_DUMP_CCE": "TRUE", "ENABLE_OOM": "ON", "ENABLE_MSSANITIZER": "TRUE"},
            {"op_debug_config": "sanitizer,oom,dump_cce"},
        ),
        ({"ENABLE_OOM": "TRUE", "BISHENG_FLAGS": "ccec_g,dump_loc"}, {"op_debug_config": "ccec_g,dump_loc"}),
        ({"KERNEL_TEMPLATE_INPUT": "'A=1,2;B=3'"}, {"kernel-template-input": "A=1,2;B=3"}),
    ],
)
def test_the_caches_debug_options_become_flags(tree, options, flags):
    tree.add("Add")
    plain = tree.operator().kernels[0].flags
    configure(tree, **options)
    assert tree.operator().kernels[0].flags == plain | flags


def test_a_bad_debug_option_in_the_cache_is_named(tree):
    tree.add("Add")
    configure(tree, BISHENG_FLAGS="omm")
    assert "CMakeCache.txt: BISHENG_FLAGS: 'omm' is not a debug option" in refusal(tree)


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("--op_mode=dynamic", "--op_mode=dynamic --debug_dir=/x --kernel-template-input=''", None),
        ("key_mode=0", "key_mode=1", "Add has --simplified_key_mode 0; upstream has 1."),
        ("--op_mode=dynamic", "--op_mode=dynamic --new=1", "Add has --new (none); upstream has 1."),
        (
            "=high_performance,",
            "=high_precision,",
            "Add has the modes high_performance; upstream has high_pre",
        ),
        ("add.py", "add_apt.py", "Add has the script add.py; upstream has add_apt.py."),
        (f"{SOC}/add/ ", f"{SOC}/mul/ ", "Upstream does not compile Add.\n    Upstream also compiles mul."),
    ],
)
def test_the_plan_is_compared_with_upstreams_commands(tree, old, new, warning):
    tree.add("Add")
    emit_commands(tree.plans()[0], tree.output, tree.output / "opc_cmd", None, {})
    assert tree.plans()[0].warnings == []
    commands = tree.output / "opc_cmd/opc_cmd.sh"
    commands.write_text(commands.read_text().replace(old, new))
    assert [warning in found for found in tree.plans()[0].warnings] == ([True] if warning else [])
