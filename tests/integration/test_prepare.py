"""From a fresh checkout to kernels, with real cmake, and what happens when the sources change afterwards."""

import os
import random
import shutil
import signal
import time

import pytest

from tests.checkouts import (
    ABS_CONFIG,
    ADD_TILING,
    CONFIG,
    OPBASE_HEADER,
    SOC,
    Checkout,
    Toolkit,
    edit_at_random,
    operator_files,
    options,
)
from tests.harness import FARM, wait_for
from tests.unit.cann_trees import append, entry, write

ADD_DEFINITION = "math/add/op_host/add_def.cpp"
# Each with whether it takes configuring, and what of the tiling library it compiles.
CHANGES = {
    "a header": ({"math/add/op_kernel/add.h": "// edited"}, False, []),
    "a new header": ({"math/add/op_kernel/atvoss/elewise.h": "// hides opbase's"}, False, []),
    "a deleted header": ({"math/add/op_kernel/optional.h": None}, False, []),
    "a deleted shared header": ({"common/inc/op_kernel/util.h": None}, False, []),
    "opbase": ({OPBASE_HEADER: "// edited"}, False, []),
    "a binary JSON": (
        {f"{ABS_CONFIG}/abs_binary.json": {"op_type": "Abs", "op_list": [entry("Abs_b")]}},
        False,
        [],
    ),
    "a deleted key ini": ({f"{ABS_CONFIG}/abs_simplified_key.ini": None}, False, []),
    "a deleted binary JSON": ({f"{ABS_CONFIG}/abs_binary.json": None}, True, []),
    "tiling code": ({ADD_TILING: "// edited"}, False, ["add_tiling"]),
    "new host code": ({"common/src/more.cpp": "// more"}, True, ["more"]),
    "deleted host code": ({"common/src/shared.cpp": None}, True, []),
    "a definition": ({ADD_DEFINITION: "OP_ADD(Add) float16 int32"}, True, []),
    "the options": ({CONFIG: options(ascend950="-DOTHER")}, True, []),
    "a new operator": (operator_files("mul"), True, ["mul_tiling"]),
    "a deleted operator": ({"math/abs": None}, True, []),
    "a first kernel folder": ({"math/helpers/op_kernel/helpers.h": ""}, True, []),
    "a cmake file": ({"cmake/more.cmake": ""}, True, []),
}


@pytest.fixture
def toolkit(site):
    toolkit = Toolkit(site)
    site.env |= toolkit.env
    return toolkit


@pytest.fixture
def checkout(site, toolkit):
    return Checkout(site.folder / "ops")


def submit(site, checkout, *flags, **more):
    return site.farm("submit", *flags, cwd=checkout.root, **more)


def prepare(site, checkout, soc=SOC, **more):
    return site.farm("prepare", "--soc", soc, cwd=checkout.root, **more)


def prepare_by_hand(site, checkout, *options, soc=SOC):
    places = [f"-DASCEND_INSTALL_PATH={site.folder}", f"-DCANN_3RD_LIB_PATH={checkout.root}/third_party"]
    needed = ["-DENABLE_BINARY=TRUE", "-DENABLE_GEN_ACLNN=ON", "-DCMAKE_BUILD_TYPE=Debug", *places]
    site.spawn(
        ["cmake", "-B", "build", *needed, f"-DASCEND_COMPUTE_UNIT={soc}", *options], checkout.root
    ).wait()
    for target in (
        "gen_bin_scripts",
        "ophost_math",
        *(f"prepare_binary_compile_{one}" for one in soc.split(";")),
    ):
        site.spawn(["cmake", "--build", "build", "--target", target], checkout.root).wait()


def assert_like_a_fresh_one(site, checkout, **more):
    fresh = Checkout(site.folder / "fresh", like=checkout)
    submit(site, fresh, "--prepare", "--soc", SOC, **more)
    assert checkout.result() == fresh.result()
    shutil.rmtree(fresh.root)


