"""What the benchmarks share: a fresh site with a corpus entry, and a way to time a build."""

import contextlib
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from farm.system.removal import remove_tree
from tests.corpus import Entry, corpus_location
from tests.harness import Site
from tests.large_files import peak_memory


class Row(NamedTuple):
    measure: str
    result: str
    target: str = ""
    met: bool | None = None


class Cost(NamedTuple):
    seconds: float
    # Of the coordinator, Redis, the worker and their guardians, but not of the compilers.
    cpu: float
    coordinator_memory: int


@contextlib.contextmanager
def fresh_site():
    site = Site(Path(tempfile.mkdtemp(prefix="farm-bench-")).resolve())
    try:
        yield site
    finally:
        site.close()
        remove_tree(site.folder)


@contextlib.contextmanager
def unpacked(name, *flags):
    with fresh_site() as site:
        entry = Entry(corpus_location(), name, site.folder / name, site.env, *flags)
        site.env |= entry.env
        # Otherwise the first run pays for writing out what was just unpacked.
        os.sync()
        yield site, entry


def timed(site, args, **env):
    start = time.monotonic()
    process = site.spawn(args, **env)
    process.popen.wait()
    seconds = time.monotonic() - start
    process.wait()
    return seconds


def costed(site, *args):
    """Runs a command of farm's, and samples its own processes ten times a second."""
    start = time.monotonic()
    process = site.start(*args)
    coordinator = psutil.Process(process.pid)
    own, cpu, memory, next_search = {coordinator}, {}, 0, 0
    while True:
        # An ended process can still be read until it is reaped.
        ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)
        seconds = time.monotonic() - start
        if seconds > next_search:
            own, next_search = own | _farm_processes(coordinator), seconds + 1 + seconds / 10
        for one in own:
            with contextlib.suppress(psutil.Error):
                cpu[one] = sum(one.cpu_times()[:2])
        memory = max(memory, peak_memory(process.pid))
        if ended:
            process.wait()
            return Cost(seconds, sum(cpu.values()), memory)
        time.sleep(0.1)


def own_cpu(servers):
    """The CPU that Redis servers and workers have used so far, with their guardians."""
    parents = [psutil.Process(server.pid) for server in servers]
    children = [child for parent in parents for child in parent.children()]
    guardians = [child for child in children if "guardian.py" in " ".join(child.cmdline())]
    return sum(sum(one.cpu_times()[:2]) for one in parents + guardians)


def _farm_processes(coordinator):
    found = set()
    for child in coordinator.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            is_own = child.ppid() == coordinator.pid or "guardian.py" in " ".join(child.cmdline())
            found |= {child} if is_own else set()
    return found
