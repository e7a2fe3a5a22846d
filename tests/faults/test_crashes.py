"""Exceptions that nobody expected, planted in one function at a time."""

import sys
from pathlib import Path

import pytest

from tests.faults.farm_under_test import ONE, logged
from tests.unit.cann_trees import write


def start_with_bug(site, place, *args, **env):
    module, _, function = place.partition(":")
    code = (
        f"import {module} as m; m.{function} = lambda *_, **__: 1 / 0; from farm.cli.main import main; main()"
    )
    return site.spawn([sys.executable, "-c", code, *args], **env)


def assert_saved(text):
    line = next(line for line in text.splitlines() if "The traceback is in" in line)
    path = Path(line.partition("The traceback is in ")[2].split()[0].rstrip("'\""))
    assert "ZeroDivisionError" in line and "Traceback" in path.read_text() and path.parent.name == "crashes"


@pytest.mark.parametrize(
    ("place", "has_journal"),
    [
        ("farm.cann.plan.plan:Planner.plan", False),
        ("farm.cann.inputs.sources:SourceScanner.sources", True),
        ("farm.board.board:Board.events", True),
        ("farm.publish.output_root:OutputRoot.publish", True),
        ("farm.publish.output_root:build_index", True),
    ],
)
def test_a_command_exits_3_with_its_journal_closed_and_its_reports_written(site, demo, place, has_journal):
    build = start_with_bug(site, place, "submit", *demo.flags, "--ops", "Relu", "--junit", "j.xml", "--json")
    assert_saved(build.wait(3).stderr)
    assert build.json["exit_code"] == 3 and "ZeroDivisionError" in (site.folder / "j.xml").read_text()
    builds = site.farm("status", "--json").json["builds"]
    assert [one["state"] for one in builds] == ["error"] * has_journal
    assert not site.leftovers()


def test_a_night_that_crashes_after_its_build_is_no_success(site, demo):
    text = 'archive = "archive"\non_failure = "cat > told"\n[[tree]]\npath = "demo"\nsocs = ["ascend950"]\n'
    file = write(site.folder / "nightly.toml", text)
    night = start_with_bug(site, "farm.nightly.nightly:save_journal", "nightly", file, "--simulate")
    assert_saved(night.wait(3).stderr)
    assert_saved((site.folder / "told").read_text())
    assert site.farm("status", "last", "--json").json["state"] == "error"


def test_wrap_exits_3_even_if_its_command_ignores_the_failed_call(site, cv):
    wrapped = start_with_bug(
        site, "farm.wrap.handler:parse_invocation", "wrap", "--", "sh", "-c", "asc_opc; true"
    )
    assert_saved(wrapped.wait(3).stderr)


def test_a_bug_in_a_step_fails_that_step_and_the_worker_goes_on(site, farm, cv):
    worker = start_with_bug(
        site, "workers.execute.compile:judge_compile", "worker", "--name", "a", "--soc", cv.soc
    )
    logged(worker, "worker_started")
    (failure,) = farm.submit(ONE, "--json").wait(3).json["failures"]
    assert_saved(failure["message"])
    assert failure["state"] == "error" and farm.paused("a") == ""


@pytest.mark.parametrize(
    "place",
    [
        "farm.system.process:Supervisor.measure",
        "workers.execute.scratch_disk:ScratchDisk.look",
        "workers.toolkit_source:ToolkitSource._check",
        "workers.slots:Slots._report",
        "workers.daemon:Daemon._info",
    ],
)
def test_a_bug_in_any_other_thread_ends_the_worker(site, farm, cv, place):
    worker = start_with_bug(site, place, "worker", "--soc", cv.soc)
    farm.submit(ONE, "--wait")
    assert_saved(worker.wait(3, patience=60).stderr)


def test_no_library_cleans_up_at_the_exit_of_a_command_whose_threads_may_still_use_it(site):
    # As OpenSSL's own handler can, with a thread that is still connecting.
    crash = "import ctypes; c = ctypes.CDLL(None); getattr(c, '__cxa_atexit')(c.abort, None, None)"
    code = f"{crash}; from farm.cli.main import main; main()"
    assert "No build" in site.spawn([sys.executable, "-c", code, "status", "last"]).wait(2).stderr
