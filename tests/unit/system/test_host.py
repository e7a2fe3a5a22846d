import psutil
import pytest

from farm.system import host
from tests.unit.cann_trees import write

MIB = 1 << 20
V1 = "5:memory:/job\n3:cpu,cpuacct:/job\n1:name=systemd:/job\n"
V2 = "0::/slice/job\n"
MOUNTS = """\
1 0 0:1 / / rw - overlay overlay rw
2 1 0:2 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw
3 1 0:3 / /sys/fs/cgroup/cpuacct,cpu rw - cgroup cgroup rw,cpu,cpuacct
4 1 0:4 /job /sys/fs/cgroup/memory rw shared:1 master:2 - cgroup cgroup rw,memory
"""


def machine(root, listing, files):
    write(root / "proc/self/cgroup", listing)
    write(root / "proc/self/mountinfo", MOUNTS)
    for name, text in files.items():
        write(root / "sys/fs/cgroup" / name, f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        (V2, {"slice/job/cpu.max": "50000 100000", "slice/job/memory.max": 64 * MIB}),
        (
            V2,
            {
                "slice/job/cpu.max": "max 100000",
                "slice/job/memory.max": 128 * MIB,
                "slice/cpu.max": "100000 100000",
                "slice/memory.max": 64 * MIB,
            },
        ),
        (V2, {"cpu.max": "100000 100000", "memory.max": 64 * MIB}),
        (
            V1,
            {
                "cpuacct,cpu/job/cpu.cfs_quota_us": 100000,
                "cpuacct,cpu/job/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 64 * MIB,
            },
        ),
    ],
    ids=["v2", "v2, limited above", "v2, a container's own root", "v1"],
)
def test_the_tightest_cgroup_limit_counts(tmp_path, listing, files):
    root = machine(tmp_path, listing, files)
    assert (host.usable_cores(root), host.usable_memory(root)) == (1, 64 * MIB)


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("", {}),
        (V2, {"slice/job/cpu.max": "max 100000", "slice/job/memory.max": "max"}),
        (V2, {"slice/job/cpu.max": "999900000 100000"}),
        (
            V1,
            {
                "cpuacct,cpu/job/cpu.cfs_quota_us": -1,
                "cpuacct,cpu/job/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 9223372036854771712,
            },
        ),
    ],
    ids=["no cgroup", "v2", "more than the host has", "v1"],
)
def test_without_a_limit_the_whole_host_counts(tmp_path, listing, files):
    root = machine(tmp_path, listing, files)
    assert host.usable_cores(root) == len(host.allowed_cores())
    assert host.usable_memory(root) == psutil.virtual_memory().total
