import hashlib
import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from farm.services import Services
from farm.settings import Settings
from tests.harness import wait_for
from tests.nights import changes, commit, junit_cases, latest, night, small_tree, start, write_nightly
from tests.trees import contents

SOCS = ["ascend910b", "ascend950"]
PACKAGE = 'ls build/simulated/*/bin/config/*/binary_info_config.json > "$FARM_NIGHTLY_RUN/${PWD##*/}.pkg"'
ALERT = 'cat > alert.txt; cp "$FARM_NIGHTLY_SUMMARY" alert.json'


def test_a_red_night_between_two_green_ones(site):
    one, two = (small_tree(site.folder / name) for name in ("one", "two"))
    commit(one.tree, "start")
    trees = ({"path": name, "socs": SOCS[:1], "package": PACKAGE} for name in ("one", "two"))
    write_nightly(site.folder, *trees, keep=1, on_failure=ALERT)

    summary, first = night(site)
    manifest = json.loads((first / "manifest.json").read_text())
    published = {name: data for name, data in contents(one.root).items() if name != "SIMULATED.txt"}
    assert manifest["cells"][0]["files"] == {n: hashlib.sha256(d).hexdigest() for n, d in published.items()}
    assert manifest["cells"][0]["commit"] == subprocess.getoutput(f"git -C {one.tree} rev-parse HEAD")
    assert manifest["toolkit"] == summary["toolkit"]
    assert manifest["packages"] == {"one": "built", "two": "built"}
    assert latest(site) == first
    assert not (site.folder / "alert.txt").exists()

    two.edit("relu/relu.cpp", "#error <b>planted</b>")
    summary, second = night(site, "--report", "night.html", code=1)
    relus = {("two:ascend910b", f"Relu_{dtype}_high_performance") for dtype in ("float16", "float32")}
    assert changes(summary) == {"newly_failing": relus}
    assert [path.name for path in second.glob("*.pkg")] == ["one.pkg"]
    assert junit_cases(second / "junit.xml", "skipped") == {"package two"}
    assert f"Newly failing since {first.name}" in (site.folder / "night.html").read_text()
    assert "<b>planted</b>" in (site.folder / "alert.txt").read_text()
    assert json.loads((site.folder / "alert.json").read_text()) == {"version": 1, **summary}
    assert latest(site) == first
    assert (first / "two.pkg").exists()

    shutil.rmtree(two.tree)
    small_tree(two.tree)
    summary, third = night(site)
    assert changes(summary) == {"fixed": relus}
    assert latest(site) == third
    assert first.exists()
    assert not second.exists()


def test_each_soc_is_snapshotted_before_the_next_prepare_wipes_the_tree(site):
    demo = small_tree(site.folder / "ops")
    prepare = """
        test {soc} = ascend910b || until test -e go; do sleep 0.1; done
        rm -rf build/simulated
        echo '#pragma once // {soc}' | tee math/add/op_kernel/add.h > build/tbe/ascendc/add/add.h
    """
    write_nightly(site.folder, {"path": "ops", "socs": SOCS, "prepare": prepare, "package": PACKAGE})

    process = start(site)
    journals = Services(Settings(home=site.folder / "home")).journals
    # The first SOC compiles while the second is being prepared.
    wait_for(lambda: any(build.counts.get("built") == 7 for build in journals.recent(1)))
    (demo.tree / "go").touch()
    run = Path(process.wait().json["run"])

    assert journals.find("last").priority == "nightly"
    assert len((run / "ops.pkg").read_text().splitlines()) == 2
    built = contents(demo.root)
    for header in demo.tree.rglob("add.h"):
        header.write_text("#pragma once // ascend910b\n")
    assert site.farm("submit", *demo.flags, "--json").json["counts"]["cached"] == 6
    assert contents(demo.root) == built


def test_a_cell_that_cannot_be_prepared_fails_alone_and_is_no_mass_change(site):
    one, two = (small_tree(site.folder / name) for name in ("one", "two"))
    prepare = "if test -e broken-{soc}; then env; echo no such target; exit 7; fi"
    write_nightly(
        site.folder,
        {"path": "one", "socs": SOCS, "prepare": prepare, "package": PACKAGE},
        {"path": "two", "socs": SOCS[:1], "package": PACKAGE},
    )
    night(site)

    (one.tree / "broken-ascend910b").touch()
    stale = two.sources / "relu/relu.cpp"
    original = stale.read_text()
    stale.write_text(original + "// only in the copy\n")
    shutil.rmtree(two.root)
    summary, run = night(site, code=1, FARM_STORE=site.folder / "home/store")
    cells = {(scope, f"prepare {scope}") for scope in ("one:ascend910b", "two:ascend910b")}
    assert changes(summary) == {"newly_failing": cells}
    assert junit_cases(run / "junit.xml", "failure") == {name for _, name in cells}
    assert "exited with 7" in summary["failures"][0]["message"]
    assert "differs from its original" in summary["failures"][1]["message"]
    assert "no such target" in (run / "report.html").read_text()
    assert "FARM_STORE" not in (run / "logs/prepare/one.ascend910b.log").read_text()
    assert {target["scope"] for target in summary["targets"]} == {"one:ascend950"}
    assert not two.root.exists() and str(two.root) not in summary["outputs"]
    assert not list(run.glob("*.pkg"))

    (one.tree / "broken-ascend910b").unlink()
    stale.write_text(original)
    assert changes(night(site)[0]) == {"fixed": cells}


