"""How close a whole build comes to the bound, beside xargs and ninja."""

import shutil
import sys
from pathlib import Path

from farm.link import Link
from farm.store.redis import RedisBackend
from tests.bench.rig import Row, timed, unpacked
from tests.harness import FARM

SLOTS = 64
WORKERS = 4


def rows():
    with unpacked("nn-ascend910b", "--with-commands") as (site, entry):
        entry.control(seconds=4)
        commands = shutil.copy(entry.root / "opc_cmd/opc_cmd.sh", site.folder)
        submit = [FARM, "submit", "--tree", entry.tree, "-j", SLOTS]

        def over_bound(args):
            shutil.rmtree(entry.root)
            seconds = timed(site, args)
            calls = entry.calls("--slots", SLOTS, "--reset")
            assert calls["finished"] == 906, calls
            if args is submit:
                entry.check()
            return seconds / calls["bound_s"], f"{seconds:.1f} s over {calls['bound_s']:.1f} s"

        xargs = over_bound(["xargs", "-a", commands, "-P", SLOTS, "-d", "\n", "-n", 1, "sh", "-c"])
        ninja = over_bound(
            [Path(sys.executable).with_name("ninja"), "-j", SLOTS, "-f", _ninja_file(commands)]
        )
        cold = over_bound(submit)
        site.farm("cache", "evict", "--all")
        warm = over_bound(submit)

        # The history goes along to the farm's store, and the results do not.
        site.farm("cache", "evict", "--all")
        history = site.folder / "home/store/v1/history"
        _copy_history(history, site.redis().url)
        for number in range(WORKERS):
            site.worker(f"w{number}", "--soc", entry.soc, "--slots", SLOTS // WORKERS)
        remote = over_bound(submit)

    def shown(figure):
        return f"{figure[0]:.2f} ({figure[1]})"

    slower = remote[0] / warm[0] - 1
    return [
        Row("ops-nn, wall over bound: upstream's order under `xargs`, compiles alone", shown(xargs)),
        Row("The same under ninja, compiles alone", shown(ninja)),
        Row("Whole `submit`, no history", shown(cold), "at most ninja's", cold[0] <= ninja[0]),
        Row("Whole `submit`, with history", shown(warm), "at most 1.15", warm[0] <= 1.15),
        Row(
            "The same on four workers over TCP",
            f"{shown(remote)}, {slower:+.1%}",
            "within 5%",
            slower <= 0.05,
        ),
    ]


def _ninja_file(commands):
    lines = [line for line in Path(commands).read_text().splitlines() if line.strip()]
    edges = [f"build kernel{number}: run\n  line = {line}\n" for number, line in enumerate(lines)]
    path = Path(commands).with_name("build.ninja")
    path.write_text("rule run\n  command = $line\n" + "".join(edges))
    return path


def _copy_history(folder, url):
    values = {path.name: path.read_bytes() for path in folder.glob("*/*")}
    assert values
    RedisBackend(Link(url, patience=5)).write("history", values)
