"""Nothing is compiled twice, and nothing stale is ever served."""

import json
import os
import random
import shutil

import pytest

from tests.faults.farm_under_test import POSTS_AT_ONCE
from tests.harness import wait_for
from tests.marks import slow_except
from tests.trees import contents


def built(site, demo, *flags, **env):
    """The reason for each compile that a build then makes, by operator."""
    kernels = site.farm("explain", *demo.flags, *flags, "--json", **env).json["kernels"]
    misses = [kernel for kernel in kernels if not kernel["cached"]]
    assert site.farm("submit", *demo.flags, *flags, "--json", **env).json["counts"]["built"] == len(misses)
    return {kernel["operator"]: kernel["reason"] for kernel in misses}


def stamps(root):
    files = (path for path in root.rglob("*") if path.is_file() and ".farm" not in path.parts)
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def test_a_build_that_changes_nothing_starts_nothing_and_restores_damage(site, demo):
    site.farm("submit", *demo.flags)
    before, whole = stamps(demo.root), contents(demo.root)
    no_redis = {"PATH": "/nowhere"}
    assert (
        site.farm("submit", *demo.flags, "--threads", 2, "--json", **no_redis).json["counts"]["cached"] == 15
    )
    assert stamps(demo.root) == before
    next(demo.root.glob("ascend910b/add/*.o")).write_bytes(b"damaged")
    (demo.root / "ascend910b/gelu/Gelu_old.json").write_text('{"binFileName": "Gelu_old"}')
    (demo.root / "config/ascend910b/relu.json").unlink()
    (demo.root / "config/ascend910b/binary_info_config.json").write_text("{}")
    shutil.rmtree(demo.root / "ascend910b/mat_mul")
    moved = demo.tree.rename(site.folder / "moved")
    site.farm("submit", *demo.flags, "--tree", moved, **no_redis)
    assert contents(moved / demo.root.relative_to(demo.tree)) == whole


def test_each_change_recompiles_just_what_it_touches_and_is_explained(site, demo):
    assert set(built(site, demo).values()) == {"not built before"}
    source = demo.sources / "relu/relu.cpp"
    status = source.stat()
    source.write_text(source.read_text().replace("Relu", "Rule", 1))
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert source.stat().st_size == status.st_size
    assert built(site, demo, "--allow-stale") == {"Relu": "activation/relu/op_kernel/relu.cpp changed"}
    (library,) = demo.tree.glob("build/libophost_*.so")
    library.write_text("another library")
    assert built(site, demo, "--allow-stale") == dict.fromkeys(
        ["MatMul", "ReduceSum"], "the tiling library changed"
    )
    binary = demo.tree / "build/tbe/config/ascend910b/add/add_binary.json"
    document = json.loads(binary.read_text())
    document["op_list"][0]["inputs"][0]["format"] = "NCHW"
    binary.write_text(json.dumps(document, indent=1))
    plan = site.farm("plan", *demo.flags, "--allow-stale", "--cache", "--json").json["cache"]
    assert (plan["hits"], plan["misses"]) == (14, 1) and plan["seconds"] > 0
    assert built(site, demo, "--allow-stale") == {"Add": "its entry in the binary JSON changed"}
    assert built(site, demo, "--ops", "Gelu", "--oom") == {
        "Gelu": "arguments (none) -> --op_debug_config=oom"
    }


def test_another_toolkit_recompiles_and_failures_are_not_cached(site, cv):
    one = ["--tree", cv.tree, "--ops", "Col2im"]
    cv.control({"match": "_float16", "do": "fail", "times": 1})
    site.farm("submit", *one, "--keep-going", code=1)
    assert site.farm("submit", *one, "--json").json["counts"]["built"] == 1
    (cv.folder / "toolkit/compiler/version.info").write_text("Version=9.2.0\n")
    assert site.farm("explain", *one).stdout.count("toolkit 9.1.0 -> 9.2.0") == 3


def test_no_cache_and_evict_recompile(site, demo):
    relu = [*demo.flags, "--ops", "Relu"]
    count = site.farm("submit", *relu, "--json").json["counts"]["built"]
    assert site.farm("submit", *relu, "--no-cache", "--json").json["counts"]["built"] == count
    assert site.farm("cache", "evict", *relu, "--json").json == {"removed": count, "tiling_keys": 0}
    assert built(site, demo, "--ops", "Relu") == {"Relu": "its last result was removed from the cache"}
    site.farm("cache", "evict", "--all")
    assert site.farm("cache", "stats", "--json").json["results"] == 0