@pytest.mark.parametrize(
    ("package", "state"),
    [("false\ntrue", "failed"), (["no-such-program"], "failed"), ("sleep 600", "timed_out")],
)
def test_a_failed_package_makes_the_night_red(site, package, state):
    small_tree(site.folder / "ops")
    limit = 0.2 if state == "timed_out" else 600
    tree = {"path": "ops", "socs": SOCS[:1], "package": package}
    write_nightly(site.folder, tree, command_timeout=limit, on_failure="echo no mail; false")

    process = start(site).wait(1)

    assert [(one["name"], one["state"]) for one in process.json["failures"]] == [("package ops", state)]
    assert not latest(site).exists()
    assert "on_failure did not succeed" in process.stderr
    assert not site.leftovers()


def test_a_root_that_cannot_be_written_fails_only_its_cell(site):
    demo = small_tree(site.folder / "ops")
    demo.root.parent.mkdir(parents=True)
    demo.root.touch()
    write_nightly(site.folder, {"path": "ops", "socs": SOCS[:1]})
    summary, _ = night(site, code=1)
    assert [one["name"] for one in summary["failures"]] == ["prepare ops:ascend910b"]
    assert summary["error"] is None


def test_a_second_nightly_waits_and_sigterm_ends_the_prepare_command_with_an_alert(site):
    demo = small_tree(site.folder / "ops")
    prepare = "test -e started && exit; trap 'touch tidied' TERM; sleep 600 & touch started; wait"
    write_nightly(site.folder, {"path": "ops", "socs": SOCS[:1], "prepare": prepare}, on_failure=ALERT)
    first = start(site)
    wait_for((demo.tree / "started").exists)
    second = start(site)
    wait_for(lambda: "Waiting for the nightly" in second.stderr)

    first.signal(signal.SIGTERM)

    assert first.wait(130).json["state"] == "cancelled"
    assert (demo.tree / "tidied").exists()
    assert second.wait().json["changes"]["since"] is None
    assert "SIGTERM" in (site.folder / "alert.txt").read_text()
    assert not site.leftovers()


def test_on_failure_hears_that_redis_is_away(site):
    small_tree(site.folder / "ops")
    server = site.redis()
    server.stop()
    write_nightly(site.folder, {"path": "ops", "socs": SOCS[:1], "package": PACKAGE}, on_failure=ALERT)

    _, run = night(site, code=3, FARM_REDIS_URL=server.url.replace("//", "//:hunter2@"), FARM_REDIS_GRACE=0.1)

    assert "Redis" in (site.folder / "alert.txt").read_text()
    assert json.loads((site.folder / "alert.json").read_text())["exit_code"] == 3
    assert not [path for path in run.rglob("?*.*") if "hunter2" in path.read_text() or path.suffix == ".pkg"]


def test_job_files_are_checked_first_and_join_the_report(site):
    demo = small_tree(site.folder / "ops")
    tree = {"path": "ops", "socs": SOCS[:1], "prepare": ["touch", "prepared"], "package": PACKAGE}
    write_nightly(site.folder, tree, jobs=["checks.toml"], on_failure=ALERT)
    jobs = site.folder / "checks.toml"

    jobs.write_text('[[job]]\nname = "golden"\ncomand = ["true"]')
    start(site).wait(2)
    assert "comand" in (site.folder / "alert.txt").read_text()
    assert not (demo.tree / "prepared").exists()

    jobs.write_text('[[job]]\nname = "golden"\ncommand = ["touch", "x.bin"]\noutputs = ["x.bin"]')
    _, run = night(site)
    assert (run / "jobs/checks/golden/x.bin").exists()

    # This fails as long as the archive of the last night is no input.
    jobs.write_text('[[job]]\nname = "golden"\ncommand = ["ls", "archive"]\ninputs = ["a*"]')
    summary, run = night(site, code=1)
    assert changes(summary) == {"newly_failing": {("checks.toml", "golden")}}
    assert junit_cases(run / "junit.xml", "failure") == {"golden"}
    assert (run / "ops.pkg").exists()
