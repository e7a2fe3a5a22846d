"""`farm submit` on the demo tree, embedded, as a user runs it."""

import json
import os
import pty
import shutil
import subprocess
import sys

from tests.harness import FARM
from tests.trees import contents


def indexed_types(root):
    return sorted(json.loads((root / "config/ascend910b/binary_info_config.json").read_text()))


def test_demo_builds_two_socs_marked_as_simulated_and_leaves_no_process(site):
    demo = site.farm("demo", FARM_REDIS_URL="redis://127.0.0.1:1/0")
    assert "30 kernels (30 built)" in demo.stdout and "SIMULATED" in demo.stdout
    build = site.folder / "farm-demo/build"
    assert len(list(build.glob("simulated/*/bin/SIMULATED.txt"))) == 2
    assert not (build / "binary").exists()
    assert not site.leftovers()


def test_an_edit_to_the_demo_is_built_without_cmake(site, demo):
    sources = demo.tree / "activation/relu/op_kernel"
    (sources / "new.h").write_text("#error mine\n")
    (sources / "relu.h").write_text('#include "new.h"\n')
    failed = site.farm("submit", *demo.flags, "--ops", "Relu", "--prepare", code=1)
    assert f"{sources}/new.h:1:2: error: mine" in failed.stdout


def test_a_plan_needs_no_program_no_home_and_none_of_the_engine(site, demo):
    planned = site.farm("plan", "--tree", demo.tree, PATH="/nowhere", PYTHONPROFILEIMPORTTIME=1)
    assert "10 operators, 30 kernels, 30 shards." in planned.stdout
    imported = {line.split()[-1] for line in planned.stderr.splitlines()}
    assert imported & {"farm.cann.plan.plan", "redis", "celery", "farm.coordinator", "workers"} == {
        "farm.cann.plan.plan"
    }
    assert not (site.folder / "home").exists()


def test_partial_builds_add_up_and_the_thread_split_changes_nothing(site, demo):
    site.farm("submit", *demo.flags, "--ops", "add,GELU")
    assert indexed_types(demo.root) == ["Add", "Gelu"]
    site.farm("submit", "--simulate", "--soc", "Ascend910B", "--ops", "R*,mat_mul", cwd=demo.sources)
    other = site.folder / "with space/{soc}"
    site.farm(
        "submit", *demo.flags, "--threads", 2, "--output", other, FARM_HOME=site.folder / "an other home"
    )
    assert contents(demo.root) == contents(site.folder / "with space/ascend910b")
    assert len(list(demo.root.glob("build_logs/*.log"))) == 15


def test_bad_selections_exit_2_with_the_fix(site, demo):
    assert "Did you mean MatMul?" in site.farm("submit", *demo.flags, "--ops", "Matmull", code=2).stderr
    several = site.farm("submit", "--simulate", "--tree", demo.tree, "--output", "out", "--json", code=2)
    assert "{soc}" in several.json["error"]
    assert "empty" in site.farm("submit", *demo.flags, "--ops", "", "--json", code=2).json["error"]
    file = demo.tree / ".farm-demo"
    assert f"{file} is a file" in site.farm("submit", *demo.flags, "--output", file / "out", code=2).stderr
    for library in demo.tree.glob("build/**/*.so"):
        library.unlink()
    assert "tiling library" in site.farm("submit", *demo.flags, "--no-prepare", code=2).stderr
    assert not demo.root.exists()


def test_missing_programs_exit_3_with_the_fix(site, demo):
    assert "apt-get install redis-server" in site.farm("submit", *demo.flags, code=3, PATH="/nowhere").stderr
    assert "set_env.sh" in site.farm("submit", "--tree", demo.tree, code=3).stderr
    assert "FARM_HOME" in site.farm("submit", *demo.flags, code=3, FARM_HOME=demo.tree / ".farm-demo").stderr


