"""Leaving a build and coming back to it, and reading its logs while it runs."""

import json
import signal
import subprocess

import pytest

from farm.board.messages import LOG_BYTES_KEPT
from tests.browser import Web
from tests.harness import FARM, PATIENCE, kill_all, wait_for
from tests.job_files import shell, write_jobs
from tests.journals import journal_of, journals_of
from tests.nights import SOC, latest, small_tree, write_nightly

WAIT_FOR = 'until [ -e "$1/{}" ]; do sleep 0.05; done'


@pytest.fixture(autouse=True)
def no_detached_build_is_left(site):
    yield
    kill_all(site.leftovers())


def held_job(site, before="", after="", **keys):
    """It goes on when the test makes the file `go`."""
    script = "\n".join([before, WAIT_FOR.format("go"), after])
    return write_jobs(site.folder / "jobs/jobs.toml", shell("held", script, site.folder, **keys))


def test_a_detached_build_has_read_its_tree_and_attach_exits_as_it_does(site, demo):
    site.redis()
    assert "Did you mean Relu" in site.farm("submit", *demo.flags, "Rellu", "--detach", code=2).stderr
    (demo.sources / "relu/relu.h").write_text("// stale")
    stale = site.farm("submit", *demo.flags, "--no-prepare", "--detach", "--json", code=2).json
    assert "differs from its original" in stale["error"]

    demo.edit("add/add.cpp", "#error broken")
    # Like $(farm submit --detach 2>&1), this returns only when nothing holds the pipe.
    command = [FARM, "submit", *demo.flags, "Add", "Gelu", "-k", "--wait", "--detach", "--junit", "junit.xml"]
    said = subprocess.check_output(
        command, stderr=subprocess.STDOUT, env=site.env, cwd=site.folder, timeout=PATIENCE
    )
    build = said.decode().split()[-1]
    demo.edit("gelu/gelu.cpp", "#error too late")
    first = site.start("attach", build)
    wait_for(lambda: "Waiting for a worker" in first.stderr)
    first.signal(signal.SIGINT)
    assert f"farm cancel {build}" in first.wait(130).stderr

    second = site.start("attach", "mine", "--json")
    site.worker("a", "--simulate", "--soc", SOC)
    assert second.wait(1).json["counts"].items() >= {"failed": 4, "built": 4}.items()
    assert "error: broken" in (site.folder / "junit.xml").read_text()
    assert f"Build {build} FAILED" in site.farm("attach", build, code=1).stdout


def test_a_detached_run_outlives_its_terminal_and_a_report_that_fails_is_its_failure(site):
    jobs = held_job(site)
    script = f"{FARM} run {jobs} --detach --json --junit ci/junit.xml > id; echo $$ > shell; sleep 500"
    terminal = site.spawn(["sh", "-c", script])
    wait_for((site.folder / "shell").exists)
    subprocess.run(["kill", "-HUP", "--", f"-{terminal.pid}"], check=True)
    attached = site.start("attach", json.loads((site.folder / "id").read_text())["build"])
    (site.folder / "ci/junit.xml").mkdir()
    (site.folder / "go").touch()
    assert "1 built" in attached.wait(3).stdout and "Cannot write --junit" in attached.stderr


def test_a_detached_night_is_archived_by_the_time_that_attach_ends(site):
    demo = small_tree(site.folder / "demo")
    package = ["sh", "-c", f"echo packing; {WAIT_FOR.format('go')}", "sh", site.folder]
    file = write_nightly(site.folder, {"path": demo.tree, "socs": [SOC], "package": package})
    build = site.farm("nightly", file, "--simulate", "--detach").stdout.strip()
    wait_for(lambda: "packing" in site.farm("logs", build, "package").stdout)
    assert "packing" in Web(site).get(f"/builds/{build}/steps/2")
    attached = site.start("attach", build, "--json")
    (site.folder / "go").touch()
    assert attached.wait().json["run"] == str(latest(site))
    assert "no earlier run" in attached.stderr


def test_mine_is_my_latest_however_many_came_after_and_an_abandoned_build_ends_attach(site):
    journals_of(site).conclude(journal_of({}))
    assert "No build of" in site.farm("status", "mine", code=2).stderr
    mine = site.farm("run", write_jobs(site.folder / "jobs/jobs.toml", shell("j", "true")), "--json").json
    for number in range(120):
        journals_of(site).conclude(journal_of({}, id=f"29990101-000000-{number:06x}"))
    assert site.farm("status", "mine", "--json").json["build"] == mine["build"]
    assert site.farm("status", "last", "--json").json["owner"] == "ci@host"
    silent = journal_of({"state": "running"}, id="20250101-000000-0", state="running", updated=1)
    journals_of(site).append(silent.build, silent.steps.values(), [])
    assert "has been silent" in site.farm("attach", silent.build.id, code=3).stderr


