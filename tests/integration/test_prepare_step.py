"""Preparing as a step of a build: its log, its failures, its end, and what its programs are given."""

import shutil
import signal
from xml.etree import ElementTree

import pytest

from tests.checkouts import ADD_DEFINITION, ADD_TILING, CONFIG, SOC, prepare, prepare_by_hand, submit
from tests.harness import wait_for
from tests.marks import slow_cases
from tests.unit.cann_trees import append, write

NEEDS_GNU_AWK = """echo a | awk 'match($0, /(a)/, found) { print found[1] }' > awk-said || true\n"""


def run_while_building(checkout, script):
    write(checkout.root / "scripts/util/hook.sh", script)
    hook = "COMMAND sh ${CMAKE_SOURCE_DIR}/scripts/util/hook.sh"
    append(checkout.root / "CMakeLists.txt", f"add_custom_command(TARGET shared_copy {hook})\n")


def test_preparing_has_one_line_a_time_and_a_log_and_is_no_kernel(site, checkout):
    built = submit(site, checkout, "--soc", SOC, "Add", "--json", "--report", "r.html", "--junit", "j.xml")
    assert built.stderr.startswith(f"Preparing {checkout.root}: farm will configure it for Add.")
    assert "Built target" not in built.stderr and "Preparing the tree took" in built.stderr
    assert built.json["seconds"] > built.json["preparing_seconds"] > 0 and built.json["counts"]["total"] == 1
    assert 'id="preparing"' in (checkout.root / "r.html").read_text()
    assert f'name="prepare {SOC}"' in (checkout.root / "j.xml").read_text()
    shutil.rmtree(site.folder / "home/preparing")
    assert "Built target ophost_math" in site.farm("logs", "mine", "prepare").stdout


@pytest.mark.parametrize("source", [ADD_TILING, *slow_cases(ADD_DEFINITION)])
def test_an_error_in_host_code_fails_the_build_with_its_diagnostic(site, checkout, source):
    submit(site, checkout, "--soc", SOC, "Add")
    append(checkout.root / source, "#error a mistake\n")
    failed = submit(site, checkout, "Add", "--junit", "junit.xml", code=1)
    assert f"{source}:2:2: error: #error a mistake" in failed.stdout and "SOC" not in failed.output
    assert "a mistake" in ElementTree.parse(checkout.root / "junit.xml").find(".//failure").text
    assert "a mistake" in site.farm("logs", "mine").stdout
    # Another operator can still be built, and the mistake is not forgotten.
    submit(site, checkout, "Abs")
    assert "a mistake" in prepare(site, checkout, code=1).stderr


def test_a_wrong_option_is_bad_input_and_a_full_disk_is_the_farms_fault(site, checkout):
    wrong = submit(site, checkout, "--soc", SOC, code=2, FARM_CMAKE_ARGS="-DASCEND_OP_NAME=bad").stderr
    assert "No such operator: bad" in wrong and "cmake_args" in wrong
    run_while_building(checkout, "cp CMakeCache.txt /dev/full")
    assert "No space left on device" in submit(site, checkout, code=3).stdout


@pytest.mark.parametrize("ending", ["interrupt", "cancel", *slow_cases("kill")])
def test_preparing_can_be_followed_and_ended_and_leaves_no_old_report(site, checkout, ending):
    hold, report = site.folder / "hold", write(site.folder / "junit.xml", "an old green report")
    run_while_building(checkout, f"echo halfway; touch {hold}; while [ -e {hold} ]; do sleep 0.05; done")
    flags = ["--soc", SOC, "--junit", report, *["--detach"] * (ending == "cancel")]
    build = site.start("submit", *flags, cwd=checkout.root)
    wait_for(hold.exists)
    wait_for(lambda: "halfway" in site.farm("logs", "mine").stdout)
    # The journal names the step at the build's next tick.
    wait_for(lambda: "prepare" in site.farm("status", "mine").stdout)
    if ending == "cancel":
        site.farm("cancel", build.wait().stdout.strip())
    else:
        build.signal(signal.SIGINT if ending == "interrupt" else signal.SIGKILL)
        build.wait(130 if ending == "interrupt" else -signal.SIGKILL)
    wait_for(lambda: not site.leftovers())
    assert report.read_text() == "" if ending == "kill" else 'errors="1"' in report.read_text()
    assert "has not finished" in submit(site, checkout, "--no-prepare", code=2).stderr


def test_two_builds_of_a_fresh_checkout_prepare_it_once(site, checkout):
    for build in [site.start("submit", "--soc", SOC, cwd=checkout.root) for _ in range(2)]:
        build.wait()
    assert checkout.events().count("configure") == 1 and checkout.published() == {"Add", "Abs"}


def test_host_compiles_keep_within_the_slots_and_ccache_ignores_the_path(site, checkout):
    run_while_building(
        checkout, 'echo "$MAKEFLAGS $CMAKE_BUILD_PARALLEL_LEVEL $CCACHE_BASEDIR $CCACHE_NOHASHDIR" > seen'
    )
    site.env = {name: value for name, value in site.env.items() if not name.startswith("CCACHE_")}
    submit(site, checkout, "--soc", SOC, "-j1", MAKEFLAGS="-j64")
    seen = (checkout.build / "seen").read_text()
    assert seen.endswith(f" 1 {checkout.root} 1\n") and "-j64" not in seen


def test_scripts_that_need_gnu_awk_get_it_or_are_refused(site, checkout, toolkit):
    write(toolkit.home / "bin/awk", "#!/bin/sh\nexit 2\n").chmod(0o755)
    run_while_building(checkout, NEEDS_GNU_AWK)
    entry = {"name": "Add", "compute_units": [SOC], "options": "", "compile_options": {SOC: ["-DFAST"]}}
    checkout.change({CONFIG: [entry]})
    prepare_by_hand(site, checkout)
    assert "add.py lacks its compile options" in submit(site, checkout, code=2).stderr
    (site.folder / "few").mkdir()
    for program in ("sh", "cmake"):
        (site.folder / "few" / program).symlink_to(shutil.which(program))
    assert (
        "apt install gawk"
        in prepare(site, checkout, code=2, PATH=f"{toolkit.home}/bin:{site.folder}/few").stderr
    )
    prepare(site, checkout)
    assert (checkout.build / "awk-said").read_text() == "a\n"
