import json
import shutil
import subprocess

import pytest

from farm.cann.compiler.log import NO_GIVEN_KEY
from farm.cann.compiler.outputs import kernel_problem
from farm.cann.compiler.toolkit import find_toolkit
from farm.cann.inputs.tiling_library import CUSTOM_LIBRARY
from farm.cann.plan.plan import plan_builds
from farm.cann.tree import find_tree
from farm.errors import InputError
from farm.simulator.demo_tree import write_demo_tree
from farm.simulator.install import simulated_environment
from tests.unit.cann_trees import append


@pytest.fixture
def root(tmp_path):
    write_demo_tree(tmp_path / "tree")
    return tmp_path / "tree"


def run(root, name, *flags):
    env = simulated_environment(root.parent / "a home") | {"ASCEND_CUSTOM_OPP_PATH": f"{root}/build"}
    config = f"{root}/build/tbe/config/ascend950/{name}/{name}_binary.json"
    command = ["asc_opc", f"{root}/build/tbe/dynamic/{name}.py", f"--input_param={config}"]
    flags = (f"--output={root}/out", "--impl_mode=high_performance,optional", *flags)
    return subprocess.run([*command, *flags], env=env, cwd=root, capture_output=True, text=True)


def built(root, name, *flags):
    assert run(root, name, *flags).returncode == 0
    return next((root / "out").glob(f"{name.title().replace('_', '')}_float16.o")).read_bytes()


def test_simulated_toolkit_is_the_same_anywhere_and_installs_once(tmp_path):
    one, two = (find_toolkit(simulated_environment(tmp_path / n), [], tmp_path / "memo") for n in "ab")
    assert one.simulated
    assert one.id == two.id
    assert one.id.startswith("simulated-")
    simulated_environment(tmp_path / "a")
    assert not one.changed()


def test_kernel_passes_verification_and_is_marked(root):
    assert built(root, "reduce_sum").startswith(b"SIMULATED")
    assert kernel_problem(root / "out", "ReduceSum_float16") is None
    variant = json.loads((root / "out/ReduceSum_float16_deterministic.json").read_text())
    assert variant["simulated"]
    assert variant["supportInfo"]["simplifiedKey"][0] == "ReduceSum/d=1,p=1/1,2/1,2"


def test_object_follows_headers_and_flags_but_not_paths(root):
    before = built(root, "relu")
    assert built(shutil.copytree(root, root.parent / "copy"), "relu") == before
    assert built(root, "relu", "--op_debug_config=dump_cce") != before
    assert (root / "kernel_meta_Relu_float16").is_dir()
    append(root / "build/tbe/ascendc/common/elementwise.h", "// edited\n")
    assert built(root, "relu") != before


@pytest.mark.parametrize(("name", "opens"), [("relu", False), ("mat_mul", True)])
def test_library_matters_only_without_a_tiling_in_the_source(root, name, opens):
    before = built(root, name)
    append(root / "build" / CUSTOM_LIBRARY, "tiling")
    assert (built(root, name) != before) == opens


def test_error_directive_fails_unless_it_is_conditional(root):
    header = root / "build/tbe/ascendc/relu/relu.h"
    header.write_text("#ifndef G\n#define G\n#if OLD\n#error old\n#endif\n#error broken\n#endif\n")
    done = run(root, "relu")
    assert done.returncode == 1
    assert "relu.h:6:2: error: broken" in done.stderr


def test_each_tiling_key_is_compiled_by_make_and_linked(root):
    assert built(root, "relu", "--tiling_key=7")
    append(root / "build/tbe/ascendc/relu/relu.cpp", "// simulate: keys=3\n")
    whole = built(root, "relu")
    assert len(set(whole.splitlines()[2:])) == 3 and not list(root.glob("kernel_meta*"))
    assert built(shutil.copytree(root, root.parent / "a $copy"), "relu") == whole
    assert len(built(root, "relu", "--tiling_key=1,7").splitlines()[2:]) == 1
    lacking = run(root, "relu", "--tiling_key=7")
    assert lacking.returncode == 1 and NO_GIVEN_KEY in lacking.stdout

    built(root, "relu", "--op_debug_config=dump_cce")
    (makefile,) = root.glob("kernel_meta_Relu_float16/kernel_meta/*.mk")
    assert makefile.read_text().count("bisheng' -c ") == 3

    append(root / "build/tbe/ascendc/relu/relu.h", "#error broken\n")
    failed = run(root, "relu")
    assert failed.returncode == 1 and "error: broken" in failed.stderr and "ld.lld" in failed.stderr


def test_the_lock_of_a_killed_compile_fails_the_next_one_in_that_folder(root):
    append(root / "kernel_meta_Relu_float16/kernel_meta.lock", "")
    failed = run(root, "relu")
    assert failed.returncode == 1 and "kernel_meta.lock" in failed.stderr


def test_demo_plans_without_warnings(root):
    plans = plan_builds(find_tree(root), [], [])
    assert [(plan.soc, plan.warnings) for plan in plans] == [("ascend910b", []), ("ascend950", [])]
    assert sum(len(operator.kernels) for plan in plans for operator in plan.operators) == 30


def test_demo_keeps_edits_and_refuses_another_folder(root):
    (root / "math/add/op_kernel/add.h").write_text("mine")
    write_demo_tree(root)
    assert (root / "math/add/op_kernel/add.h").read_text() == "mine"
    with pytest.raises(InputError, match="not empty"):
        write_demo_tree(root / "math")
