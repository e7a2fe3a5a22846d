import contextlib
import os
import pty
import subprocess

from tests.browser import Web
from tests.harness import FARM, PATIENCE, wait_for
from tests.job_files import shell, write_jobs
from tests.nights import small_tree, write_nightly


def at_terminal(site, answer, *args, **env):
    """The exit code, and what the terminal has shown."""
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    code = subprocess.run([FARM, *args], env=site.env | env, timeout=PATIENCE, **streams).returncode
    os.close(terminal)
    shown = b""
    # A terminal that is closed ends with an error.
    with open(keyboard, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while data := screen.read(1 << 16):
            shown += data
    return code, shown.decode()


def test_cancelling_anothers_build_asks_first_and_the_records_say_who_cancelled_and_drained(site, demo):
    site.redis()
    demo.edit("add/add.cpp", "// simulate: seconds=500")
    site.worker("a", "--simulate", "--soc", "ascend910b")
    build, web = site.start("submit", *demo.flags, "Add", "--json", FARM_USER="first"), Web(site)
    wait_for(lambda: web.metrics().get("farm_steps running"))
    site.env["FARM_USER"] = "second"
    site.farm("drain", "a")
    wait_for(lambda: "The worker a was drained by second@" in build.stderr)
    code, shown = at_terminal(site, "n", "cancel", "last")
    assert code == 130 and "belongs to first@" in shown and build.is_running
    assert at_terminal(site, "y", "cancel", "last")[0] == 0
    assert build.wait(130).json["cancelled_by"].startswith("second@")
    page = web.get("/")
    assert "cancelled by second@" in page and "drained by second@" in page
    assert "drained by second@" in web.get("/builds/last")


def test_emptying_a_shared_cache_asks_first_and_only_at_a_terminal(site, demo):
    assert "Others" not in at_terminal(site, "", "cache", "evict", "--all")[1]
    site.env["FARM_STORE"] = str(store := site.folder / "shared")
    site.farm("submit", *demo.flags, "Relu")
    for words in (["evict", "--all"], ["gc", "--limit", "0"], ["limit", "1"]):
        code, shown = at_terminal(site, "", "cache", *words)
        assert code == 130 and "Others may use the cache" in shown
    assert list(store.glob("v1/results/*/*"))
    assert at_terminal(site, "", "cache", "evict", "--all", "--yes")[0] == 0
    assert not list(store.glob("v1/results/*/*"))


def test_a_night_of_kernels_and_jobs_fits_80_columns_and_says_a_mistake_once(site):
    (demo := small_tree(site.folder / "demo")).edit("add/add.cpp", "#error broken")
    write_jobs(jobs := site.folder / "jobs.toml", shell("good", "true"), shell("bad", "false"))
    tree = {"path": str(demo.tree), "socs": ["ascend910b", "ascend950"]}
    night = site.farm(
        "nightly", write_nightly(site.folder, tree, jobs=[jobs]), "--simulate", "--json", code=1
    )
    assert night.stderr.count("Reproduce:") == 2
    counts = "12 kernels (4 built, 8 failed) and 2 jobs (1 built, 1 failed) and 3 other steps (3 built)"
    assert counts in night.stderr
    (listed,) = site.farm("status", "--json").json["builds"]
    for found in (listed, night.json):
        assert [found[f"{kind}counts"]["failed"] for kind in ("", "kernel_", "job_")] == [9, 8, 1]
    for words in ([], ["last"]):
        text = site.farm("status", *words, COLUMNS="").stdout
        assert counts in " ".join(text.split())
        # A compiler's line, a command to copy and a path stay whole.
        prose = [line for line in text.splitlines() if not (words and line.startswith("    "))]
        assert max(len(line) for line in prose if len(line.split()) > 1) <= 80
