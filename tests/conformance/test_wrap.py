"""Upstream's own command lists for the real trees, run under `farm wrap` and then read by `--commands`."""

import pytest

from tests.bench.wrap import run_listed
from tests.trees import contents

LARGE = [pytest.mark.conformance, pytest.mark.timeout(3600)]


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("cv-ascend950", 166),
        pytest.param("nn-ascend910b", 906, marks=LARGE),
        pytest.param("math-ascend950", 2127, marks=LARGE),
    ],
)
def test_wrap_gives_every_kernel_and_nothing_is_compiled_again(site, unpack, name, kernels):
    entry = unpack(name, "--with-commands")
    build = entry.tree / "build"
    # As each repository's build.sh sets them.
    variables = {
        "nn-ascend910b": {
            "ASCEND_OPP_PATH": build / "opp",
            "LD_LIBRARY_PATH": build / "common/stub/op_tiling",
        },
        "math-ascend950": {"ASCEND_CUSTOM_OPP_PATH": build},
        "cv-ascend950": {"ASCEND_CUSTOM_OPP_PATH": build},
    }
    run_listed(site, entry, 16, "-j", 4, **variables[name])
    wrapped = contents(entry.root / entry.soc)
    assert entry.calls("--reset")["started"] == kernels

    site.farm("submit", "--commands", entry.root)
    entry.check()
    assert contents(entry.root / entry.soc) == wrapped
    assert entry.calls()["started"] == 0
