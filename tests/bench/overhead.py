"""What the farm itself costs: planning, a rebuild, each kernel, and a tree of ten times the size."""

import json
import re
import shutil
from statistics import median

from farm.cann.plan.plan import plan_builds
from farm.cann.tree import find_tree
from tests.bench.rig import Row, costed, timed, unpacked
from tests.harness import FARM

KERNELS = 2127
TIMES = 10


def rows():
    with unpacked("math-ascend950") as (site, entry):
        submit = ["submit", "--tree", entry.tree, "-j", 4]
        plan = median(timed(site, [FARM, "plan", "--tree", entry.tree]) for _ in range(5))
        cold = costed(site, *submit)
        # With no redis-server to be found, a rebuild that started a worker would fail.
        no_redis = {"PATH": f"{entry.folder}/toolkit/bin"}
        rebuild = median(timed(site, [FARM, *submit], **no_redis) for _ in range(5))
        assert entry.calls()["started"] == KERNELS
        entry.check()
    share, cpu = rebuild / cold.seconds, 1000 * cold.cpu / KERNELS
    yield Row("`farm plan` of ops-math", f"{plan:.2f} s", "about 1 s (at most 1.25)", plan <= 1.25)
    result = f"{share:.1%} ({rebuild:.2f} s of {cold.seconds:.1f} s)"
    yield Row(
        "Rebuild of ops-math with nothing changed, of its cold build", result, "at most 4%", share <= 0.04
    )
    yield Row("The farm's own CPU per compiled kernel", f"{cpu:.1f} ms", "at most 15 ms", cpu <= 15)

    with unpacked("math-ascend950") as (site, entry):
        _multiply(entry)
        large = costed(site, "submit", "--tree", entry.tree, "-j", 4)
        assert entry.calls()["started"] == TIMES * KERNELS
    ratio, megabytes = large.seconds / TIMES / cold.seconds, large.coordinator_memory / 1e6
    result = f"{ratio:.2f} ({large.seconds:.0f} s for {TIMES * KERNELS:,})"
    yield Row("Ten times ops-math: time per kernel, over ops-math's", result, "at most 1.3", ratio <= 1.3)
    yield Row(
        "The same: the coordinator's peak memory", f"{megabytes:.0f} MB", "under 400 MB", megabytes < 400
    )


def _multiply(entry):
    """Adds copies of every operator, each with a type, script, sources and kernels of its own."""
    (plan,) = plan_builds(find_tree(entry.tree), [], [])
    tbe = plan.tree.tbe
    with open(plan.tree.ops_info(plan.soc), "a") as ops_info:
        for copy in range(1, TIMES):
            for operator in plan.operators:
                op_type, name = f"{operator.type}Copy{copy}", f"{operator.name}_copy{copy}"
                ops_info.write(f"\n[{op_type}]\ndynamicShapeSupport.flag = true\nopFile.value = {name}\n")
                script = operator.script.read_text()
                folder = re.search(r'ascendc_src_dir_ex = "(.*)"', script)[1]
                (tbe / f"dynamic/{name}.py").write_text(
                    script.replace(f'_ex = "{folder}"', f'_ex = "{name}"')
                )
                for source in shutil.copytree(tbe / "ascendc" / folder, tbe / "ascendc" / name).rglob("*.*"):
                    source.write_text(f"{source.read_text()}// {name}\n")
                entries = [json.loads(kernel.document)["op_list"][0] for kernel in operator.kernels]
                renamed = [one | {"bin_filename": f"{op_type}_{n}"} for n, one in enumerate(entries)]
                binary = tbe / f"config/{plan.soc}/{name}/{name}_binary.json"
                binary.parent.mkdir()
                binary.write_text(json.dumps({"op_type": op_type, "op_list": renamed}, indent=2))
                # With no recordings, the stand-in makes up kernels of the right shape.
                recorded = json.loads((entry.folder / f"recorded/{operator.script.stem}.json").read_text())
                bare = {key: recorded[key] for key in ("needs_library", "cost")}
                (entry.folder / f"recorded/{name}.json").write_text(json.dumps(bare))
