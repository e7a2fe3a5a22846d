import shutil
from pathlib import Path

import pytest

from farm.action import SANDBOX
from farm.cann.inputs.mounts import Mounts, fixed_mounts
from farm.cann.plan.plan import plan_builds
from farm.cann.prepare.originals import Originals
from farm.cann.prepare.staleness import Staleness
from farm.cann.prepare.state import TreeState
from farm.cann.tree import find_tree
from farm.kernels.user_paths import UserPaths
from farm.simulator.demo_tree import write_demo_tree
from tests.unit.cann_trees import write


@pytest.fixture
def tree(tmp_path):
    write_demo_tree(tmp_path)
    return find_tree(tmp_path)


def stale(tree):
    sources = [str(path.relative_to(tree.root)) for path in tree.tbe.glob("ascendc/**/*.*")]
    staleness, operators = (
        Staleness(TreeState(tree, tree.root / "home")),
        plan_builds(tree, ["ascend950"], [])[0].operators,
    )
    return list({one.message for operator in operators for one in staleness.of_copies(operator, sources)})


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
    assert stale(tree) == [f"{tree.tbe / copy} differs from its original, {path}."]


@pytest.mark.parametrize(
    ("copies", "originals"),
    [
        ("add", "math/add/op_kernel"),
        ("common", "math/common/op_kernel"),
        ("inc", "common/inc/op_kernel"),
        ("common/cmct", "matmul/common/cmct"),
        ("common/atvoss", "third_party/opbase/pkg_inc/op_common/atvoss"),
        ("common/op_kernel", "third_party/opbase/include/op_common/op_kernel"),
        ("common/blaze", "third_party/ops-tensor/include/blaze"),
        ("common/tensor_api/impl/c_api", "third_party/ops-tensor/include/tensor_api/impl/c_api"),
    ],
)
def test_a_file_that_is_edited_added_or_deleted_is_stale_in_each_copied_folder(tree, copies, originals):
    copy, original = tree.tbe / "ascendc" / copies / "sub/x.h", tree.root / originals / "sub/x.h"
    for path in (copy, original, copy.with_name("y.h"), original.with_name("y.h")):
        write(path, "same")
    for litter in (".x.h.swp", "x.h~", "README.md"):
        write(original.with_name(litter), "")
    assert stale(tree) == []
    original.write_text("edited")
    assert stale(tree) == [f"{copy} differs from its original, {original}."]
    original.unlink()
    assert stale(tree) == [f"{original} was deleted, but its copy is still at {copy}."]
    copy.rename(original)
    assert stale(tree) == [f"{original} was added, and has no copy at {copy}."]


def test_copies_from_a_repository_that_cannot_be_found_are_not_judged(tree):
    write(tree.tbe / "ascendc/common/atvoss/x.h", "")
    assert stale(tree) == []


def test_a_deleted_key_ini_is_stale(tree):
    (original := tree.root / "math/add/op_host/config/ascend950/add_simplified_key.ini").unlink()
    (message,) = stale(tree)
    assert message.startswith(f"{original} was deleted")


def test_namesakes_and_experiments_do_not_make_a_copy_stale(tree):
    shutil.rmtree(tree.root / "math/add")
    for path in ("experimental/math/add/op_kernel/add.h", "aaa/relu/op_kernel/relu.h"):
        (tree.root / path).parent.mkdir(parents=True)
        (tree.root / path).write_text("another")
    assert stale(tree) == []


def test_log_names_the_file_that_the_user_edits(tree):
    (tree.root / "math/add/op_kernel/add.cpp").unlink()
    folder = f"{SANDBOX}/build/tbe/dynamic/../ascendc/add"
    text = UserPaths(Mounts({"": tree.root}), Originals(tree)).localise(
        f"In file included from {folder}/add.cpp:2:\n{folder}/add.h:1:2: error: x"
    )
    assert text.splitlines() == [
        f"In file included from {tree.tbe}/ascendc/add/add.cpp:2:",
        f"{tree.root}/math/add/op_kernel/add.h:1:2: error: x",
    ]


def test_log_names_extra_inputs_and_puts_no_scratch_file_in_the_tree(tree):
    paths = UserPaths(Mounts(fixed_mounts(tree.root, [Path("/opt/a"), Path("/opt/b")])), Originals(tree))
    text = paths.localise(f"from {SANDBOX}/work/k.cpp:3: {SANDBOX}/extra/1/sub/x.h:1:2: error")
    assert text == "from work/k.cpp:3: /opt/b/sub/x.h:1:2: error"