def test_a_fresh_checkout_builds_in_two_lines(site):
    toolkit, checkout = Toolkit(site), Checkout(site.folder / "ops")
    lines = f"source {toolkit.set_env}\n{FARM} submit --prepare --soc ascend950 --ops Add"
    built = site.spawn(["bash", "-ec", lines], checkout.root / "math/add").wait()
    assert "1 kernel (1 built)" in built.stdout and "warning" not in built.stderr
    assert checkout.support_info("Add_float16") and checkout.events().count("configure") == 1
    for path in checkout.root.glob("math/*/op_host/*.cpp"):
        path.touch()
    site.env["FARM_TOOLKIT_ENV"] = str(toolkit.set_env)
    assert submit(site, checkout, "--json").json["outputs"] == [str(checkout.output())]
    assert submit(site, checkout, "--prepare", "--json").json["counts"]["cached"] == 2
    assert "configure" not in checkout.events()


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_refused_until_preparing_gives_what_a_fresh_checkout_does(site, checkout, change):
    files, configures, compiles = CHANGES[change]
    prepare(site, checkout)
    checkout.events()
    checkout.change(files)
    refused = submit(site, checkout, code=2).stderr
    assert f"{checkout.root}/{min(files)}" in refused and "--prepare" in refused
    assert "warning" not in submit(site, checkout, "--prepare").stderr
    assert checkout.events() == ["configure"] * configures + [f"compile {name}" for name in compiles]
    assert_like_a_fresh_one(site, checkout)


@pytest.mark.parametrize(
    "change",
    [
        name
        for name in CHANGES
        if name not in ("deleted host code", "a deleted operator", "a first kernel folder")
    ],
)
def test_a_tree_that_was_prepared_by_hand_is_checked_too(site, checkout, change):
    files = CHANGES[change][0]
    prepare_by_hand(site, checkout)
    site.farm("check", "--strict", cwd=checkout.root)
    checkout.change(files)
    assert f"{checkout.root}/{min(files)}" in submit(site, checkout, code=2).stderr


def test_a_deleted_operator_is_noticed_without_a_record_and_can_be_allowed(site, checkout):
    prepare_by_hand(site, checkout)
    checkout.change({"math/abs": None, ADD_TILING: "// edited"})
    assert "The operator abs was deleted" in submit(site, checkout, code=2).stderr
    assert submit(site, checkout, "--allow-stale", "--json").json["counts"]["built"] == 2


def test_only_what_a_build_would_use_must_be_current(site, checkout):
    prepare(site, checkout)
    unused = {"math/add/README.md": "", "math/add/tests/a_def.cpp": "", "math/add/op_api/add.cpp": ""}
    checkout.change({ADD_DEFINITION: "OP_ADD(Add) int8", "math/add/op_kernel/new.h": "", **unused})
    submit(site, checkout, "--ops", "Abs")
    checkout.change({ADD_TILING: "// edited"})
    assert "libophost_math.so" in submit(site, checkout, "--ops", "Abs", code=2).stderr
    site.spawn(["cmake", "--build", "build", "--target", "ophost_math"], checkout.root).wait()
    submit(site, checkout, "--ops", "Abs")


def test_a_header_outdates_what_the_definition_or_tiling_code_that_includes_it_makes(site, checkout):
    append(checkout.root / ADD_DEFINITION, '#include "dtypes.h"\n')
    append(checkout.root / ADD_TILING, '#include "../op_kernel/add.h"\n')
    write(checkout.root / "math/add/op_host/dtypes.h", "")
    prepare(site, checkout)
    checkout.change({"math/add/op_kernel/add.h": "// struct", "math/add/op_host/dtypes.h": "// more"})
    refused = submit(site, checkout, "--ops", "Abs", code=2).stderr
    assert "add.h has changed since " in refused and "dtypes.h has changed since the ops-info" in refused
    assert "dtypes.h was changed" in prepare(site, checkout).stderr


def test_a_change_that_comes_with_an_old_time_is_built(site, checkout):
    prepare(site, checkout)
    os.utime(write(checkout.root / ADD_TILING, "// restored from a backup"), (0, 0))
    assert ADD_TILING in submit(site, checkout, code=2).stderr
    prepare(site, checkout)
    assert b"backup" in checkout.result()["library"]


@pytest.mark.parametrize("built_by", ["hand", "a prepare that fails"])
def test_an_experiment_that_is_taken_back_with_its_old_time_leaves_the_library(site, checkout, built_by):
    append(
        checkout.root / "CMakeLists.txt", "add_custom_command(TARGET ophost_math COMMAND test ! -e fail)\n"
    )
    prepare(site, checkout)
    kept = shutil.copy2(checkout.root / ADD_TILING, site.folder)
    checkout.change({ADD_TILING: "// an experiment"})
    if built_by == "hand":
        site.spawn(["cmake", "--build", "build", "--target", "ophost_math"], checkout.root).wait()
        # A file system's clock moves in steps, and the file must come back later than the library was made.
        built = (checkout.build / "libophost_math.so").stat().st_mtime
        wait_for(lambda: time.time() > built + 0.02)
    else:
        (checkout.build / "fail").touch()
        prepare(site, checkout, code=2)
        (checkout.build / "fail").unlink()
    shutil.move(kept, checkout.root / ADD_TILING)
    assert ADD_TILING in submit(site, checkout, code=2).stderr
    submit(site, checkout, "--prepare")
    assert b"experiment" not in checkout.result()["library"]


