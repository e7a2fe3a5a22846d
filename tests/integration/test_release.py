"""A night that builds, tests and packages, and what it says afterwards."""

import hashlib
import shutil
import tarfile
from pathlib import Path

from tests.harness import FARM, wait_for
from tests.job_files import shell, write_jobs
from tests.nights import (
    SOC,
    TAR,
    changes,
    commit,
    digests_in,
    latest,
    manifest_of,
    night,
    small_tree,
    start,
    write_nightly,
)

CHECK = """
cat "$1"/ascend910b/*/*.o | sha256sum > report.xml
test -s "$1/config/ascend910b/binary_info_config.json"
test "$BROKEN $1" != "yes kernels/ops-nn/ascend910b" || ! test -e {flag}
"""


def test_the_example_checks_tonights_kernels_on_each_host_and_a_failing_check_leaves_latest_alone(site):
    shutil.copytree(Path(__file__).parents[2] / "configs/release", site.folder, dirs_exist_ok=True)
    (site.folder / "check.sh").write_text(CHECK.format(flag=site.folder / "broken"))
    _, nn = (small_tree(site.folder / name) for name in ("ops-math", "ops-nn"))
    site.env["PATH"] = f"{Path(FARM).parent}:{site.env['PATH']}"
    site.redis()
    for name, broken in (("a", "no"), ("b", "yes")):
        site.worker(name, "--simulate", "--soc", SOC, "--label", "npu", BROKEN=broken, FARM_PASS_ENV="BROKEN")

    def reports(run):
        with tarfile.open(run / "jobs/checks/reports/reports.tar.gz") as tar:
            return {one.name: tar.extractfile(one).read().decode() for one in tar if one.isfile()}

    _, green = night(site)
    packages = {
        name: digest
        for files in manifest_of(green)["package_files"].values()
        for name, digest in files.items()
    }
    assert packages == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in green.glob("*.gz")
    }
    assert packages["ops-nn.tar.gz"] in (green / "jobs/checks/checksums/SHA256SUMS").read_text()
    assert reports(green).keys() == {
        f"reports/check-ops-{tree}/{host}/report.xml" for tree in ("math", "nn") for host in "ab"
    }

    (site.folder / "broken").touch()
    nn.edit("add/add.cpp", "// tonight")
    summary, red = night(site, code=1)
    assert summary["changed_operators"] == [{"scope": f"ops-nn:{SOC}", "name": "Add"}]
    assert f"object ops-nn:{SOC}/{SOC}/add/" in site.farm("compare", green.name, red, code=1).stdout
    (failure,) = summary["failures"]
    assert failure["name"] == "check-ops-nn@b" and latest(site) == green
    assert manifest_of(red)["packages"] == {"ops-math": "built", "ops-nn": "skipped"}
    tonights = hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(nn.root.glob("*/*/*.o")))
    ).hexdigest()
    kept = Path(failure["partial_outputs"], "report.xml")
    assert tonights in kept.read_text() and kept.is_relative_to(red)
    assert reports(red)["reports/check-ops-nn/b/report.xml"] == kept.read_text() and len(reports(red)) == 4


def test_a_job_that_reads_an_output_root_is_told_of_after_and_a_wrong_name_is_refused(site):
    demo = small_tree(site.folder / "ops")
    site.farm("submit", *demo.flags)
    write_nightly(site.folder, {"path": "ops", "socs": [SOC]}, jobs="jobs.toml")
    jobs = write_jobs(site.folder / "jobs.toml", shell("old", "true", inputs=["ops/build/simulated/**/*.o"]))
    assert any('after = ["kernels ops:ascend910b"]' in text for text in night(site)[0]["warnings"])
    write_jobs(jobs, shell("new", "true", after=["kernels ops:ascend950"]))
    assert "It has kernels ops:ascend910b." in start(site, "--dry-run").wait(2).stderr
    assert "Only `farm nightly` has those" in site.farm("run", jobs, code=2).stderr


def test_what_is_excluded_is_neither_built_nor_shipped_and_is_named(site):
    demo = small_tree(site.folder / "ops")
    tree = {"path": "ops", "socs": [SOC], "package": TAR}
    site.farm("submit", *demo.flags)
    demo.edit("relu/relu.cpp", "#error broken")
    write_nightly(site.folder, tree | {"exclude": ["relu", "Gone"]})
    summary, run = night(site)
    (cell,) = manifest_of(run)["cells"]
    assert (
        cell["left_out"] == ["Relu"]
        and "Left out:\n    Relu (ops:ascend910b)" in (run / "summary.txt").read_text()
    )
    assert digests_in(run / "kernels.tar") == cell["files"] and not any(
        "relu" in path for path in cell["files"]
    )
    assert any("matches 'Gone'" in text for text in summary["warnings"])
    (folder,) = (str(path.relative_to(demo.tree)) for path in demo.tree.glob("*/relu"))
    write_nightly(site.folder, tree | {"ops": ["*/add", folder], "exclude": [folder]})
    summary, run = night(site)
    assert manifest_of(run)["cells"][0]["left_out"] == ["Relu"] and not summary["warnings"]
    write_nightly(site.folder, tree | {"ops": ["Add", "Rellu"]})
    assert "Did you mean Relu?" in night(site, code=1)[0]["failures"][0]["message"]


def test_a_dry_run_warns_of_patterns_that_match_nothing_or_cannot_be_checked(site):
    small_tree(site.folder / "ops")
    for name in ("fresh", "whole"):
        (site.folder / name).mkdir()
    write_nightly(
        site.folder,
        {"path": "ops", "socs": [SOC], "ops": ["Add", "Rellu"], "exclude": ["add", "Gone"]},
        {"path": "fresh", "socs": [SOC], "ops": ["Add"]},
        {"path": "whole", "socs": [SOC]},
    )
    misspelt, gone, emptied, unchecked = start(site, "--dry-run").wait().json["warnings"]
    assert "Did you mean Relu?" in misspelt and "matches 'Gone'" in gone and "leave no operator" in emptied
    assert "of fresh cannot be checked until it is prepared" in unchecked


def test_a_dry_run_checks_the_socs_that_it_can_and_names_them(site):
    for name in ("half", "whole"):
        small_tree(site.folder / name)
    for ini in (site.folder / "half").glob("build/tbe/config/aic-ascend950-*.ini"):
        ini.unlink()
    write_nightly(
        site.folder,
        {"path": "half", "socs": ["ascend950", SOC], "ops": ["Add", "Gone"], "exclude": ["Add"]},
        {"path": "whole", "socs": ["ascend950", SOC], "exclude": ["Gone"]},
    )
    assert start(site, "--dry-run").wait().json["warnings"] == [
        f"No operator of half matches 'Gone'. This was checked only for {SOC}.",
        f"The `ops` and `exclude` of half leave no operator for {SOC}.",
        "No operator of whole matches 'Gone'. Correct the nightly file.",
    ]
    assert start(site, "--dry-run", "--only", "whole:ascend950").wait().json["warnings"] == [
        "No operator of whole matches 'Gone'. This was checked only for ascend950."
    ]


def test_a_dry_run_touches_nothing_and_a_part_leaves_latest_and_the_changes_alone(site):
    for name in ("one", "two"):
        small_tree(site.folder / name)
    trees = [{"path": name, "socs": [SOC], "package": TAR} for name in ("one", "two")]
    write_nightly(site.folder, *trees, jobs="jobs.toml", keep=1)
    write_jobs(
        site.folder / "jobs.toml",
        shell("look", "ls kernels/two", after=[f"kernels two:{SOC}"]),
        shell("other", "true"),
    )
    listing = site.farm("nightly", "nightly.toml", "--dry-run").stdout
    assert "package two: " in listing and listing.endswith("2 cells and 2 jobs. Nothing was run.\n")
    assert not (site.folder / "archive").exists()
    assert "Did you mean look?" in start(site, "--only", "lok").wait(2).stderr
    _, whole = night(site)
    summary, part = night(site, "--only", "look")
    assert {target["scope"] for target in summary["targets"]} == {f"two:{SOC}", "jobs.toml"}
    assert not changes(summary) and not manifest_of(part)["packages"] and latest(site) == whole
    assert night(site)[0]["changes"]["since"] == whole.name


def test_the_changes_tell_of_toolkit_jobs_and_commits_and_a_run_stands_alone(site, cv):
    tree = {"path": cv.tree, "name": "cv", "socs": [cv.soc], "ops": ["Iou3D", "DIoUGrad", "ResizeLinear"]}
    file = write_nightly(site.folder, tree, jobs="jobs.toml")
    write_jobs(site.folder / "jobs.toml", shell("device", "true", requires=["npu"], optional=True))

    def edit(pattern, subject):
        for source in cv.tree.rglob(pattern):
            source.write_text(f"{source.read_text()}// edited\n")
        commit(cv.tree, subject)

    commit(cv.tree, "Start")
    green = Path(site.farm("nightly", file, "--json", FARM_LABELS="npu").json["run"])
    edit("iou3d.cpp", "Break it")
    edit("col2im.cpp", "Tune it")
    cv.control({"match": "^Iou3D", "do": "fail"})
    red = site.farm("nightly", file, "--json", code=1).json
    assert [(one["subject"], one["touches"]) for one in red["commits"]] == [
        ("Break it", ["Iou3D"]),
        ("Tune it", []),
    ]
    assert [one["name"] for one in red["no_longer_run"]] == ["device"]
    name = Path(red["run"]).name

    version = cv.folder / "toolkit/compiler/version.info"
    version.write_text(version.read_text().replace("9.1.0", "9.1.1"))
    said = site.farm("nightly", file, code=1).stdout
    assert (
        f"Toolkit changed:\n    {red['toolkit']} before" in said and f"(cv:ascend950), since {name}" in said
    )
    assert f"last green night, {green.name}" in said and "No longer run" not in said

    whole_log = site.farm("logs", red["build"]).stdout
    shutil.rmtree(site.folder / "home/store")
    assert site.farm("logs", name).stdout == whole_log and "undeclared identifier" in whole_log
    assert (
        site.farm("status", red["run"], "--json", FARM_HOME=site.folder / "other").json["build"]
        == red["build"]
    )
    compared = site.farm("compare", "archive/latest", name).stdout
    assert "commit of cv:ascend950" in compared and "have the same kernels" in compared


def test_a_night_that_packages_shows_as_running_and_can_be_cancelled_by_its_name(site):
    demo = small_tree(site.folder / "ops")
    write_nightly(site.folder, {"path": "ops", "socs": [SOC], "package": "touch packing; sleep 600"})
    process = start(site)
    wait_for((demo.tree / "packing").exists)
    (run,) = site.folder.glob("archive/simulated/2*")
    wait_for(lambda: "coordinator  ops/package ops" in site.farm("status", run.name).stdout)
    assert "is cancelled" in site.farm("cancel", run.name).stdout
    assert process.wait(130).json["state"] == "cancelled" and manifest_of(run)["packages"] == {
        "ops": "not_run"
    }
    assert not latest(site).exists() and not site.leftovers()
