import hashlib
import json

import pytest

from farm.cann.output.lists import operator_list
from farm.simulator.tree_files import tensor
from tests.unit.cann_trees import SOC


def entries(op_type, kernel, support, soc=SOC):
    files = {f"{kernel}.json": json.dumps({"supportInfo": support}).encode()}
    return json.loads(operator_list(op_type, soc, "op", [kernel], files))["binList"]


def dtypes(entry):
    return [one["dtype"] for one in entry["inputs"] + entry["outputs"]]


def halves(dtype="float16"):
    return {"staticKey": "k", "inputs": [tensor(dtype=dtype)] * 4, "outputs": [tensor(dtype=dtype)] * 2}


def test_kernels_keep_their_order_and_variants_follow_them():
    files = dict.fromkeys(
        ["A.json", "B_deterministic.json", "B.json"], '{"supportInfo": {"n": "é"}}'.encode()
    )
    paths = [f"{SOC}/op/{name}.json" for name in ("B", "B_deterministic", "A")]
    expected = {"binList": [{"n": "é", "binInfo": {"jsonFilePath": path}} for path in paths]}
    assert operator_list("Op", SOC, "op", ["B", "A"], files) == json.dumps(expected, indent=2).encode()


@pytest.mark.parametrize(
    ("op_type", "kernel", "changed"),
    [
        ("BatchMatMulV2", "BatchMatMulV2_a", 2),
        ("Conv2DBackpropFilter", "K", 3),
        ("Conv3DBackpropFilter", "K", 3),
    ],
)
def test_the_bfloat16_alias_changes_the_first_inputs_and_output(op_type, kernel, changed):
    original, alias = entries(op_type, kernel, halves())
    assert dtypes(original) == ["float16"] * 6
    assert dtypes(alias) == ["bfloat16"] * changed + ["float16"] * (4 - changed) + ["bfloat16", "float16"]
    assert (list(alias), alias["binInfo"]) == (["inputs", "outputs", "binInfo"], original["binInfo"])


@pytest.mark.parametrize(
    ("kernel", "dtype", "soc"),
    [
        ("MatMulV2_a", "bfloat16", SOC),
        ("MatMulV2_a", "float16", "ascend310p"),
        ("MatMulV3_a", "float16", SOC),
    ],
)
def test_other_kernels_have_no_bfloat16_alias(kernel, dtype, soc):
    assert len(entries("MatMulV2", kernel, halves(dtype), soc)) == 1


def test_split_v_has_an_int64_alias():
    support = {
        "simplifiedKey": ["SplitV/d=0,p=1/3,2/3,2/3,2/3,2"],
        "inputs": [tensor(dtype="bool"), None, tensor(dtype="int32")],
        "outputs": [[tensor(ori_format="ND")]],
        "attrs": [{"name": "a", "dtype": "int", "value": 1}, {"name": "b", "dtype": "bool", "value": False}],
    }
    hashed = (
        '{"attrs":[{"dtype":"int"},{"dtype":"bool","value":false}],'
        '"inputs":[{"dtype":"int8","format":"ND","shape":[-2]},null,{"dtype":"int64","format":"ND","shape":[-2]}],'
        '"outputs":[[{"dtype":"float16","format":"ND","ori_format":"ND","shape":[-2]}]]}'
    )
    _, alias = entries("SplitV", "K", support, "ascend310p")
    assert alias["simplifiedKey"] == ["SplitV/d=0,p=1/3,2/3,2/9,2/3,2"]
    assert alias["staticKey"] == hashlib.sha256(hashed.encode()).hexdigest()
    assert len(entries("SplitV", "K", support, "ascend310b")) == len(entries("SplitV", "K", halves())) == 1


@pytest.mark.parametrize("content", [None, b"{", b"[]", b'{"supportInfo": {"inputs": 1}}'])
def test_unusable_kernel_json_is_named(content):
    with pytest.raises(ValueError, match=r"K\.json"):
        operator_list("SplitV", SOC, "op", ["K"], {"K.json": content} if content else {})
