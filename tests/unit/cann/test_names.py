import pytest

from farm.cann.names import snake_case
from farm.cann.plan.hashed_name import normalised
from farm.cann.socs import CHIPS, chip_name, short_name
from farm.simulator.tree_files import tensor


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


@pytest.mark.parametrize(
    "written", [None, {"const_value": [1]}, tensor(format="FORMAT_RESERVED"), tensor(dtype="undefined")]
)
def test_some_tensors_stand_for_none(written):
    assert normalised(written) is None
