import random

import pytest

from farm.cann.plan.invocation import NotUnderstood, parse_invocation
from farm.simulator.tree_files import entry
from tests.unit.cann_trees import SOC, SmallTree, write


@pytest.fixture
def tree(tmp_path):
    tree = SmallTree(tmp_path)
    tree.add("Add", [entry("Add_a"), entry(None, attrs=[])], optional_input_mode="gen_placeholder")
    entries = [entry("Add_a_high_performance"), entry(None, attrs=[])]
    shard = {"optional_input_mode": "gen_placeholder", "op_type": "Add", "_note": 1, "op_list": entries}
    write(tmp_path / "shard", shard)
    return tree


SCRIPT = "build/tbe/dynamic/add.py"
USUAL = [SCRIPT, "--main_func=add", "--input_param=shard", "--soc_version=Ascend910B1"]


@pytest.mark.parametrize("seed", range(20))
def test_any_spelling_of_a_call_gives_the_plans_kernels(tree, seed):
    rng, operator = random.Random(seed), tree.operator()
    flags = [
        *operator.kernels[0].flags.items(),
        ("input_param", "shard"),
        ("output", "out/"),
        ("deterministic", "all"),
    ]
    rng.shuffle(flags)
    args = [SCRIPT, "--impl_mode=overridden", "--bin_filename=ignored"]
    for flag, value in flags:
        prefix = f"--{flag[: rng.randint(4, 20)]}"
        args += rng.choice([[f"{prefix}={value}"], [prefix, value]])
    call = parse_invocation(args, tree.root)
    assert (call.script, call.output, call.debug_dir) == (operator.script, tree.root / "out", tree.root)
    assert (call.op_type, call.soc, call.kernels) == ("Add", SOC, operator.kernels)
    assert list(call.kernels[0].flags) == list(operator.kernels[0].flags)


def test_repeated_debug_configs_are_joined(tree):
    call = parse_invocation([*USUAL, "--op_debug_config=debug", "--op_debug_config", "oom"], tree.root)
    assert call.kernels[0].flags["op_debug_config"] == "ccec_O0,ccec_g,oom"


@pytest.mark.parametrize(
    "extra",
    [
        *("--help", "-h", "--version", "--graph=g", "--op_d=1", "--output", "stray", "--core_type=AiCore"),
        *(
            "--deterministic=true",
            "--simplified_key_mode=None",
            "--op_debug_config=bogus",
            "--input_param=absent",
        ),
    ],
)
def test_unusual_flags_are_left_to_the_compiler(tree, extra):
    with pytest.raises(NotUnderstood):
        parse_invocation([*USUAL, extra], tree.root)


@pytest.mark.parametrize("args", [[], USUAL[1:], USUAL[::-1], USUAL[:-1], ["absent.py", *USUAL[1:]]])
def test_incomplete_calls_are_left_to_the_compiler(tree, args):
    with pytest.raises(NotUnderstood):
        parse_invocation(args, tree.root)