def test_a_configuring_that_fails_leaves_no_option_behind_and_costs_no_compile(site, checkout):
    prepare(site, checkout)
    prepare(site, checkout, code=2, FARM_CMAKE_ARGS="-DENABLE_OOM=TRUE -DASCEND_OP_NAME=bad")
    checkout.events()
    submit(site, checkout, "--prepare")
    assert checkout.events() == ["configure"]
    assert "op_debug_config" not in checkout.support_info("Add_float16")


def test_an_option_that_brings_more_sources_into_view_works_at_once(site, checkout):
    checkout.change({"examples/demo/CMakeLists.txt": ""})
    submit(site, checkout, "--prepare", "--soc", SOC, FARM_CMAKE_ARGS="-DASCEND_OP_NAME=add")
    assert "limits the tree to add" in submit(site, checkout, "--ops", "Mul", code=2).stderr
    submit(site, checkout, "--prepare")


def test_a_definition_that_is_edited_and_restored_while_cmake_runs_counts_as_changed(site, checkout):
    rewrite = f"cp {ADD_DEFINITION} kept COMMAND mv kept {ADD_DEFINITION} WORKING_DIRECTORY {checkout.root}"
    append(checkout.root / "CMakeLists.txt", f"add_custom_command(TARGET ophost_math COMMAND {rewrite})\n")
    assert ADD_DEFINITION in submit(site, checkout, "--prepare", code=2).stderr


def test_other_ways_to_prepare_take_over_from_farms_own(site, checkout):
    prepare(site, checkout, code=2, FARM_CMAKE_ARGS="-DASCEND_OP_NAME=bad")
    targets = "ophost_{project},gen_bin_scripts,prepare_binary_compile_{soc}"
    submit(site, checkout, "--prepare", FARM_PREPARE_TARGETS=targets)
    command = (
        "rm -rf build/autogen build/tbe/* build/binary/*/gen; cmake -UASCEND_OP_NAME build; "
        "for t in gen_bin_scripts ophost_math prepare_binary_compile_{soc}; "
        "do cmake --build build -t $t; done"
    )
    checkout.change({ADD_DEFINITION: "OP_ADD(Add) int8"})
    submit(site, checkout, "--prepare", FARM_PREPARE=command)
    assert checkout.support_info("Add_int8")
    prepare(site, checkout, code=2, FARM_CMAKE_ARGS="-DASCEND_OP_NAME=bad")
    submit(site, checkout, "--prepare", FARM_PREPARE=command)


def test_tiling_code_may_include_the_headers_of_other_operators_and_libraries(site, checkout):
    append(checkout.root / ADD_TILING, '#include "abs/op_kernel/abs.h"\n#include "add_proto.h"\n')
    headers = ["math/add/op_graph/add_proto.h", "math/abs/op_kernel/abs.h", "math/add/op_api/unused.h"]
    checkout.change(dict.fromkeys(headers, ""))
    prepare(site, checkout)
    checkout.change(dict.fromkeys(headers, "// edited"))
    refused = submit(site, checkout, "--ops", "Add", code=2).stderr
    assert [f"{header} has changed since" in refused for header in headers] == [True, True, False]


def test_the_users_options_survive_and_those_of_cmake_args_come_and_go(site, checkout):
    prepare_by_hand(site, checkout, "-DENABLE_OOM=TRUE", soc="ascend910b")
    assert (
        "warning"
        not in submit(site, checkout, "--prepare", "--soc", SOC, FARM_CMAKE_ARGS="-DA=1,2,-DB='x y'").stderr
    )
    cache = (checkout.build / "CMakeCache.txt").read_text()
    assert all(f"={value}\n" in cache for value in ("Debug", site.folder, "1,2", "x y"))
    assert checkout.support_info("Add_float16")["op_debug_config"] == "oom"
    submit(site, checkout, "--prepare", "--sanitizer", FARM_CMAKE_ARGS="-DA=1,2")
    assert "=x y" not in (checkout.build / "CMakeCache.txt").read_text()
    assert checkout.support_info("Add_float16")["op_debug_config"] == "oom,sanitizer"