def test_a_failed_operator_keeps_its_files_and_the_diagnostic_names_the_original(site, demo):
    site.farm("submit", *demo.flags, "--ops", "Add")
    before = contents(demo.root / "ascend910b/add")
    demo.edit("add/add.cpp", "#error [bold]tile too long")
    failed = site.farm("submit", *demo.flags, "--ops", "Add,Relu", "--keep-going", code=1)
    (original,) = demo.tree.glob("*/add/op_kernel/add.cpp")
    assert f"{original}:" in failed.stdout and "[bold]tile too long" in failed.stdout
    assert "previous files were kept: Add." in failed.stdout
    assert str(original) in next(demo.root.glob("build_logs/add.*")).read_text()
    assert contents(demo.root / "ascend910b/add") == before
    assert indexed_types(demo.root) == ["Add", "Relu"]


def test_the_first_failure_starts_nothing_new(site, demo):
    for source in demo.sources.glob("*/*.cpp"):
        demo.edit(str(source.relative_to(demo.sources)), "#error broken")
    counts = site.farm("submit", *demo.flags, "-j", 1, "--json", code=1).json["counts"]
    assert (counts["failed"], counts["not_run"]) == (1, 14)


def test_a_stale_copy_is_refused_unless_prepared_or_allowed(site, demo):
    (original,) = demo.tree.glob("*/relu/op_kernel/relu.cpp")
    copy, relu = demo.sources / "relu/relu.cpp", [*demo.flags, "--ops", "Relu"]
    original.write_text(original.read_text() + "#error edited\n")
    refused = site.farm("submit", *relu, "--no-prepare", code=2).stderr
    assert str(original) in refused and str(copy) in refused
    site.farm("submit", *relu, "--allow-stale")
    (demo.tree / ".farm-demo").unlink()
    (demo.tree / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.10)\nproject(demo NONE)\n"
        "add_custom_target(idle)\n"
        f"add_custom_target(copy_ascend910b COMMAND cp {original} {copy})\n"
    )
    (demo.tree / "build/CMakeCache.txt").unlink()
    subprocess.run(["cmake", "-S", demo.tree, "-B", demo.tree / "build"], check=True, capture_output=True)
    for library in demo.tree.glob("build/libophost_*.so"):
        library.rename(demo.tree / "build/libophost_demo.so")
    assert f"{copy} differs" in site.farm("submit", *relu, "--prepare", FARM_PREPARE_TARGETS="idle").stderr
    assert (
        "edited" in site.farm("submit", *relu, "--prepare", code=1, FARM_PREPARE_TARGETS="copy_{soc}").stdout
    )


def test_what_is_gone_from_the_tree_is_removed_but_not_what_others_published(site, demo):
    site.farm("submit", *demo.flags)
    (demo.root / "ascend910b/foreign").mkdir()
    info = demo.tree / "build/tbe/config/aic-ascend910b-ops-info.ini"
    info.write_text("[".join(part for part in info.read_text().split("[") if not part.startswith("Relu]")))
    binary = demo.tree / "build/tbe/config/ascend910b/add/add_binary.json"
    document = json.loads(binary.read_text())
    dropped = document["op_list"].pop()["bin_filename"]
    binary.write_text(json.dumps(document))
    site.farm("submit", *demo.flags, "--allow-stale", "--ops", "Add")
    assert "Relu" in indexed_types(demo.root)
    assert not any(dropped in name or dropped.encode() in data for name, data in contents(demo.root).items())
    assert not list(demo.root.glob(f"build_logs/*{dropped}*"))
    assert "no longer in the tree: Relu" in site.farm("submit", *demo.flags, "--allow-stale").stdout
    assert "Relu" not in indexed_types(demo.root) and not list(demo.root.glob("**/relu*"))
    assert (demo.root / "ascend910b/foreign").is_dir()


def test_a_renamed_op_file_leaves_no_second_copy_of_its_kernels(site, demo):
    site.farm("submit", *demo.flags, "--ops", "Relu")
    info = demo.tree / "build/tbe/config/aic-ascend910b-ops-info.ini"
    info.write_text(info.read_text().replace("=relu", "=relu_apt"))
    site.farm("submit", *demo.flags, "--ops", "Relu")
    assert os.listdir(demo.root / "ascend910b") == ["relu_apt"]
    assert sorted(os.listdir(demo.root / "config/ascend910b")) == ["binary_info_config.json", "relu_apt.json"]


