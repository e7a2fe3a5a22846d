import platform

import pytest

from farm.action import SANDBOX, digest_of
from farm.cann.inputs.caller import Caller
from farm.cann.inputs.tiling_library import CUSTOM_LIBRARY, TilingLibrary, tiling_library
from farm.cann.tree import find_tree
from farm.errors import InputError
from farm.store.snapshot import Snapshot

BUILT_IN = f"build/opp/op_impl/built-in/ai_core/tbe/op_tiling/lib/linux/{platform.machine()}"


def place(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def make_tree(root, project):
    place(root / "build/CMakeCache.txt").write_text(f"CMAKE_PROJECT_NAME:STATIC={project}\n")
    (root / f"build/libophost_{project}.so").write_text("tiling")
    return find_tree(root)


def library(tree, env=None):
    return tiling_library(tree, "ascend950", Snapshot(), env and Caller(tree.root, env))


def test_custom_layout_has_the_library_and_the_op_info_store(tmp_path):
    tree = make_tree(tmp_path, "math")
    store = "build/op_impl/ai_core/tbe/config/ascend950/aic-ascend950-ops-info.json"
    place(tmp_path / store).write_text("{}")
    found = library(tree)
    assert found.watched == {f"build/{CUSTOM_LIBRARY}": digest_of(b"tiling")}
    assert list(found.files) == [store]
    assert found.env == {"ASCEND_CUSTOM_OPP_PATH": f"{SANDBOX}/build"}
    assert found == library(
        tree, {"ASCEND_CUSTOM_OPP_PATH": f"{tree.build}/:", "ASCEND_OPP_PATH": "/cann/opp"}
    )


def test_opp_layout_has_both_libraries_the_stubs_and_a_scene(tmp_path):
    tree = make_tree(tmp_path, "nn")
    stub = "build/common/stub/op_tiling"
    place(tmp_path / stub / "libstub.so").write_text("stub")
    found = library(tree)
    names = {f"{BUILT_IN}/liboptiling.so", f"{BUILT_IN}/libopmaster_ct.so", f"{stub}/libstub.so"}
    assert (found.watched.keys(), list(found.files)) == (names, ["build/opp/scene.info"])
    assert found.env == {"ASCEND_OPP_PATH": f"{SANDBOX}/build/opp", "LD_LIBRARY_PATH": f"{SANDBOX}/{stub}"}
    usual = {"ASCEND_OPP_PATH": f"{tree.build}/opp", "LD_LIBRARY_PATH": f"/usr/lib:{tmp_path / stub}"}
    assert found == library(tree, usual)


def test_moved_tree_uses_its_own_library(tmp_path):
    tree = make_tree(tmp_path / "old", "math")
    place(tree.build / CUSTOM_LIBRARY).symlink_to(tree.build / "libophost_math.so")
    before = library(tree)
    assert library(find_tree(tree.root.rename(tmp_path / "new"))) == before


@pytest.mark.parametrize("linked", [False, True])
def test_missing_library_is_refused_with_the_fix(tmp_path, linked):
    tree = make_tree(tmp_path, "cv")
    if linked:
        place(tree.build / CUSTOM_LIBRARY).symlink_to(tree.build / "libophost_cv.so")
    (tree.build / "libophost_cv.so").unlink()
    with pytest.raises(InputError, match="target ophost_cv"):
        library(tree)


def test_callers_variables_decide_instead_of_the_profile(tmp_path):
    tree = make_tree(tmp_path / "tree", "math")
    place(tmp_path / "vendor" / CUSTOM_LIBRARY).write_text("vendor")
    found = library(tree, {"ASCEND_CUSTOM_OPP_PATH": f"{tmp_path}/vendor"})
    assert found.watched == {f"custom_opp/0/{CUSTOM_LIBRARY}": digest_of(b"vendor")}
    assert found.env == {"ASCEND_CUSTOM_OPP_PATH": f"{SANDBOX}/custom_opp/0"}
    assert library(tree, {"LD_LIBRARY_PATH": str(tree.build)}) == library(tree)


def test_a_caller_gets_the_library_that_a_link_names_even_in_a_copied_tree(tmp_path):
    old, tree = make_tree(tmp_path / "old", "math"), make_tree(tmp_path / "copy", "math")
    old.library.write_text("old")
    place(tree.build / CUSTOM_LIBRARY).symlink_to(old.library)
    assert list(library(tree, {"ASCEND_CUSTOM_OPP_PATH": "build"}).watched.values()) == [digest_of(b"old")]


def test_another_project_gets_only_the_libraries_that_its_tiling_library_names(tmp_path):
    def of(env):
        return tiling_library(None, "ascend950", Snapshot(), Caller(tmp_path, env, {"LD_LIBRARY_PATH": "/x"}))

    names = {"libtiling.so": b"\0libtiling.so\0libfirst.so\0", "libfirst.so": b"\0libnext.so.1\0"}
    for name, data in (names | {"libnext.so.1": b"", "libother.so": b""}).items():
        (tmp_path / name).write_bytes(data)
    place(tmp_path / "vendor" / CUSTOM_LIBRARY).symlink_to(tmp_path / "libtiling.so")
    found = of({"ASCEND_CUSTOM_OPP_PATH": "vendor", "LD_LIBRARY_PATH": f"/x:{tmp_path}"})
    assert found.watched.keys() == {f"custom_opp/0/{CUSTOM_LIBRARY}", "lib/libfirst.so", "lib/libnext.so.1"}
    assert found.env["LD_LIBRARY_PATH"] == f"{SANDBOX}/lib"
    assert of({"LD_LIBRARY_PATH": str(tmp_path)}) == TilingLibrary()
    (tmp_path / "libtiling.so").unlink()
    with pytest.raises(InputError, match="which is missing"):
        of({"ASCEND_CUSTOM_OPP_PATH": "vendor"})


@pytest.mark.parametrize("project", ["math", "nn"])
def test_a_colon_in_the_trees_path_changes_nothing(tmp_path, project):
    plain, odd = (library(make_tree(tmp_path / name, project)) for name in ("plain", "run-02:30"))
    assert odd == plain and odd.watched