def test_the_store_keeps_to_its_limit_by_itself_oldest_first(site, demo):
    site.farm("submit", *demo.flags, "--ops", "Add")
    site.farm("submit", *demo.flags, "--ops", "Relu", FARM_STORE_LIMIT=1)
    kernels = site.farm("explain", *demo.flags, "Add", "Relu", "--json").json["kernels"]
    assert {(kernel["operator"], kernel["cached"]) for kernel in kernels} == {("Add", False), ("Relu", True)}


def test_verify_uses_another_host_and_reports_what_differs(site, cv):
    site.redis()
    one = ["--tree", cv.tree, "--ops", "Col2im"]
    site.worker("first", "--soc", cv.soc)
    site.farm("submit", *one)
    assert "No difference in 2 recompiled kernels" in site.farm("verify", *one, "--sample", 2).stdout
    site.worker("second", "--soc", cv.soc)
    cv.control({"match": ".", "do": "vary"})
    failures = site.farm("verify", *one, "--json", code=1).json["failures"]
    assert len(failures) == 3
    assert all("on first then, and on second now" in failure["message"] for failure in failures)
    assert site.farm("submit", *one, "--json").json["targets"][0]["delivery"] == "unchanged"


def test_builds_on_one_redis_share_compiles_and_survive_each_others_cancelling(site, cv):
    site.redis()
    ops = "Col2im,GridSample"
    outputs = [site.folder / name for name in ("a", "b", "c")]
    builds = [
        site.start("submit", "--tree", cv.tree, "--ops", ops, "--output", out, **POSTS_AT_ONCE)
        for out in outputs
    ]
    wait_for(lambda: all("Waiting for a worker" in build.stderr for build in builds))
    cv.control({"match": "", "do": "ok", "seconds": 1})
    site.worker("a", "--soc", cv.soc, "--slots", 2)
    wait_for(cv.started)
    builds[0].popen.terminate()
    for build, output in zip(builds[1:], outputs[1:], strict=True):
        build.wait()
        cv.check("--ops", ops, "--output", output)
    assert len(cv.started()) == 6


def edit_at_random(demo, chance):
    headers = sorted(demo.sources.glob("**/*.h"))
    main = chance.choice(sorted(demo.sources.glob("*/*.cpp")))
    kind = chance.choice(["source", "include", "shadow", "delete", "json", "ini", "library"])
    mark = f"// {chance.random()}\n"
    if kind == "source":
        path = chance.choice([main, *headers])
        path.write_text(path.read_text() + mark)
    elif kind == "include":
        (demo.sources / "common/extra.h").write_text(mark)
        main.write_text(main.read_text() + '#include "extra.h"\n')
    elif kind == "shadow":
        shadowed = chance.choice(sorted(demo.sources.glob("common/*.h")))
        (main.parent / shadowed.name).write_text(mark)
    elif kind == "delete":
        chance.choice([header for header in headers if header.parent.name != "common"]).unlink()
    elif kind == "json":
        path = chance.choice(sorted(demo.tree.glob("build/tbe/config/ascend910b/*/*_binary.json")))
        document = json.loads(path.read_text())
        chance.shuffle(document["op_list"])
        document["op_list"][0]["outputs"][0]["format"] = chance.choice(["ND", "NCHW", "NHWC"])
        document["op_list"] = document["op_list"][: chance.choice([2, 9])]
        path.write_text(json.dumps(document))
    elif kind == "ini":
        modes = chance.choice(["high_precision", "high_performance,high_precision"])
        path = demo.tree / "scripts/kernel/binary_config/all_ops_impl_mode.ini"
        path.write_text(f"{chance.choice(['Add', 'Relu', 'Gelu'])}={modes}\n")
    else:
        next(demo.tree.glob("build/libophost_*.so")).write_text(mark)


@pytest.mark.parametrize("seed", slow_except(range(int(os.environ.get("EDIT_SEEDS", 2))), 0))
def test_after_random_edits_an_incremental_build_equals_a_clean_one(site, demo, seed):
    chance, flags = random.Random(seed), [*demo.flags, "--allow-stale", "-j", 4]
    site.farm("submit", *flags)
    for number in range(2):
        for _ in range(4):
            edit_at_random(demo, chance)
        clean = site.folder / f"clean-{number}"
        site.farm("submit", *flags)
        site.farm("submit", *flags, "--output", clean, FARM_HOME=site.folder / f"home-{number}")
        assert contents(demo.root) == contents(clean)
