"""Whole builds of real operator trees, checked byte for byte against upstream's results."""

import itertools
import json
import shutil

import pytest

from tests.trees import contents

KERNELS = {"cv-ascend950": 166, "nn-ascend910b": 906, "math-ascend950": 2127}


def compiles(site, entry, *flags):
    """Builds, and returns the kernels that were compiled."""
    site.farm("submit", "--tree", entry.tree, "-j", 4, *flags)
    started = entry.started()
    assert entry.calls("--reset")["repeated"] == 0
    return started


@pytest.mark.parametrize(
    "name", ["cv-ascend950", pytest.param("nn-ascend910b", marks=pytest.mark.conformance)]
)
def test_a_build_gives_upstreams_bytes_compiling_each_kernel_once(site, unpack, name):
    entry = unpack(name)
    assert len(compiles(site, entry)) == KERNELS[name]
    entry.check()


# Among them are keys for both cores, a deterministic pair, trial compiles and a struct from the library.
WITH_KEYS = {"cv-ascend950": "GIoUGrad,Iou3D", "nn-ascend910b": "RotateQuant", "math-ascend950": "Acos"}


def ways_of_compiling_keys():
    for name, mode in itertools.product(KERNELS, ["farm", "host", "serial"]):
        is_quick = name == "cv-ascend950" or mode == "farm"
        yield pytest.param(False, name, mode, marks=[] if is_quick else [pytest.mark.slow])
        yield pytest.param(True, name, mode, marks=[pytest.mark.conformance, pytest.mark.timeout(7200)])


@pytest.mark.parametrize(("is_whole", "name", "mode"), list(ways_of_compiling_keys()))
def test_each_way_of_compiling_tiling_keys_gives_upstreams_bytes(site, unpack, name, mode, is_whole):
    entry, part = unpack(name, "--tiling-keys"), [] if is_whole else ["--ops", WITH_KEYS[name]]
    site.start("submit", "--tree", entry.tree, "-j", 4, *part, FARM_TILING_KEYS=mode).wait(patience=7000)
    entry.check(*part)
    calls = entry.calls()
    assert calls["keys"] > calls["started"] and calls["peak"] <= 4 and not calls["repeated"]


@pytest.mark.slow
def test_two_halves_in_shards_of_three_threads_add_up(site, unpack):
    cv = unpack("cv-ascend950")
    halves = [compiles(site, cv, "--threads", 3, "--ops", half) for half in ("[a-n]*", "[o-z]*")]
    assert all(halves) and sum(map(len, halves)) == KERNELS["cv-ascend950"]
    cv.check()


def test_the_simulator_finds_the_sources_of_a_real_tree(site, unpack):
    tree = unpack("cv-ascend950").tree
    built = site.farm("submit", "--tree", tree, "--ops", "Col2im,GridSample", "--simulate", "--json")
    assert built.json["counts"]["built"] == 6


def test_a_bad_compile_is_named_and_neither_published_nor_contagious(site, unpack):
    math = unpack("math-ascend950")
    planned = site.farm("plan", "--tree", math.tree, "--ops", "Add,Cos", "--json").json["operators"]
    for fault, code in {"fail": 1, "silent": 1, "truncate": 1, "half": 1, "unloadable": 3}.items():
        victim = next(one for one in planned if one["type"] == ("Cos" if fault == "half" else "Add"))
        math.control({"match": f"^{victim['kernels'][0]}$", "do": fault})
        ops = f"{victim['type']},Acos"
        build = site.farm("submit", "--tree", math.tree, "--ops", ops, "--keep-going", code=code)
        assert (
            victim["kernels"][0] in build.stdout and f"no previous files: {victim['type']}." in build.stdout
        )
        assert not any(f"/{victim['folder']}" in name for name in contents(math.root))
        math.check("--ops", "Acos")


@pytest.mark.conformance
@pytest.mark.timeout(3600)
def test_ops_math_recompiles_exactly_what_changed(site, unpack):
    math = unpack("math-ascend950")

    def recompiled(*flags):
        started = compiles(site, math, *flags)
        math.check()
        return started

    assert len(recompiled()) == 2127
    assert not recompiled()
    shutil.rmtree(math.root)
    assert not recompiled()

    home = math.tree
    math.tree = home.rename(math.folder / "moved")
    assert not compiles(site, math)
    math.tree = math.tree.rename(home)
    math.check()

    header = "random_common/arch35/random_kernel_base.h"
    recordings = [json.loads(path.read_text()) for path in math.folder.glob("recorded/*.json")]
    with open(math.tree / "build/tbe/ascendc" / header, "a") as file:
        file.write("// edited\n")
    including = {kernel for r in recordings if header in r["sources"] for kernel in r["kernels"]}
    assert including and set(recompiled()) == including

    (math.tree / "build/libophost_math.so").write_bytes(b"another library")
    assert len(recompiled()) == 1039
    assert len(recompiled("--oom")) == 2127
    (math.folder / "toolkit/compiler/version.info").write_text("Version=9.2.0\n")
    assert len(recompiled()) == 2127
