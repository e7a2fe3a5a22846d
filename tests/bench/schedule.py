"""How close a whole build comes to the bound, beside xargs and ninja."""

import json
import re
import shutil
import sys
import time
from pathlib import Path
from typing import NamedTuple

from farm.store.redis import RedisBackend
from farm.system.redis_client import RedisClient
from tests.bench.rig import Row, timed, unpacked
from tests.harness import FARM

SLOTS = 64
WORKERS = 4


class Timing(NamedTuple):
    seconds: float
    bound: float
    first_compile: float

    def __str__(self):
        return f"{self.seconds / self.bound:.2f} ({self.seconds:.1f} s over {self.bound:.1f} s)"


def rows():
    with unpacked("nn-ascend910b", "--with-commands") as (site, entry):
        entry.control(seconds=4)
        commands = shutil.copy(entry.root / "opc_cmd/opc_cmd.sh", site.folder)
        submit = [FARM, "submit", "--tree", entry.tree, "-j", SLOTS]
        durations = {}

        def over_bound(args):
            shutil.rmtree(entry.root)
            began = time.time()
            seconds = timed(site, args)
            events = list(map(json.loads, (entry.folder / "calls.jsonl").read_text().splitlines()))
            starts = {event["kernel"]: event["time"] for event in events if event["event"] == "start"}
            durations.update(
                {e["kernel"]: e["time"] - starts[e["kernel"]] for e in events if e["event"] == "end"}
            )
            calls = entry.calls("--slots", SLOTS, "--reset")
            assert calls["finished"] == 906, calls
            if args is submit:
                entry.check()
            return Timing(seconds, calls["bound_s"], min(starts.values()) - began)

        in_order = ["xargs", "-a", commands, "-P", SLOTS, "-d", "\n", "-n", 1, "sh", "-c"]
        xargs = over_bound(in_order)
        ninja = over_bound(
            [Path(sys.executable).with_name("ninja"), "-j", SLOTS, "-f", _ninja_file(commands)]
        )
        _put_longest_first(commands, durations)
        ideal = over_bound(in_order)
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

    slower = remote.seconds / warm.seconds - 1
    first = f"{warm.first_compile:.1f} s; {remote.first_compile:.1f} s"
    return [
        Row("ops-nn, wall over bound: upstream's order under `xargs`, compiles alone", str(xargs)),
        Row("The same under ninja, compiles alone", str(ninja)),
        Row("The same under `xargs`, sorted longest first", str(ideal)),
        Row("Whole `submit`, no history", str(cold), "no slower than ninja", cold.seconds <= ninja.seconds),
        Row("Whole `submit`, with history", str(warm), "at most 1.15", warm.seconds <= 1.15 * warm.bound),
        Row("The same on four workers over TCP", f"{remote}, {slower:+.1%}", "within 5%", slower <= 0.05),
        Row(
            "Until the first compile: embedded; on the workers", first, "at most 2 s", warm.first_compile <= 2
        ),
    ]


def _put_longest_first(commands, durations):
    def seconds(line):
        shard = json.loads(Path(re.search(r"--input_param=(\S+)", line)[1]).read_text())
        return sum(durations[kernel["bin_filename"]] for kernel in shard["op_list"])

    lines = sorted(filter(str.strip, Path(commands).read_text().splitlines()), key=seconds, reverse=True)
    Path(commands).write_text("\n".join(lines))


def _ninja_file(commands):
    lines = [line for line in Path(commands).read_text().splitlines() if line.strip()]
    edges = [f"build kernel{number}: run\n  line = {line}\n" for number, line in enumerate(lines)]
    path = Path(commands).with_name("build.ninja")
    path.write_text("rule run\n  command = $line\n" + "".join(edges))
    return path


def _copy_history(folder, url):
    values = {path.name: path.read_bytes() for path in folder.glob("*/*")}
    assert values
    RedisBackend(RedisClient(url, retry_seconds=5)).write("history", values)