def test_each_soc_is_built_with_its_own_options_or_refused(site, checkout, toolkit):
    assert "once for each" in submit(site, checkout, "--prepare", "--soc", f"ascend910b,{SOC}", code=2).stderr
    assert not checkout.build.exists()
    prepare_by_hand(site, checkout, soc="ascend910b;ascend950")
    for flags in ([], ["--soc", SOC], ["--prepare"]):
        assert "may hold the compile options of" in submit(site, checkout, *flags, code=2).stderr
    for soc in ("ascend910b", SOC):
        submit(site, checkout, "--prepare", "--soc", soc)
    calls = [line for line in toolkit.calls.read_text().splitlines() if "add.py" in line]
    assert [(call.split()[0], call.split('"')[1]) for call in calls] == [
        ("Ascend910B1", "-DOLD_CHIP"),
        ("Ascend950PR_9599", "-DNEW_CHIP"),
    ]
    assert checkout.support_info("Add_float16", "ascend910b")


def test_scripts_that_another_soc_wrote_last_are_refused(site, checkout):
    for soc in (SOC, "ascend910b", SOC):
        prepare_by_hand(site, checkout, soc=soc)
    assert f"options of ascend910b, not of {SOC}" in submit(site, checkout, code=2).stderr


def test_a_copied_tree_is_prepared_in_its_own_place(site, checkout):
    prepare(site, checkout)
    before, copy = checkout.result(), Checkout(site.folder / "copy")
    shutil.copytree(checkout.build, copy.build)
    copy.change({ADD_TILING: "// the copy's own", OPBASE_HEADER: "// the copy's own"})
    assert "was prepared in another place" in submit(site, copy, code=2).stderr
    submit(site, copy, "--prepare")
    assert checkout.result() == before
    assert_like_a_fresh_one(site, copy)


def test_a_command_can_prepare_instead_and_must_leave_nothing_stale(site, checkout):
    write(checkout.root / "farm.toml", f'prepare = "echo {{soc}} >> ran; {FARM} prepare --soc {{soc}}"\n')
    assert "Pass --soc" in submit(site, checkout, "--prepare", code=2).stderr
    submit(site, checkout, "--prepare", "--soc", "Ascend950")
    assert (checkout.root / "ran").read_text() == f"{SOC}\n"
    checkout.change({ADD_DEFINITION: "OP_ADD(Add) int8"})
    assert ADD_DEFINITION in submit(site, checkout, "--prepare", code=2, FARM_PREPARE="true").stderr
    assert "exited with 7" in submit(site, checkout, "--prepare", code=2, FARM_PREPARE="exit 7").stderr


def test_what_cannot_be_prepared_says_why_and_loses_nothing(site, checkout):
    assert "source the toolkit's set_env.sh" in prepare(site, checkout, code=2, ASCEND_HOME_PATH="").stderr
    prepare(site, checkout)
    before = checkout.result()
    assert "Did you mean ascend950" in prepare(site, checkout, "ascend9500", code=2).stderr
    (checkout.root / "CMakeLists.txt").unlink()
    assert "has no CMakeLists.txt" in prepare(site, checkout, code=2).stderr
    assert checkout.result() == before


def test_a_build_waits_for_preparing_and_refuses_what_a_killed_one_left(site, checkout):
    hold = site.folder / "hold"
    waiting = f"touch {hold}.reached && while [ -e {hold} ]; do sleep 0.05; done"
    append(
        checkout.root / "CMakeLists.txt",
        f'add_custom_command(TARGET ophost_math COMMAND sh -c "{waiting}" VERBATIM)\n',
    )
    hold.touch()
    preparing = site.start("prepare", "--soc", SOC, cwd=checkout.root)
    wait_for(hold.with_suffix(".reached").exists)
    build = site.start("submit", cwd=checkout.root)
    wait_for(lambda: "Waiting for another farm" in build.stderr)
    preparing.signal(signal.SIGKILL)
    assert "has not finished" in build.wait(2).stderr
    wait_for(lambda: not site.leftovers())
    hold.unlink()
    checkout.events()
    submit(site, checkout, "--prepare")
    assert "configure" not in checkout.events()


@pytest.mark.parametrize("seed", range(int(os.environ.get("EDIT_SEEDS", 3))))
def test_after_random_edits_of_originals_an_incremental_build_equals_a_clean_one(site, checkout, seed):
    chance = random.Random(seed)
    submit(site, checkout, "--prepare", "--soc", SOC)
    for number in range(3):
        for _ in range(6):
            edit_at_random(checkout, chance)
        unprepared = submit(site, checkout, code=None)
        kernels = {name: data for name, data in checkout.result().items() if name.startswith(SOC)}
        submit(site, checkout, "--prepare")
        assert_like_a_fresh_one(site, checkout, FARM_HOME=site.folder / f"home-{number}")
        assert unprepared.popen.returncode == 2 or kernels.items() <= checkout.result().items()
