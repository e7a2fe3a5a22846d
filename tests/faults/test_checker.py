"""The checker on which the fault tests rely must notice each way in which an output root can be wrong."""

import shutil

import pytest

from tests.cv_tree import CvTree
from tests.faults.farm_under_test import ONE, THREE
from tests.toolkit import struct_line
from tests.unit.cann_trees import append


@pytest.mark.parametrize("tiling_keys", [False, True])
def test_the_checker_fails_for_a_wrong_stale_missing_or_left_over_file(site, tiling_keys):
    cv = CvTree(site.folder / "cv", tiling_keys).source(site)
    submit = ["submit", "--tree", cv.tree, "--ops", THREE]
    site.farm(*submit)
    cv.check("--ops", THREE)
    kernel, other = sorted(cv.root.rglob("*.o"))[:2]
    changes = {
        kernel: other.read_bytes(),
        kernel.with_suffix(".json"): None,
        cv.root / "config/ascend950/resize_linear.json": b"{}",
        cv.source_of(THREE).with_suffix(".h"): b"// edited",
        cv.library: struct_line(THREE, "Other").encode(),
        cv.home / "compiler/version.info": b"Version=9.2.0",
    }
    for path, data in changes.items():
        before = path.read_bytes()
        path.unlink()
        if data:
            path.write_bytes(data)
        with pytest.raises(AssertionError, match="resize_linear"):
            cv.check("--ops", THREE)
        path.write_bytes(before)
    cv.check("--ops", THREE)

    with pytest.raises(AssertionError, match=ONE):
        cv.check("--ops", f"{ONE},{THREE}")
    left_over = shutil.copy(kernel, kernel.with_name("old.o"))
    with pytest.raises(AssertionError, match=r"old\.o"):
        cv.check("--ops", THREE)
    left_over.unlink()
    site.farm(*submit, "--oom")
    with pytest.raises(AssertionError, match=kernel.name):
        cv.check("--ops", THREE)


def test_the_check_of_a_whole_build_covers_the_index(site, cv):
    site.farm("submit", "--tree", cv.tree)
    cv.check()
    append(cv.root / "config/ascend950/binary_info_config.json", " ")
    with pytest.raises(AssertionError, match="binary_info_config"):
        cv.check()
