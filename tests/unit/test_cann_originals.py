import shutil
import subprocess
from pathlib import Path

import pytest

from farm.action import SANDBOX
from farm.cann.originals import Originals
from farm.cann.plan import plan_builds
from farm.cann.prepare import DEFAULT_TARGETS, prepare
from farm.cann.tree import find_tree
from farm.demo import write_demo_tree
from farm.errors import InputError


@pytest.fixture
def tree(tmp_path):
    write_demo_tree(tmp_path)
    return find_tree(tmp_path)


def stale(tree):
    sources = [str(path.relative_to(tree.root)) for path in tree.tbe.glob("ascendc/*/*")]
    return Originals(tree).stale(plan_builds(tree, ["ascend950"], [])[0].operators, sources)


@pytest.mark.parametrize(
    ("copy", "original"),
    [
        ("ascendc/add/add.h", "math/add/op_kernel/add.h"),
        ("ascendc/common/elementwise.h", "math/common/op_kernel/elementwise.h"),
        ("config/ascend950/add/add_binary.json", "math/add/op_host/config/ascend950/add_binary.json"),
        (
            "config/ascend950/add/add_simplified_key.ini",
            "math/add/op_host/config/ascend950/add_simplified_key.ini",
        ),
    ],
)
def test_edited_original_is_stale_but_other_line_endings_are_not(tree, copy, original):
    path = tree.root / original
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert stale(tree) == []
    path.write_text("edited")
    assert stale(tree) == [(tree.tbe / copy, path)]


def test_namesakes_and_experiments_do_not_make_a_copy_stale(tree):
    shutil.rmtree(tree.root / "math/add")
    for path in ("experimental/math/add/op_kernel/add.h", "aaa/relu/op_kernel/relu.h"):
        (tree.root / path).parent.mkdir(parents=True)
        (tree.root / path).write_text("another")
    assert stale(tree) == []


def test_log_names_the_file_that_the_user_edits(tree):
    (tree.root / "math/add/op_kernel/add.cpp").unlink()
    folder = f"{SANDBOX}/build/tbe/dynamic/../ascendc/add"
    text = Originals(tree).localise(
        f"In file included from {folder}/add.cpp:2:\n{folder}/add.h:1:2: error: x"
    )
    assert text.splitlines() == [
        f"In file included from {tree.tbe}/ascendc/add/add.cpp:2:",
        f"{tree.root}/math/add/op_kernel/add.h:1:2: error: x",
    ]


def test_log_names_extra_inputs_and_puts_no_scratch_file_in_the_tree(tree):
    originals = Originals(tree, [Path("/opt/a"), Path("/opt/b")])
    text = originals.localise(f"from {SANDBOX}/work/k.cpp:3: {SANDBOX}/extra/1/sub/x.h:1:2: error")
    assert text == "from work/k.cpp:3: /opt/b/sub/x.h:1:2: error"


@pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("make")), reason="needs cmake and make")
def test_prepare_builds_each_target_and_names_one_that_fails(tmp_path, capfd):
    names = ["gen_bin_scripts", "ophost_cv", "prepare_binary_compile_a", "prepare_binary_compile_b"]
    targets = "".join(f"add_custom_target({name} COMMAND echo {name} >> made)\n" for name in names)
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.16)\nproject(cv NONE)\n{targets}"
    )
    subprocess.run(["cmake", "-B", "build"], cwd=tmp_path, check=True, capture_output=True)
    prepare(find_tree(tmp_path), ["a", "b"], DEFAULT_TARGETS)
    assert (tmp_path / "build/made").read_text().split() == names
    assert capfd.readouterr().out == ""
    with pytest.raises(InputError, match="--target prepare_binary_compile_c"):
        prepare(find_tree(tmp_path), ["c"], DEFAULT_TARGETS[2:])