def test_a_simulated_kernels_tiling_keys_are_run_by_farm(site, demo):
    demo.edit("relu/relu.cpp", "// simulate: keys=3")
    assert site.farm("submit", *demo.flags, "--ops", "Relu", "--json").json["tiling_keys"]["total"] == 6


def test_debug_flags_reach_the_compiler_and_dumps_come_back(site, demo):
    site.farm("submit", *demo.flags, "--ops", "Relu", "--debug", "--dump-cce", "--oom")
    kernel = json.loads(next(demo.root.glob("ascend910b/relu/*.json")).read_text())
    assert set(kernel["supportInfo"]["op_debug_config"].split(",")) == {
        "ccec_O0",
        "ccec_g",
        "dump_cce",
        "oom",
    }
    assert any(path.is_file() for path in demo.root.glob(f"kernel_metas/*{kernel['binFileName']}/**/*"))


def test_simulated_and_real_kernels_never_share_a_root_or_a_result(site, cv):
    one = ["--tree", cv.tree, "--ops", "Col2im"]
    site.farm("submit", *one, "--simulate")
    simulated = cv.tree / "build/simulated/ascend950/bin"
    assert "holds simulated kernels" in site.farm("submit", *one, "--output", simulated, code=2).stderr
    assert site.farm("submit", *one, "--json").json["counts"]["built"] == 3
    assert "holds real kernels" in site.farm("submit", *one, "--simulate", "--output", cv.root, code=2).stderr
    cv.check("--ops", "Col2im")


def test_two_embedded_builds_at_once_both_work(site, demo):
    copy = shutil.copytree(demo.tree, site.folder / "copy")
    builds = [site.start("submit", *demo.flags, "--tree", tree) for tree in (demo.tree, copy)]
    assert all(build.wait() for build in builds)
    assert contents(demo.root) == contents(copy / demo.root.relative_to(demo.tree))


def test_a_terminal_gets_a_bar_with_counts_and_running_kernels(site, demo):
    demo.edit("relu/relu.cpp", "// simulate: seconds=1")
    ours, theirs = pty.openpty()
    args = [FARM, "submit", *demo.flags, "--ops", "Relu"]
    env = site.env | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(args, env=env, stdout=subprocess.DEVNULL, stderr=theirs) as build:
        os.close(theirs)
        shown = subprocess.run(["cat"], stdin=ours, capture_output=True).stdout.decode()
    os.close(ours)
    assert build.returncode == 0
    assert "━" in shown and "running" in shown and "Relu_" in shown


def test_an_audit_trusts_a_cached_rebuild_but_not_an_edit(site, demo):
    relu = ["--tree", demo.tree, "--soc", "ascend910b", "--ops", "Relu"]
    site.farm("submit", "--simulate", *relu)
    for source in demo.tree.glob("**/relu.cpp"):
        os.utime(source, (2e9, 2e9))
    site.farm("check", *relu, "--output", demo.root)
    demo.edit("relu/relu.cpp", "// edited")
    assert "older than" in site.farm("check", *relu, "--output", demo.root, code=1).stdout


def test_a_removal_that_fails_still_reports_the_other_operators(site, demo):
    site.farm("submit", *demo.flags)
    info = demo.tree / "build/tbe/config/aic-ascend910b-ops-info.ini"
    info.write_text("\n\n".join(part for part in info.read_text().split("\n\n") if "[Relu]" not in part))
    failing = "import farm.cli.main as m, pathlib as p; p.Path.rename = lambda old, _: old.mkdir(); m.main()"
    targets = (
        site.spawn([sys.executable, "-c", failing, "submit", *demo.flags, "--json"]).wait(3).json["targets"]
    )
    assert [target["delivery"] for target in targets] == ["kept_previous"] * 4
