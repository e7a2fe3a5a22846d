"""`farm wrap` around projects that are no operator tree, built by real make and ninja."""

import re
import shutil

import pytest

from farm.cann.compiler.toolkit import ARCH
from tests.harness import FARM, wait_for
from tests.marks import slow_except
from tests.projects.build import write
from tests.projects.project import FAMILIES, Project, project_toolkit

ADD, MUL = ["Add_float16", "Add_float32"], ["Mul_float16"]


@pytest.fixture
def toolkit(site):
    return project_toolkit(site).source(site)


def keys_of(kernels):
    return [f"{kernel}_{key}" for kernel in kernels for key in (0, 1)]


def compiled(toolkit):
    """The kernels and the keys that have been compiled since the last time."""
    kernels, keys = toolkit.started(), [f"{event['kernel']}_{event['key']}" for event in toolkit.key_events()]
    toolkit.forget_calls()
    return sorted(kernels), sorted(keys)


def assert_as_without_farm(project, toolkit):
    wrapped = project.kernels
    assert wrapped and wrapped == project.own_kernels()
    compiled(toolkit)


@pytest.mark.parametrize("family", slow_except(FAMILIES, "template"))
def test_a_project_gets_its_own_bytes_and_compiles_only_what_changed(site, toolkit, family):
    project = Project(site, toolkit, family)
    compiler = "asc_opc" if family == "template" else "opc"
    assert f"3 calls of {compiler}: 3 served." in project.wrap().stderr
    assert compiled(toolkit) == (ADD + MUL, keys_of(ADD + MUL))
    assert_as_without_farm(project, toolkit)

    project.move("another/place")
    project.wrap()
    assert compiled(toolkit) == ([], [])

    for header, kernels in {"mul/mul.h": MUL, "third_party/include/third.h": ADD}.items():
        project.append(header, "edited")
        project.wrap()
        assert compiled(toolkit) == (kernels, keys_of(kernels))

    # The library and the store change for all, but only the new operator has new keys.
    project.add_operator("sub", 1)
    project.wrap()
    assert compiled(toolkit)[1] == keys_of(["Sub_float16"])
    assert_as_without_farm(project, toolkit)


@pytest.mark.parametrize("family", ["staged", "template"])
def test_workers_that_cannot_see_the_project_build_it(site, toolkit, family):
    project = Project(site, toolkit, family)
    expected = project.own_kernels()
    site.redis()
    hidden = ["sh", "-c", f'mount -t tmpfs none {project.folder} && exec "$@"', "sh"]
    worker = [FARM, "worker", "--soc", "ascend910b"]
    site.spawn(["unshare", "--map-root-user", "--mount", *hidden, *worker], FARM_HOME=site.folder / "far")
    assert "3 served." in project.wrap("--wait").stderr
    assert project.kernels == expected


def test_an_include_folder_in_the_toolkit_is_that_of_each_worker(site, toolkit):
    project = Project(site, toolkit, "template", operators={"add": 1})
    shutil.move(project.folder / "third_party", toolkit.home)
    (project.folder / "third_party").symlink_to(toolkit.home / "third_party")
    expected = project.own_kernels()
    other = shutil.copytree(toolkit.home, site.folder / "other")
    shutil.rmtree(toolkit.home / "third_party/include")
    site.redis()
    site.worker("far", "--soc", "ascend910b", PATH=f"{other}/bin:{site.env['PATH']}", ASCEND_HOME_PATH=other)
    assert "Tiling keys: 2 compiled on far" in project.wrap().stderr and project.kernels == expected


def test_a_call_whose_python_alone_has_a_module_is_passed_on(site, toolkit):
    """So it is within pip's isolated builds."""
    toolkit.run_first("python3 -c 'import regexes' || exit", program="opc")
    write(site.folder / "overlay/regexes.py", "")
    project = Project(site, toolkit, "flat", operators={"add": 2})
    wrapped = project.start(FARM, "wrap", "env", f"PYTHONPATH={site.folder}/overlay").wait()
    assert "2 passed on: The Python of local has no module regexes. Install it there." in wrapped.stderr
    assert "succeeded" in wrapped.stderr and len(project.kernels) == 4


