"""Nights whose trees have a `command`, a package for each SOC, or several toolkits."""

import hashlib
import json
import signal
import tarfile
from pathlib import Path

import pytest

from tests.checkouts import Checkout, commit
from tests.faults.cluster import covering
from tests.harness import FARM, commit_all, git, wait_for
from tests.job_files import shell, write_jobs
from tests.marks import slow_cases
from tests.nights import changes, digests_in, manifest_of, night, small_tree, start, write_nightly
from tests.projects.project import Project, project_toolkit
from tests.toolkit import Toolkit

SOCS, VERSIONS = ["ascend910b", "ascend950"], ["9.1", "9.2"]
# As upstream's scripts do, both give every package the same name.
COMMAND = 'bash build.sh {soc}\ntar -cf "$FARM_NIGHTLY_RUN/ops.run" -C kernels .'
# It leaves the made-up project ready for MAKE.
CONFIGURE = """
mkdir -p held; echo '#!/bin/sh' > held/make; chmod +x held/make
PATH=$PWD/held:$PATH bash build.sh 2> /dev/null || :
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


def write_command(site, command, toolkits=None, **keys):
    tree = {"path": "project", "socs": SOCS[:1], "command": command}
    write_nightly(site.folder, tree | ({"toolkits": toolkits} if toolkits else {}), **keys)


@pytest.fixture
def project(site):
    (project := Project(site, project_toolkit(site).source(site), "staged")).save()
    write_command(site, COMMAND)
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
    write_command(site, f"{CONFIGURE}\n{MAKE} -k || :")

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


def test_a_script_that_broke_behind_a_failed_kernel_is_marked_once_that_is_mended(site, project):
    project.append(".gitignore", "/csrc/\n/kernels/\n/wrappers/")
    (pack := project.folder / "pack.py").touch()
    git(project.folder, "init")
    commit_all(project.folder, "Start")
    write_command(site, f"{COMMAND}\npython3 pack.py")
    real_night(site)
    project.append("mul/mul.h", "#error broken")
    commit_all(project.folder, "Break Mul")
    pack.write_text("raise SystemExit(1)\n")
    commit_all(project.folder, "Break the script")
    real_night(site, code=1)
    git(project.folder, "revert", "--no-edit", "HEAD~")
    assert "Break the script" in [
        c["subject"] for c in real_night(site, code=1)[0]["commits"] if c["touches"]
    ]


def test_a_command_that_stopped_halfway_shows_no_growth_and_no_changed_objects(site):
    Project(site, project_toolkit(site).source(site), "staged", operators={"add": 4}).save()
    commit(site.folder / "project")
    write_command(site, f"{CONFIGURE}rm csrc/build/binary/*/gen/Add*[123].sh; {MAKE} add Add-add-0; false")
    real_night(site, code=1)
    write_command(site, COMMAND)
    assert not real_night(site)[0]["changed_operators"]
    assert not any(site.farm("stats", "--json").json["growth"].values())


def test_what_was_compiled_ahead_in_vain_neither_holds_up_nor_fails_the_night(site, project):
    project.append("mul/mul.h", "#error nobody asks for it")
    project.add_operator("div", 1)
    project.save()
    (site.folder / "control.json").write_text(
        json.dumps({"seconds": 0, "faults": [{"match": "^Div", "do": "hang"}]})
    )
    guessed = " && ".join(f"grep -q {name} {site.folder}/calls.jsonl" for name in ("Div", "Mul"))
    script = f"{CONFIGURE}{MAKE} add mul div Add-add-0\nuntil {guessed}; do sleep 0.1; done"
    write_command(site, script)
    summary, run = real_night(site, "-j", 3)
    assert summary["kernel_counts"]["not_run"] >= 2 and not site.leftovers()
    assert [name for name in manifest_of(run)["cells"][0]["files"] if name.endswith(".o")] == [
        f"{SOCS[0]}/add/Add_float16.o"
    ]
    standings = json.loads((run / "results.json").read_text())["standings"]
    assert {name for (_, _, name), _ in standings} == {"Add_float16", f"command project:{SOCS[0]}"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("opc --help || :", "may hold old ones"),
        ("bash build.sh ascend950", "not for ascend910b"),
        # With this variable, each call goes to the real compiler.
        ("SKT_ENABLE=1 bash build.sh ascend950", "not for ascend910b"),
    ],
)
def test_a_command_that_compiles_nothing_for_its_soc_fails(site, project, command, message):
    write_command(site, command)
    (failure,) = real_night(site, code=1)[0]["failures"]
    assert message in failure["message"]
    assert "--simulate cannot run the command of project" in start(site).wait(2).stderr


def test_a_command_that_sources_another_toolkit_than_its_cells_fails(site, project):
    Toolkit(site.folder / "newer", ("asc_opc", "opc")).install("9.2.0")
    site.env["FARM_TOOLKITS"] = f"{site.folder}/newer/set_env.sh"
    write_command(site, f"unset FARM_TOOLKIT_ENV\n{COMMAND}", toolkits=VERSIONS)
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


def test_a_failed_operator_does_not_show_the_other_toolkits_objects_as_changed(site):
    for version in VERSIONS:
        Toolkit(site.folder / f"cann-{version}").install(f"{version}.0", "float16")
    site.env["FARM_TOOLKITS"] = f"{site.folder}/cann-*/set_env.sh"
    header = Checkout(site.folder / "ops").root / "math/add/op_kernel/add.h"
    tree = {"path": "ops", "socs": SOCS[1:], "toolkits": VERSIONS, "prepare": f"{FARM} prepare --soc={{soc}}"}
    write_nightly(site.folder, tree)
    real_night(site)
    header.write_text("#error broken\n")
    assert not real_night(site, code=1)[0]["changed_operators"]
    header.write_text("int mended;\n")
    assert [one["name"] for one in real_night(site)[0]["changed_operators"]] == ["Add", "Add"]


def test_a_named_toolkit_keeps_the_options_that_the_projects_own_wrapper_adds(site, project):
    script = project.folder / "build.sh"
    script.write_text(script.read_text().replace('exec env %s "$@"', 'exec env %s -DEXTRA=1 "$@"'))
    project.append("mul/mul.h", "#ifdef EXTRA\nint with_extra;\n#endif")
    own = project.own_kernels()
    write_command(site, COMMAND, toolkits=VERSIONS[:1])
    real_night(site)
    assert project.kernels == own and any(b"with_extra" in data for data in own.values())


@pytest.mark.slow
def test_a_command_never_gets_kernels_of_another_release_than_it_sources(site):
    Project(site, project_toolkit(site), "staged").save()
    (newer := Toolkit(site.folder / "newer", ("asc_opc", "opc"))).install("9.2.0")
    site.redis()
    site.worker("one", "--soc", SOCS[0], FARM_TOOLKIT_ENV=newer.set_env)
    write_command(site, COMMAND)
    assert "source $FARM_TOOLKIT_ENV" in real_night(site, code=1)[0]["failures"][0]["diagnostics"]
    assert not newer.started()


def test_jobs_get_the_cells_own_soc_and_the_inputs_that_the_command_has_pulled(site, project):
    (project.folder / "test.sh").write_text("false\n")
    look = "sh project/test.sh && cp kernels/*/*/*/add/Add_float16.o seen"
    job = shell("look", look, inputs=["project/test.sh"], after=["kernels *"], outputs=["seen"])
    write_jobs(site.folder / "jobs.toml", job)
    write_command(site, f"{COMMAND}\nbash build.sh {SOCS[1]}\necho true > test.sh", jobs="jobs.toml")
    _, run = real_night(site)
    seen = (run / "jobs/jobs/look/seen").read_bytes()
    assert seen == objects_in(next(run.rglob("ops.run")))["Add_float16.o"]
    assert seen != (project.folder / "kernels/add/Add_float16.o").read_bytes()


@pytest.mark.slow
def test_jobs_get_a_commands_kernels_although_redis_has_restarted_empty(site, project):
    redis = site.redis()
    site.worker("one", "--soc", SOCS[0], "--slots", 2)
    write_jobs(site.folder / "jobs.toml", shell("look", "ls kernels/*/*/*/add/*.o", after=["kernels *"]))
    write_command(site, f"{COMMAND}\ntouch done\nuntil test -e go; do sleep 0.1; done", jobs="jobs.toml")
    process = site.start("nightly", "nightly.toml", "--json")
    wait_for((project.folder / "done").exists)
    redis.stop()
    redis.start()
    (project.folder / "go").touch()
    assert process.wait(0, 150).json["state"] == "built"


@pytest.mark.parametrize("how", ["stopped", *slow_cases("full disk")])
def test_a_package_that_was_left_unfinished_is_pruned_with_its_night(site, project, how):
    fill = 'head -c 9M /dev/zero > "$FARM_NIGHTLY_RUN/big"; kill -INT $NIGHT; sleep 100'
    write_command(site, f'{COMMAND}\nif [ "$NIGHT" ]; then {fill}; fi', keep=1)
    run = f"{FARM} nightly nightly.toml"
    script = f"! sh -c 'NIGHT=$$ exec {run}' && ({run}; {run}) && ! ls -d archive/*_0001"
    small_disk = ["unshare", "--mount", *covering([site.folder / "archive"], "size=4m")]
    site.spawn([*small_disk * (how == "full disk"), "sh", "-c", script]).wait(0)
