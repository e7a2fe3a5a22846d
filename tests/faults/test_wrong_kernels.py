"""Ways in which a build could exit 0 with a wrong or stale kernel."""

import os
import shutil
import signal
import subprocess

import pytest

from tests.faults.farm_under_test import ONE, THREE, logged
from tests.harness import wait_for
from tests.job_files import shell, write_jobs
from tests.marks import slow_cases
from tests.trees import contents
from tests.unit.cann_trees import append, write

LIBRARY = "../build/op_impl/ai_core/tbe/op_tiling/liboptiling.so"
GBK = os.fsdecode("算子".encode("gbk"))


def once(site, script):
    return f"if mkdir {site.folder}/once 2>/dev/null; then {script}; fi"


@pytest.mark.parametrize("name", ["run-02:30", *slow_cases(GBK)], ids=["colon", "GBK"])
def test_the_place_of_a_tree_and_of_home_changes_no_kernel(site, demo, name):
    site.farm("submit", *demo.flags, "--ops", "MatMul")
    tree = site.folder / name / name
    shutil.copytree(demo.tree, tree, ignore=shutil.ignore_patterns("simulated"))
    reports = [word for flag in ("junit", "trace", "report") for word in (f"--{flag}", tree / flag)]
    site.env |= {"FARM_HOME": str(tree.with_name("home")), "PYTHONIOENCODING": "utf-8:strict"}
    flags = [*demo.flags, "--tree", tree, "--ops", "MatMul", "--output", site.folder / "out", *reports]
    site.farm("submit", *flags)
    assert contents(site.folder / "out") == contents(demo.root)
    append(tree / "matmul/mat_mul/op_kernel/mat_mul.h", "#error mine\n")
    assert "mat_mul.h:" in site.farm("submit", *flags, "--prepare", code=1).stdout
    assert site.farm("status", "last", "--json").json["state"] == "failed"


def test_a_sandbox_is_not_recreated_where_the_compiler_would_miss_its_library(site, demo):
    site.farm("submit", *demo.flags, "--ops", "MatMul")
    assert "colon" in site.farm("repro", "last", "MatMul_float16_high_performance", "a:b", code=2).stderr


@pytest.mark.parametrize("name", [f"{GBK}.h", f"{GBK}/a.h"], ids=["header", "folder"])
def test_a_source_that_is_named_in_gbk_is_refused_by_name(site, demo, name):
    sources = demo.tree / "activation/relu/op_kernel"
    write(sources / name, "")
    write(sources / "relu.h", os.fsencode(f'#include "{name}"\n'))
    refused = site.farm("submit", *demo.flags, "--prepare", code=2).stderr
    assert f"relu/{ascii(name)[1:-1]} is not UTF-8" in refused


def test_a_compile_whose_library_is_deleted_runs_again(site, farm, cv, gate):
    library = write(cv.tree / "build/libophost_cv.so", "large" * (1 << 20))
    farm.worker("a")
    gate.hold("a")
    build = farm.submit(THREE)
    gate.call(1)
    subprocess.run(["find", site.folder / "a/scratch", "-size", "+1M", "-delete"], check=True)
    gate.release()
    farm.finish(build, THREE)
    assert len(gate.calls) == 4 and "liboptiling.so was changed or deleted" in build.stderr
    append(library, "relinked")
    farm.finish(farm.submit(THREE), THREE)


@pytest.mark.parametrize(
    "script",
    [
        f"chmod u+w {LIBRARY}; echo more >> {LIBRARY}",
        *slow_cases(
            "for f in ../build/tbe/ascendc/*/*.cpp; do chmod u+w $f; cp -p $f x; echo >> $f; "
            "touch -r x $f; done"
        ),
        "for f in ../../../inputs/*; do chmod u+w $f; echo >> $f; done; rm ../kernel.json",
    ],
    ids=["the library", "a source", "the worker's copies"],
)
def test_a_compile_that_writes_to_an_input_spoils_no_result(plain_folders, site, farm, gate, script):
    gate.spoil("a", once(site, script))
    farm.worker("a", slots=2)
    farm.finish(farm.submit(THREE), THREE)
    assert len(gate.calls) == 4


def test_a_job_may_delete_its_input_but_runs_again_if_something_else_does(site):
    hold, folder = site.folder / "hold", site.folder / "jobs"
    wait = once(site, f"touch {hold}; while [ -e {hold} ]; do sleep 0.05; done")
    job = shell("count", f"{wait}; cat large | wc -c > out; rm -f large", inputs=["large"], outputs=["out"])
    write(folder / "large", bytes(2 << 20))
    run = site.start("run", write_jobs(folder / "jobs.toml", job))
    wait_for(hold.exists)
    subprocess.run(["find", site.folder / "home/scratch", "-size", "+1M", "-delete"], check=True)
    hold.unlink()
    assert run.wait().stderr.count("trying again") == 1
    assert int((folder / "job-output/jobs/count/out").read_text()) == 2 << 20