def test_a_toolkit_that_only_the_command_sources_is_used(site):
    toolkit = project_toolkit(site)
    project = Project(site, toolkit, "staged")
    assert "3 served." in project.wrap().stderr
    assert_as_without_farm(project, toolkit)
    toolkit.source(site)
    project.wrap()
    assert compiled(toolkit) == ([], [])


def test_a_toolkit_that_has_only_opc_never_runs_it_for_asc_opc(site):
    toolkit = project_toolkit(site, ["opc"])
    write(toolkit.home / f"{ARCH}-linux/ascend_toolkit_install.info", "version=8.1.RC1\n")
    toolkit.source(site)
    assert re.search(r"ok +toolkit +8\.1\.RC1-.* compiles with \S+/opc\n", site.farm("doctor").stdout)
    site.redis()
    site.worker("old", "--soc", "ascend910b")
    assert "Tiling keys: 6 compiled on old." in Project(site, toolkit, "flat").wrap().stderr
    compiled(toolkit)
    refused = Project(site, toolkit, "template", "other").wrap(
        code=2, PATH=site.env["PATH"].partition(":")[2]
    )
    assert "compiler asc_opc" in refused.stderr and compiled(toolkit) == ([], [])


def test_a_kernel_that_has_none_of_the_given_keys_is_left_out_with_status_1(site, toolkit):
    project = Project(site, toolkit, "staged")
    write(project.folder / "mul/mul.cpp", "// simulate: keys=1\n")
    project.settings["flags"] = '--tiling_key="1,3"'
    for kernels in (ADD + MUL, []):
        wrapped = project.wrap()
        assert (
            "3 served." in wrapped.stderr and "1 gave no kernel: Mul has none of the keys" in wrapped.stderr
        )
        assert "WARNING" not in wrapped.stderr and compiled(toolkit)[0] == kernels
    assert_as_without_farm(project, toolkit)


def test_a_project_with_no_tiling_library_is_built_with_none(site, toolkit):
    project = Project(site, toolkit, "staged")
    (project.folder / "tiling.txt").unlink()
    assert "3 served." in project.wrap().stderr
    assert_as_without_farm(project, toolkit)


def test_a_library_that_opc_cannot_load_fails_the_call(site, toolkit):
    project = Project(site, toolkit, "flat", operators={"mul": 1})
    toolkit.control({"match": ".", "do": "unloadable"})
    assert "cannot load the tiling library" in project.wrap(code=2).output


@pytest.mark.parametrize("family", FAMILIES)
def test_a_failure_names_the_callers_file_and_can_be_reproduced(site, toolkit, family):
    project = Project(site, toolkit, family, operators={"mul": 1})
    project.append("mul/mul.h", "#error broken")
    wrapped = project.wrap("--report", site.folder / "report.html", code=2)
    named = re.search(r"(/\S+/mul\.h):2:2: error: #error broken", wrapped.output)[1]
    assert named.startswith(f"{project.folder}/") and named in (site.folder / "report.html").read_text()
    assert "FARM_SANDBOX" not in wrapped.output and "sources/" not in wrapped.output
    assert "mul.h:2:2: error" in site.farm("logs", "last").stdout
    site.farm("repro", "last", MUL[0], "repro")
    assert "error: #error broken" in site.spawn([site.folder / "repro/run.sh"]).wait(1).stderr


def test_a_call_that_succeeds_when_it_is_made_again_leaves_no_warning(site, toolkit):
    project = Project(site, toolkit, "flat", operators={"mul": 1})
    project.start().wait()
    call = "bash gen/Mul-mul-0.sh src/Mul.py out"
    script = f"echo '#error' > src/mul.h; {call}; echo > src/mul.h; {call}"
    work = project.folder / "build/temp.linux/kernels/binary/ascend910b"
    said = site.farm("wrap", "bash", "-c", script, cwd=work).stderr
    assert "1 served, 1 failed" in said and "WARNING" not in said


def test_the_caller_gets_the_compilers_own_status(site, toolkit):
    project = Project(site, toolkit, "flat", operators={"mul": 1})
    toolkit.control({"match": ".", "do": "fail", "status": 4})
    assert "is missing, with status 4" in project.wrap(code=2, FARM_TILING_KEYS="serial").stdout


