"""sccache with the same objects and the same bucket, as a measure for farm's remote cache."""

import shutil

from tests.bench.rig import Row, timed
from tests.harness import free_port, wait_for

MEASURE = "The same objects through sccache: from that bucket, over its local disk"
AT_ONCE = 16


def sccache_row(site, server, root):
    """sccache does not know asc_opc. So each kernel's files become the data of a C file, for gcc."""
    if not shutil.which("sccache"):
        return Row(MEASURE, "not measured, since sccache is not on PATH")
    (folder := site.folder / "sccache").mkdir()
    for number, kernel in enumerate(objects := sorted(root.glob("*/*/*.o"))):
        data = kernel.read_bytes() + kernel.with_suffix(".json").read_bytes()
        escaped = "".join(f"\\{byte:o}" for byte in data)
        (folder / f"{number}.c").write_text(f'const char kernel[] = "{escaped}";\n')
    script = f"cd {folder}; seq 0 {len(objects) - 1} | xargs -P {AT_ONCE} -I N sccache gcc -c N.c -o N.o"
    remote = {
        "SCCACHE_BUCKET": server.name,
        "SCCACHE_ENDPOINT": server.endpoint,
        "SCCACHE_REGION": "us-east-1",
    }
    figures = []
    for env in ({"SCCACHE_DIR": folder / "cache"}, remote):
        env |= {"SCCACHE_SERVER_PORT": free_port(), "SCCACHE_CONF": folder / "none"}
        daemon = site.spawn(
            ["sccache"], SCCACHE_START_SERVER=1, SCCACHE_NO_DAEMON=1, SCCACHE_LOG="info", **env
        )
        wait_for(lambda daemon=daemon: "server started" in daemon.output)
        timed(site, ["sh", "-ec", script], **env)
        server.requests.clear()
        figures.append(timed(site, ["sh", "-ec", script], **env))
        stats = site.spawn(["sccache", "--show-stats", "--stats-format", "json"], **env).wait().json
        assert sum(stats["stats"]["cache_hits"]["counts"].values()) == len(objects)
        daemon.kill()
    local, seconds = figures
    result = (
        f"{seconds / local:.2f} ({seconds:.1f} s over {local:.1f} s), in {server.requests.total():,} requests"
    )
    return Row(MEASURE, result)
