"""Kernel names and normalised tensors, against what the real compiler made of the same entries."""

import json
import re

import pytest

from farm.cann.plan.binary_schema import schema_problems
from farm.cann.plan.hashed_name import hashed_name, normalised


@pytest.fixture
def vectors(corpus_folder):
    return json.loads((corpus_folder.parent / "kernel-names.json").read_text())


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