@pytest.mark.parametrize("family", FAMILIES)
def test_it_compiles_ahead_of_a_build_that_makes_one_call_at_a_time(site, toolkit, family):
    project = Project(site, toolkit, family, operators={"add": 3, "mul": 1}, seconds=3600)
    project.settings["jobs"] = 1
    project.start(FARM, "wrap", "-j", 4, "--")
    # Only the flat family has all its sources in place at the first call.
    wanted = 4 if family == "flat" else 3
    wait_for(lambda: len(toolkit.started()) == wanted)


def test_a_guess_waits_for_its_sources_and_its_failure_counts_for_nothing(site, toolkit):
    project = Project(site, toolkit, "staged")
    project.start().wait()
    compiled(toolkit)
    soc = project.folder / "csrc/build/binary/ascend910b"
    script = f"""
        call() {{ bash gen/$1-$2-0.sh $PWD/src/$2/$1.py $PWD/out/$2; }}
        compiles() {{ until [ $(grep -c 'start.*Mul' {toolkit.log}) = $1 ]; do sleep 0.05; done; }}
        mv src/mul whole; ln -s mul src/mul; call Add add; rm src/mul
        mkdir half; cp -r whole/* half; rm half/op_kernel/mul.h; mv half src/mul; compiles 1
        cp whole/op_kernel/mul.h src/mul/op_kernel/mul.tmp; mv src/mul/op_kernel/mul.{{tmp,h}}; compiles 2
        call Mul mul
    """
    flags = ["--junit", site.folder / "junit.xml"]
    wrapped = site.farm(
        "wrap", *flags, "bash", "-ec", script, cwd=soc, CPATH=project.folder / "third_party/include"
    )
    assert "succeeded" in wrapped.stderr and "2 served." in wrapped.stderr and "error" not in wrapped.output
    assert 'failures="0"' in (site.folder / "junit.xml").read_text()
    assert toolkit.started().count(MUL[0]) == 2
    assert sorted(path.name for path in soc.glob("out/*/*.o")) == ["Add_float16.o", "Mul_float16.o"]


def test_a_guess_that_found_no_worker_does_not_fail_the_call(site, toolkit):
    project = Project(site, toolkit, "flat", operators={"add": 2})
    project.start().wait()
    site.redis()
    script = "bash gen/Add-add-0.sh src/Add.py out; touch failed; until [ -e go ]; do sleep 0.05; done"
    work = project.folder / "build/temp.linux/kernels/binary/ascend910b"
    wrapped = site.start("wrap", "bash", "-c", f"{script}; bash gen/Add-add-1.sh src/Add.py out", cwd=work)
    wait_for(lambda: (work / "failed").exists())
    wait_for(lambda: site.farm("status", "last", "--json").json["counts"]["not_run"] == 1)
    site.worker("late", "--soc", "ascend910b")
    (work / "go").touch()
    assert "1 served, 1 failed" in wrapped.wait(3).stderr


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("sed -i 's/exec env [^ ]*/& -I $PWD/' wrappers/bisheng", "wrappers/bisheng, which is not"),
        ("sed -i 's/exec env [^ ]*/& $MORE/' wrappers/bisheng", "wrappers/bisheng, which is not"),
        (
            "cp -r $ASCEND_HOME_PATH copy; sed -i s,$ASCEND_HOME_PATH,$PWD/copy, wrappers/bisheng",
            "copy/bin/bisheng,",
        ),
        ("export SKT_ENABLE=1", "sets SKT_ENABLE, which workers do not support. Unset it."),
        (
            "sed -i 's/exec env [^ ]*/& -DMINE/' wrappers/bisheng",
            "wrappers/bisheng, which is not of the toolkit",
        ),
        (
            "cp -r $ASCEND_HOME_PATH copy; PATH=$PWD/copy/bin:$PATH",
            "Source the caller's toolkit before farm wrap",
        ),
    ],
)
def test_a_call_that_would_compile_otherwise_is_passed_on_with_the_remedy(site, toolkit, change, said):
    project = Project(site, toolkit, "flat", operators={"mul": 1})
    *start, last = (project.folder / "build.sh").read_text().splitlines()
    write(project.folder / "build.sh", "\n".join([*start, change, last]))
    wrapped = project.wrap()
    assert "1 passed to the real compiler" in wrapped.stderr and said in wrapped.stderr
    assert_as_without_farm(project, toolkit)