def test_a_compile_that_always_writes_to_an_input_fails_and_names_it(plain_folders, farm, gate):
    gate.spoil("a", f"chmod u+w {LIBRARY}; echo more >> {LIBRARY}")
    farm.worker("a")
    assert "liboptiling.so was changed or deleted while it ran. Check" in farm.submit(ONE).wait(3).stdout
    assert len(gate.calls) == 3


def test_two_paths_are_one_file_in_a_sandbox_exactly_if_they_are_in_the_tree(site, farm, cv, gate):
    (main,) = cv.tree.glob("build/tbe/ascendc/iou3d/*.cpp")
    for side in ("left", "right"):
        write(main.parent / side / "entry.h", "#pragma once\n")
    (main.parent / "alias.h").symlink_to("left/entry.h")
    append(main, '\n#include "left/entry.h"\n#include "right/entry.h"\n#include "alias.h"\n')
    test = "[ alias.h -ef left/entry.h ] && [ -e right/entry.h ] && [ ! left/entry.h -ef right/entry.h ]"
    gate.spoil("a", f"(cd ../build/tbe/ascendc/iou3d && {test}) || exit 1")
    farm.worker("a")
    farm.finish(build := farm.submit(ONE, "--json"), ONE)

    (kernel,) = cv.started()
    site.farm("repro", build.json["build"], kernel, "again")
    site.spawn(["sh", "-c", test], site.folder / "again/sandbox/build/tbe/ascendc/iou3d").wait()
    job = shell("compare", test, inputs=["alias.h", "*/entry.h"])
    site.farm("run", write_jobs(main.parent / "jobs.toml", job))


def test_an_earlier_snapshot_never_replaces_a_later_one(site, farm, cv, gate):
    (main,) = cv.tree.glob("build/tbe/ascendc/iou3d/*.cpp")
    farm.worker("a", slots=3)
    gate.hold("a")
    holder = farm.submit(THREE)
    wait_for(lambda: (lock := cv.root / ".farm/lock").exists() and lock.read_text())
    builds = []
    for edit in ("first", "second"):
        append(main, f"\n// {edit}\n")
        builds.append(farm.submit(ONE, "--json"))
        logged(builds[-1], "Waiting for build")
    builds[0].signal(signal.SIGSTOP)
    gate.release()
    holder.wait()
    builds[1].wait()
    builds[0].signal(signal.SIGCONT)
    assert "A build that started later has written" in builds[0].wait(3).json["error"]
    assert builds[0].json["targets"][0]["delivery"] == "kept_previous"
    cv.check("--ops", f"{ONE},{THREE}")


def test_an_earlier_run_never_replaces_a_later_ones_outputs(site):
    hold, folder = site.folder / "hold", site.folder / "jobs"
    wait = f"if grep -q old in; then touch {hold}; while [ -e {hold} ]; do sleep 0.05; done; fi"
    file = write_jobs(
        folder / "jobs.toml", shell("copy", f"{wait}; cp in out", inputs=["in"], outputs=["out"])
    )
    write(folder / "in", "old")
    earlier = site.start("run", file)
    wait_for(hold.exists)
    write(folder / "in", "new")
    site.farm("run", file)
    hold.unlink()
    assert "A build that started later has written copy" in earlier.wait(3).stderr
    assert (folder / "job-output/jobs/copy/out").read_text() == "new"


def test_a_skipped_job_does_not_run_when_a_worker_for_it_joins(site, farm):
    hold, ran = site.folder / "hold", site.folder / "ran"
    hold.touch()
    jobs = [
        shell("optional", f"touch {ran}; exit 1", requires=["npu"], optional=True),
        shell("slow", f"while [ -e {hold} ]; do sleep 0.05; done"),
        shell("last", "true", after=["slow"]),
    ]
    farm.worker("a")
    run = site.start("run", write_jobs(site.folder / "jobs/jobs.toml", *jobs), "--json", FARM_WORKER_GRACE=1)
    wait_for(lambda: site.farm("status", "last", "--json", code=None).json.get("skipped"))
    farm.worker("b", "--label", "npu")
    farm.let_beat("b", 2)
    hold.unlink()
    counts = run.wait().json["counts"]
    assert (counts["built"], counts["skipped"]) == (2, 1) and not ran.exists()


def test_a_build_that_was_halted_for_no_reason_of_its_own_does_not_succeed(farm, gate):
    gate.hold("a")
    farm.worker("a")
    build = farm.submit(THREE)
    gate.call(1)
    (key,) = farm.keys("board:*:build:*")
    farm.board.halt(key.decode().partition(":build:")[2])
    gate.release()
    assert "did not run" in build.wait(3).stderr
