"""Hosts that share a home on NFS with `nolock`, where none sees another's locks."""

import os

from tests.harness import wait_for
from tests.job_files import counts, shell, write_jobs

# Python starts each process with this.
HOST = """\
import fcntl, socket
fcntl.flock, socket.gethostname = lambda *_: None, lambda: {!r}
"""


def on_host(site, name):
    (folder := site.folder / name).mkdir()
    (folder / "sitecustomize.py").write_text(HOST.format(name))
    return {"PYTHONPATH": folder}


def test_a_build_leaves_alone_the_scratch_of_another_hosts_build(site):
    began, go = site.folder / "began", site.folder / "go"
    script = f"echo >> {began}; touch made; until [ -e {go} ]; do sleep 0.05; done"
    slow = write_jobs(site.folder / "slow/jobs.toml", shell("slow", script, outputs=["made"]))
    quick = write_jobs(site.folder / "quick/jobs.toml", shell("quick", "true"))
    first = site.start("run", slow, "--json", **on_host(site, "one"))
    wait_for(began.exists)
    site.farm("run", quick, **on_host(site, "two"))
    go.touch()
    assert counts(first.wait()) == {"built": 1} and began.read_text() == "\n"


def test_an_idle_worker_keeps_its_folder_fresh_and_gets_its_name_back_after_a_reboot(site):
    site.redis()
    site.env["FARM_LEASE"] = "0.25"
    worker = site.worker("a", **on_host(site, "before"))
    (folder,) = site.folder.glob("a/scratch/*/a.runs/*")
    os.utime(folder, (0, 0))
    wait_for(lambda: folder.stat().st_mtime)
    worker.kill()
    site.worker("a", **on_host(site, "after"))
