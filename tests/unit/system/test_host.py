import psutil
import pytest

from farm.system import host

MIB = 1 << 20
V1 = "5:memory:/job\n3:cpu,cpuacct:/job\n1:name=systemd:/job\n"
V2 = "0::/slice/job\n"


def machine(root, listing, files):
    for name, text in {"../../../proc/self/cgroup": listing, **files}.items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n" if name != "../../../proc/self/cgroup" else text)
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
                "cpu,cpuacct/job/cpu.cfs_quota_us": 100000,
                "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
                "memory/job/memory.limit_in_bytes": 64 * MIB,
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
                "cpu,cpuacct/job/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
                "memory/job/memory.limit_in_bytes": 9223372036854771712,
            },
        ),
    ],
    ids=["no cgroup", "v2", "more than the host has", "v1"],
)
def test_without_a_limit_the_whole_host_counts(tmp_path, listing, files):
    root = machine(tmp_path, listing, files)
    assert host.usable_cores(root) == len(host.allowed_cores())
    assert host.usable_memory(root) == psutil.virtual_memory().total
