import json

import pytest

from farm.cann.output.index import build_index
from farm.simulator.tree_files import tensor
from tests.unit.cann_trees import SOC, write, write_kernel

KEY = ["Add/d=0,p=1/1,2"]


def add(root, name, folder="add", described=(), **support):
    support = {"simplifiedKeyMode": 0, "simplifiedKey": KEY, "inputs": [tensor()]} | support
    write_kernel(root / SOC / folder, name, support, **dict(described))


def index(root, **options):
    return json.loads(build_index(root, SOC, **options).data or "{}")


def param(name, **fields):
    return {"name": name, "index": 0, "paramType": "required"} | fields


def test_the_bytes_of_an_index(tmp_path):
    add(tmp_path, "Add_a", described={"coreType": "MIX", "taskRation": "tilingKey"}, optionalOutputMode="x")
    item = {"coreType": 0, "simplifiedKey": KEY, "multiKernelType": 1}
    item |= {"binPath": f"{SOC}/add/Add_a.o", "jsonPath": f"{SOC}/add/Add_a.json"}
    heading = {"dynamicRankSupport": True, "simplifiedKeyMode": 0, "optionalOutputMode": "x"}
    expected = {"Add": heading | {"params": {"inputs": [param("x")]}, "binaryList": [item]}}
    built = build_index(tmp_path, SOC)
    assert (built.data, built.warnings) == (json.dumps(expected, indent=2).encode(), [])


def test_core_types(tmp_path):
    for n, core in enumerate(
        ["MIX", "AiCore", "VectorCore", "MIX_AICORE", "MIX_VECTOR_CORE", "MIX_AIV", "New"]
    ):
        add(tmp_path, f"Add_{n}", described={"coreType": core})
    assert [item["coreType"] for item in index(tmp_path)["Add"]["binaryList"]] == [0, 1, 2, 3, 4, 4, -1]


def test_with_nothing_to_index_there_is_no_file(tmp_path):
    add(tmp_path, "Add_a_relocatable")
    add(tmp_path, "Add_b", folder="fusion_ops/add")
    add(tmp_path, "Add_c", folder="skipped")
    write(tmp_path / SOC / "add/notes.json", {"binFileName": "Add_d"})
    assert build_index(tmp_path, SOC, skip_folders={"skipped"}).data is None


def test_params_show_every_dynamic_list_in_each(tmp_path):
    lists = [[tensor(name, paramType="dynamic")] for name in "ab"]
    plain = tensor("p", paramType="dynamic", dtype_match_mode="DtypeByte", format_match_mode="FormatDefault")
    attrs = [None, {"name": "n", "dtype": "int", "mode": "null"}, {"name": "m"}]
    add(tmp_path, "Add_a", inputs=[lists[0], [tensor("hidden")], plain, lists[1]], outputs=[], attrs=attrs)
    both = [param(name, paramType="dynamic") for name in "ab"]
    assert index(tmp_path)["Add"]["params"] == {
        "inputs": [both, param("p", paramType="dynamic", dtypeMode="bit", formatMode="nd_agnostic"), both],
        "outputs": [],
        "attrs": [None, {"name": "n", "mode": "null"}, {"name": "m"}],
    }


@pytest.mark.parametrize(
    "names", [["first", None, "other", "last", None], [None, "other", "last"], ["last", None]]
)
def test_with_a_null_tensor_params_are_the_last_whole_kernels(tmp_path, names):
    for n, name in enumerate(names):
        add(tmp_path, f"Add_{n}", inputs=[name and tensor(name)])
    assert index(tmp_path)["Add"]["params"] == {"inputs": [param("last")]}


def test_a_null_tensor_that_comes_last_also_gives_the_last_whole_kernels_params(tmp_path):
    add(tmp_path, "Add_a", inputs=[tensor(format_match_mode="FormatFixed")])
    add(tmp_path, "Add_b")
    add(tmp_path, "Add_c", inputs=[None])
    assert index(tmp_path)["Add"]["params"] == {"inputs": [param("x")]}


def test_a_normal_format_mode_is_as_good_as_none(tmp_path):
    add(tmp_path, "Add_a", inputs=[tensor(format_match_mode="FormatFixed")])
    add(tmp_path, "Add_b")
    assert index(tmp_path)["Add"]["params"] == {"inputs": [param("x", formatMode="normal")]}


@pytest.mark.parametrize(
    ("kernels", "reason"),
    [
        ([{}, {"simplifiedKey": None}], "Add_1 has no simplifiedKey"),
        ([{}, {"simplifiedKeyMode": 1}], "Add_0 and Add_1 differ in simplifiedKeyMode"),
        ([{}, {"optionalInputMode": "gen_placeholder"}], "differ in optionalInputMode"),
        ([{"optionalOutputMode": "gen_placeholder"}, {}], "differ in optionalOutputMode"),
        ([{"inputs": [None]}] * 2, "all of its kernels have a null tensor"),
        ([{}, {"attrs": [None]}], "differ in the number of attrs"),
        ([{}, {"inputs": [tensor("z")]}, {"inputs": [None]}], "differ in the name of inputs[0]"),
        ([{}, {"inputs": [tensor(format_match_mode="FormatAgnostic")]}], "the formatMode of inputs[0]"),
    ],
)
def test_a_dropped_type_is_explained(tmp_path, kernels, reason):
    for n, support in enumerate(kernels):
        add(tmp_path, f"Add_{n}", **support)
    built = build_index(tmp_path, SOC)
    [(_, warning)] = built.faults
    assert built.data is None and warning.startswith("Add is dropped") and reason in warning


def test_a_kernel_is_filed_under_the_start_of_its_name(tmp_path):
    add(tmp_path, "plus_v2")
    assert list(index(tmp_path)) == ["plus"]
    assert build_index(tmp_path, SOC).faults[0][1].startswith("Add is misfiled")
    assert build_index(tmp_path, SOC, types={"add": "AddV2"}).faults[0][1].startswith("AddV2 is misfiled")


def test_aliases_follow_their_kernel_last_first(tmp_path):
    add(tmp_path, "Add_a")
    add(tmp_path, "Add_b")
    listed = [("a", KEY), ("a", ["one"]), ("a", ["two"]), ("b", KEY), ("gone", ["three"])]
    entries = [
        {"simplifiedKey": key, "binInfo": {"jsonFilePath": f"{SOC}/add/Add_{n}.json"}} for n, key in listed
    ]

    def keys(entries):
        write(tmp_path / f"config/{SOC}/add.json", {"binList": entries})
        return [item["simplifiedKey"] for item in index(tmp_path)["Add"]["binaryList"]]

    assert keys(entries) == [KEY, ["two"], ["one"], KEY]
    assert keys(entries[:2]) == [KEY, KEY]


@pytest.mark.parametrize("path", [f"{SOC}/add/Add_b.json", f"config/{SOC}/add.json"])
@pytest.mark.parametrize("content", ["{", {"binFileName": "Add_b", "supportInfo": {"inputs": [1]}}])
def test_an_unreadable_file_is_a_warning(tmp_path, path, content):
    add(tmp_path, "Add_a")
    write(tmp_path / path, content)
    assert path in build_index(tmp_path, SOC).warnings[0]
    assert len(index(tmp_path)["Add"]["binaryList"]) == 1
