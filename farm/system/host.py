"""What this process may really use of its host: cores, memory, disk, devices and open files."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

ASCEND_MANAGER = Path("/dev/davinci_manager")


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(os.getpid()))


def usable_cores(root: Path = Path("/")) -> int:
    quotas = []
    for folder in _cgroups("cpu", root):
        numbers = _numbers(folder / "cpu.max") or _numbers(
            folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
        )
        if numbers:
            quotas.append(math.ceil(numbers[0] / numbers[1]))
    return min([len(allowed_cores()), *quotas])


def usable_memory(root: Path = Path("/")) -> int:
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [limit for folder in _cgroups("memory", root) for n in names for limit in _numbers(folder / n)]
    return min([psutil.virtual_memory().total, *limits])


def available_memory() -> int:
    return psutil.virtual_memory().available


def free_disk(folder: Path) -> int:
    return psutil.disk_usage(str(folder)).free


def allow_open_files(wanted: int) -> int:
    """Raises this process's limit, no further than needed since compilers inherit it. Returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(wanted, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def has_ascend_driver() -> bool:
    return ASCEND_MANAGER.is_char_device()


def ascend_devices() -> list[str]:
    names = (path.name.removeprefix("davinci") for path in Path("/dev").glob("davinci*"))
    return sorted(filter(str.isdigit, names), key=int)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and all above it, since any of them may hold the limit. Both versions."""
    entries = (line.split(":", 2) for line in _lines(root / "proc/self/cgroup"))
    # Version 2 names no controller.
    own = {name: Path(path) for _, names, path in entries for name in names.split(",")}
    for line in _lines(root / "proc/self/mountinfo"):
        _, _, _, top, place, *_, kind, _, options = line.split(" ")
        is_for_it = kind == "cgroup2" or (kind == "cgroup" and controller in options.split(","))
        if is_for_it and (path := own.get("" if kind == "cgroup2" else controller)):
            # A container has only its own part mounted.
            below = path.relative_to(top) if path.is_relative_to(top) else Path()
            yield from (root / place.lstrip("/") / part for part in (below, *below.parents))


def _lines(file: Path) -> list[str]:
    return os.fsdecode(file.read_bytes()).split("\n")[:-1] if file.exists() else []


def _numbers(*files: Path) -> list[int]:
    """Nothing if a file is absent, or says "max" or -1, which mean no limit."""
    try:
        words = [word for file in files for word in file.read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []
