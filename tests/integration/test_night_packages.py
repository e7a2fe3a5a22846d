"""Nights whose trees have a `command`, a package for each SOC, or several toolkits."""

import hashlib
import json
import signal
import tarfile
from pathlib import Path

import pytest

from tests.checkouts import Checkout
from tests.harness import FARM, commit_all, git, wait_for
from tests.job_files import shell, write_jobs
from tests.nights import changes, digests_in, manifest_of, night, small_tree, start, write_nightly
from tests.projects.project import Project, project_toolkit
from tests.toolkit import Toolkit

SOCS, VERSIONS = ["ascend910b", "ascend950"], ["9.1", "9.2"]
# As upstream's scripts do, both give every package the same name.
COMMAND = 'bash build.sh {soc}\ntar -cf "$FARM_NIGHTLY_RUN/ops.run" -C kernels .'
# It leaves the made-up project ready for MAKE.
CONFIGURE = """
mkdir -p held; echo '#!/bin/sh' > held/make; chmod +x held/make
PATH=$PWD/held:$PATH bash build.sh || :
export ASCEND_CUSTOM_OPP_PATH=$PWD/csrc/build/custom CPATH=$PWD/third_party/include
"""
MAKE = "make -s -C csrc/build/binary/*/gen"
PACKAGE = """
grep -q "^ASCEND_COMPUTE_UNIT.*={soc}$" build/CMakeCache.txt
grep -q "^ASCEND_INSTALL_PATH.*cann-{toolkit}$" build/CMakeCache.txt
tar -cf "$FARM_NIGHTLY_RUN/ops.run" -C build/binary/{soc}/bin {soc} config
"""


def real_night(site, *flags, code=0):
    summary = site.farm("nightly", "nightly.toml", "--json", *flags, code=code).json
    return summary, Path(summary["run"])


def objects_in(package):
    with tarfile.open(package) as tar:
        return {Path(one.name).name: tar.extractfile(one).read() for one in tar if one.name.endswith(".o")}


@pytest.fixture
def project(site):
    (project := Project(site, project_toolkit(site).source(site), "staged")).save()
    write_nightly(site.folder, {"path": "project", "socs": SOCS[:1], "command": COMMAND})
    return project


def test_a_project_and_an_operator_tree_give_a_package_for_each_soc_and_toolkit(site):
    for version in VERSIONS:
        toolkit = Toolkit(site.folder / f"cann-{version}", ("asc_opc", "opc"))
        toolkit.install(f"{version}.0", "float16")
    site.env["FARM_TOOLKITS"] = f"{site.folder}/cann-*/set_env.sh"
    Project(site, toolkit, "staged").save()
    Checkout(site.folder / "ops")
    both = {"socs": SOCS, "toolkits": VERSIONS}
    write_nightly(
        site.folder,
        {"path": "project", "command": COMMAND, **both},
        {"path": "ops", "prepare": [FARM, "prepare", "--soc={soc}"], "package": PACKAGE, **both},
        jobs="jobs.toml",
    )
    look = "find kernels packages -type f -exec sha256sum {} + > seen"
    write_jobs(
        site.folder / "jobs.toml", shell("look", look, after=["kernels *", "package *"], outputs=["seen"])
    )

    first, run = real_night(site)
    assert not first["warnings"] and (site.folder / "archive/latest").resolve() == run
    manifest, seen = manifest_of(run), (run / "jobs/jobs/look/seen").read_text()
    assert len(list(run.rglob("*.run"))) == len(manifest["cells"]) == 8
    for cell in manifest["cells"]:
        tree, version = cell["tree"].split("@")
        package = run / (path := f"packages/{tree}@{version}/{cell['soc']}/ops.run")
        digest, objects = hashlib.sha256(package.read_bytes()).hexdigest(), objects_in(package)
        assert manifest["package_files"][f"{cell['tree']}:{cell['soc']}"] == {path: digest}
        assert f"{digest}  {path}" in seen and cell["complete"] and cell["toolkit"].startswith(version)
        assert objects and all(f"Version={version}.0".encode() in data for data in objects.values())
        assert {name: hashlib.sha256(data).hexdigest() for name, data in objects.items()} == {
            Path(name).name: digest for name, digest in cell["files"].items() if name.endswith(".o")
        }
        assert all(
            f"{d}  kernels/{cell['tree']}/{cell['soc']}/{name}" in seen for name, d in cell["files"].items()
        )
        assert tree == "project" or digests_in(package) == cell["files"]

    toolkit.forget_calls()
    second, run = real_night(site)
    assert toolkit.started() == [] and second["kernel_counts"]["cached"] == first["kernel_counts"]["built"]
    assert not changes(second) and len(list((site.folder / "archive/latest/").rglob("*.run"))) == 8

    listing = site.farm("nightly", "nightly.toml", "--dry-run", "--only", "*@9.2:ascend950").stdout
    assert "command project@9.2:ascend950: " in listing and "cann-9.2$" in listing
    assert listing.endswith("2 cells and 0 jobs. Nothing was run.\n")


def test_a_failed_kernel_makes_the_night_red_even_if_the_command_hides_it(site, project):
    project.append(".gitignore", "/csrc/\n/kernels/\n/wrappers/\n/held/")
    git(project.folder, "init")
    commit_all(project.folder, "Start")
    _, green = real_night(site)
    (project.folder / "mul/mul.h").rename(project.folder / "mul/times.h")
    commit_all(project.folder, "Rename")
    project.append("add/add.h", "int edited;")
    commit_all(project.folder, "Edit")
    write_nightly(
        site.folder, {"path": "project", "socs": SOCS[:1], "command": f"{CONFIGURE}\n{MAKE} -k || :"}
    )

    summary, run = real_night(site, code=1)
    scope = f"project:{SOCS[0]}"
    assert changes(summary) == {"newly_failing": {(scope, "Mul_float16"), (scope, f"command {scope}")}}
    assert "exited with 0, but its output lacks 1 kernel: Mul_float16" in summary["failures"][0]["message"]
    assert [(one["subject"], one["touches"]) for one in summary["commits"]] == [
        ("Rename", ["Mul"]),
        ("Edit", []),
    ]
    assert summary["changed_operators"] == [{"scope": scope, "name": "Add"}]
    assert (site.folder / "archive/latest").resolve() == green and manifest_of(run)["packages"] == {
        scope: "skipped"
    }


def test_what_was_compiled_ahead_in_vain_neither_holds_up_nor_fails_the_night(site, project):
    project.append("mul/mul.h", "#error nobody asks for it")
    project.add_operator("div", 1)
    project.save()
    (site.folder / "control.json").write_text(
        json.dumps({"seconds": 0, "faults": [{"match": "^Div", "do": "hang"}]})
    )
    guessed = " && ".join(f"grep -q {name} {site.folder}/calls.jsonl" for name in ("Div", "Mul"))
    script = f"{CONFIGURE}{MAKE} add mul div Add-add-0\nuntil {guessed}; do sleep 0.1; done"
    write_nightly(site.folder, {"path": "project", "socs": SOCS[:1], "command": script})
    summary, run = real_night(site, "-j", 3)
    assert summary["kernel_counts"]["not_run"] >= 2 and not site.leftovers()
    assert [name for name in manifest_of(run)["cells"][0]["files"] if name.endswith(".o")] == [
        f"{SOCS[0]}/add/Add_float16.o"
    ]
    standings = json.loads((run / "results.json").read_text())["standings"]
    assert {name for (_, _, name), _ in standings} == {"Add_float16", f"command project:{SOCS[0]}"}


@pytest.mark.parametrize(
    ("command", "message"),
    [("true", "may hold old kernels"), ("bash build.sh ascend950", "not for ascend910b")],
)
def test_a_command_that_compiles_nothing_for_its_soc_fails(site, project, command, message):
    write_nightly(site.folder, {"path": "project", "socs": SOCS[:1], "command": command})
    (failure,) = real_night(site, code=1)[0]["failures"]
    assert message in failure["message"]
    assert "--simulate cannot run the command of project" in start(site).wait(2).stderr


def test_a_command_that_sources_another_toolkit_than_its_cells_fails(site, project):
    Toolkit(site.folder / "newer", ("asc_opc", "opc")).install("9.2.0")
    site.env["FARM_TOOLKITS"] = f"{site.folder}/newer/set_env.sh"
    tree = {"path": "project", "socs": SOCS[:1], "toolkits": VERSIONS}
    write_nightly(site.folder, tree | {"command": f"unset FARM_TOOLKIT_ENV\n{COMMAND}"})
    (failure,) = real_night(site, code=1)[0]["failures"]
    assert (
        failure["name"] == f"command project@9.2:{SOCS[0]}"
        and "source $FARM_TOOLKIT_ENV" in failure["diagnostics"]
    )


def test_a_night_that_is_stopped_leaves_nothing_of_its_command(site, project):
    (site.folder / "control.json").write_text(
        json.dumps({"seconds": 0, "faults": [{"match": ".", "do": "hang"}]})
    )
    (temporary := site.folder / "tmp").mkdir()
    process = site.start("nightly", "nightly.toml", "--json", TMPDIR=temporary)
    wait_for((site.folder / "calls.jsonl").read_text)
    process.signal(signal.SIGINT)
    assert process.wait(130).json["state"] == "cancelled"
    wait_for(lambda: not site.leftovers())
    assert not list(temporary.iterdir())


def test_trees_are_prepared_side_by_side_and_a_failed_round_does_not_stop_the_next(site):
    trees = []
    for own, other in (("one", "two"), ("two", "one")):
        small_tree(site.folder / own)
        meet = f"touch here; until test -e ../{other}/here; do sleep 0.05; done; rm -rf build/simulated"
        package = f'test {own}{{soc}} != oneascend910b; ls build/simulated > "$FARM_NIGHTLY_RUN/socs"'
        trees.append({"path": own, "socs": SOCS, "prepare": meet, "package": package})
    write_nightly(site.folder, *trees)
    summary, run = night(site, code=1)
    assert [one["name"] for one in summary["failures"]] == ["package one:ascend910b"]
    assert {str(path.relative_to(run)): path.read_text() for path in run.glob("packages/*/*/*")} == {
        f"packages/{tree}/{soc}/socs": f"{soc}\n"
        for tree, soc in [("one", SOCS[1]), *(("two", soc) for soc in SOCS)]
    }
