"""How quickly `farm web` answers for a made-up build of 20,000 kernels: `python -m tests.bench.web`."""

import statistics
import tempfile
import time
from pathlib import Path

import psutil

from farm.services import Services
from farm.settings import Settings
from tests.browser import Web
from tests.harness import Site
from tests.journals import large_journal

REPEATS = 9


def measure(web, path, before=lambda: None, repeats=REPEATS):
    server, walls, cpus = psutil.Process(web.process.pid), [], []
    for _ in range(repeats):
        before()
        start, used = time.perf_counter(), sum(server.cpu_times()[:2])
        page = web.get(path)
        walls.append(time.perf_counter() - start)
        cpus.append(sum(server.cpu_times()[:2]) - used)
    return f"{statistics.median(walls):.2f} s | {statistics.median(cpus):.2f} s | {len(page) // 1024} KiB"


def rows(site):
    journals, journal = Services(Settings(home=site.env["FARM_HOME"])).journals, large_journal()
    build, steps = journal.build, list(journal.steps.values())
    build.state = "running"

    def advance(changed=steps[:100]):
        build.updated = time.time()
        journals.append(build, changed, [])

    advance(steps)
    web = Web(site)
    yield "The report, first view", measure(web, "/builds/last", repeats=1)
    yield "The report, after 100 steps changed", measure(web, "/builds/last", advance)
    yield "A page of steps", measure(web, "/builds/last/steps?page=50")
    yield "A search of the steps", measure(web, "/builds/last/steps?name=op7*")
    yield "The overview", measure(web, "/")


def print_rows(rows):
    with tempfile.TemporaryDirectory() as folder:
        site = Site(Path(folder))
        try:
            for row in rows(site):
                print("| {} | {} |".format(*row), flush=True)
        finally:
            site.close()


if __name__ == "__main__":
    print_rows(rows)