@pytest.mark.parametrize("has_farm", [False, True])
def test_a_running_log_is_shown_and_followed_with_each_line_once(site, has_farm):
    if has_farm:
        site.redis()
        site.worker("a")
    build = site.start(
        "run", held_job(site, "echo one $PWD/a.c; printf half", "echo ' way'; echo two; exit 1")
    )
    wait_for(lambda: "one a.c\nhalf" in site.farm("logs", "mine", code=None).stdout)
    assert site.farm("logs", "mine", "--json").json["logs"][0]["log"] == "one a.c\nhalf"
    followers = [site.start("logs", "mine", *words) for words in (["-f"], ["hel", "--follow"])]
    wait_for(lambda: all("half" in follower.stdout for follower in followers))
    (site.folder / "go").touch()
    build.wait(1)
    for follower in followers:
        lines = follower.wait().stdout.splitlines()
        assert [line for line in lines if line[0] != "="][:3] == ["one a.c", "half way", "two"]
        assert "failed on" in follower.stdout and lines[-1].startswith("Reproduce")
    assert "leave out --json" in site.farm("logs", "mine", "-f", "--json", code=2).stderr


def test_a_cancelled_step_is_named_with_its_time_and_the_end_of_its_long_log(site):
    build = site.start("run", held_job(site, "seq 200000"), "--json", "--trace", "trace.json")
    wait_for(lambda: "200000" in site.farm("logs", "mine", code=None).stdout)
    site.farm("cancel", "mine")
    assert "STOPPED: jobs.toml/held on local, after" in build.wait(130).stderr
    assert [(step["name"], step["state"]) for step in build.json["stopped"]] == [("held", "not_run")]
    log = site.farm("logs", "mine").stdout
    assert "stopped on local after" in log and "bytes are left out" in log and "\n200000\n" in log
    assert LOG_BYTES_KEPT < len(log) < 3 * LOG_BYTES_KEPT
    (event,) = [
        e for e in json.loads((site.folder / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"
    ]
    assert event["args"]["stopped"] and event["dur"] > 0


def test_a_step_that_overruns_is_called_overdue_and_no_time_left_is_made_up(site):
    jobs = held_job(site)
    (site.folder / "go").touch()
    site.farm("run", jobs)
    (site.folder / "go").unlink()
    build = site.start("run", jobs)
    wait_for(lambda: "held on local is overdue: it took" in build.stderr)
    status = wait_for(lambda: (found := site.farm("status", "mine", "--json").json)["overdue"] and found)
    assert status["seconds_left"] is None and "1 step overdue" in site.farm("status", "mine").stdout
    (site.folder / "go").touch()
    build.wait()


def test_attach_and_follow_outlast_a_redis_that_restarts_empty(site):
    redis = site.redis()
    site.worker("a")
    # The warning about this key shows that `attach` has found the build.
    jobs = held_job(site, "echo one", "echo two", fingerprint=["true"])
    jobs.write_text(f'[[job]]\nname = "early"\ncommand = ["true"]\n{jobs.read_text()}after = ["early"]\n')
    build = site.farm("run", jobs, "--detach").stdout.strip()
    attached, follower = site.start("attach", build), site.start("logs", build, "-f")
    wait_for(lambda: "one" in follower.stdout and "no effect" in attached.stderr)
    redis.stop()
    redis.start()
    wait_for(lambda: "has lost this build" in (site.folder / f"home/detached/{build}.log").read_text())
    wait_for(lambda: "2 jobs (1 built" in site.farm("status", build, code=None).stdout)
    (site.folder / "go").touch()
    assert "succeeded" in attached.wait().stdout and "two" in follower.wait().stdout


def test_detach_returns_with_its_streams_closed_and_a_suspended_build_does_no_work(site):
    site.env["FARM_LEASE"] = "2"
    redis = site.redis()
    site.worker("a")
    site.spawn(["sh", "-c", f"{FARM} run {held_job(site)} --detach <&- >&-"]).wait()
    wait_for(lambda: site.farm("status", "mine", "--json").json["counts"]["running"])
    (submitter,) = [one for one in site.leftovers() if "--detach" in one.cmdline()]
    submitter.suspend()
    wait_for(lambda: not redis.client.keys("farm:board:*:ticket:*"))
    dropped = redis.client.time()[0]
    wait_for(lambda: redis.client.time()[0] > dropped + 4)
    submitter.resume()
    (site.folder / "go").touch()
    site.farm("attach", "mine")
    (attempt,) = site.farm("status", "mine", "--json").json["steps"][0]["attempts"]
    assert attempt["started"] + attempt["seconds"] < dropped + 2
