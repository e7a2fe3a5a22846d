import json
import re

import pytest

from farm.cann.names import snake_case
from farm.cann.plan.binary_schema import schema_problems
from farm.cann.plan.hashed_name import hashed_name, normalised
from farm.cann.socs import CHIPS, chip_name, short_name
from tests.unit.cann_trees import tensor


@pytest.fixture
def vectors(corpus_folder):
    return json.loads((corpus_folder.parent / "kernel-names.json").read_text())


@pytest.mark.parametrize(
    ("op_type", "snake"),
    [
        ("MatMulV3", "mat_mul_v3"),
        ("AvgPool3D", "avg_pool3d"),
        ("Conv3DBackprop", "conv3d_backprop"),
        ("LRN", "l_rn"),
        ("A", "a"),
    ],
)
def test_snake_case(op_type, snake):
    assert snake_case(op_type) == snake


def test_soc_names_map_both_ways_in_any_letter_case():
    assert [short_name(chip_name(soc.upper())) for soc in CHIPS] == list(CHIPS)
    assert (chip_name("Ascend910B"), chip_name("NewChip"), short_name("NewChip")) == (
        "Ascend910B1",
        "NewChip",
        "newchip",
    )


def test_hashed_names_are_the_compilers(vectors):
    cases = vectors["named"]
    names = [
        hashed_name(c["op_type"], c["kernel"], c["core_type"], c["impl_mode"], c["core_num"]) for c in cases
    ]
    assert names == [case["name"] for case in cases] != []


def test_tensors_are_normalised_as_the_compiler_does(vectors):
    for case in vectors["named"]:
        for place, expected in case["normalised"].items():
            at, field = re.fullmatch(r"inputs\[(\d)\]\.?(\w*)", place).groups()
            result = normalised(case["kernel"]["inputs"][int(at)])
            assert (result[field] if field else result) == expected, place


def test_entries_that_the_compiler_refuses_are_invalid(vectors):
    for case in vectors["faulty"]:
        assert schema_problems({"op_type": "add", "op_list": [case["kernel"]]}), case["why"]


@pytest.mark.parametrize(
    "written", [None, {"const_value": [1]}, tensor(format="FORMAT_RESERVED"), tensor(dtype="undefined")]
)
def test_some_tensors_stand_for_none(written):
    assert normalised(written) is None
