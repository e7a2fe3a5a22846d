"""Upstream's own command lists for the large trees, run under `farm wrap` and then read by `--commands`."""

import pytest

from tests.bench.wrap import run_listed
from tests.trees import contents

pytestmark = [pytest.mark.conformance, pytest.mark.timeout(3600)]


@pytest.mark.parametrize(("name", "kernels"), [("nn-ascend910b", 906), ("math-ascend950", 2127)])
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
    }
    run_listed(site, entry, 16, "-j", 4, **variables[name])
    wrapped = contents(entry.root / entry.soc)
    assert entry.calls("--reset")["started"] == kernels

    site.farm("submit", "--commands", entry.root)
    entry.check()
    assert contents(entry.root / entry.soc) == wrapped
    assert entry.calls()["started"] == 0
