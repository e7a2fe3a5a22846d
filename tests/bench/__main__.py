"""Runs the benchmarks, and prints their table or writes it into a page."""

import argparse
import platform
import re
from pathlib import Path

import psutil

from farm.system.host import usable_cores
from tests.bench import board, keys, overhead, prepare, schedule, store, toolkits, wrap

SUITES = {
    "keys-tree": keys.whole_tree_rows,
    "keys-heavy": keys.heavy_kernel_rows,
    "keys-short": keys.short_key_rows,
    "keys-cpu": keys.cpu_rows,
    "isolation": toolkits.isolation_rows,
    "toolkits": toolkits.toolkit_rows,
    "schedule": schedule.rows,
    "overhead": overhead.rows,
    "prepare": prepare.rows,
    "wrap": wrap.rows,
    "memory": store.memory_rows,
    "bucket": store.bucket_rows,
    "bucket-keys": store.bucket_key_rows,
    "board": board.rows,
}
# These take too long to run each time.
ON_REQUEST = {"keys-scale": keys.scale_rows}
TABLE = re.compile(r"(?s)<!-- bench -->.*<!-- /bench -->")


def line(row):
    verdict = {True: "yes", False: "**no**", None: ""}[row.met]
    return f"| {row.measure} | {row.result} | {row.target} | {verdict} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SUITES | ON_REQUEST, action="append", help="run just this suite")
    parser.add_argument(
        "--write", type=Path, metavar="PAGE", help="replace the table between the page's marks"
    )
    args = parser.parse_args()
    if args.write and not TABLE.search(args.write.read_text()):
        parser.error(f"{args.write} has no <!-- bench --> and <!-- /bench --> to put the table between")
    memory = psutil.virtual_memory().total / (1 << 30)
    machine = (
        f"{usable_cores()} {platform.machine()} cores, {memory:.0f} GiB, Python {platform.python_version()}"
    )
    lines = [f"One run on {machine}.", "", "| Measure | Result | Target | Met |", "|---|---|---|---|"]
    for suite in args.only or SUITES:
        for row in (SUITES | ON_REQUEST)[suite]():
            lines.append(line(row))
            print(lines[-1], flush=True)
    if args.write:
        table = "\n".join(["<!-- bench -->", *lines, "<!-- /bench -->"])
        args.write.write_text(TABLE.sub(lambda _: table, args.write.read_text()))


if __name__ == "__main__":
    main()
