"""From a fresh checkout to kernels, with real cmake, and what happens when the sources change afterwards."""

import os
import random
import shutil
import signal
import time

import pytest

from farm.cann.tree import find_tree
from farm.simulator.tree_files import entry
from farm.system.files import digest_of_file
from tests.checkouts import (
    ABS_CONFIG,
    ADD_DEFINITION,
    ADD_TILING,
    CONFIG,
    OPBASE_HEADER,
    SOC,
    Checkout,
    checkout_toolkit,
    edit_at_random,
    operator_files,
    options,
    prepare,
    prepare_by_hand,
    submit,
)
from tests.harness import FARM, wait_for
from tests.marks import slow_cases, slow_except
from tests.unit.cann_trees import append, write

HOST_HEADERS = ["common/inc/torch_extension/sizes.h", "math/add/shapes/sizes.h", "math/abs/op_host/data.h"]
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
    "a deleted shared folder": ({"common/inc/op_kernel": None}, False, []),
    "a cmake file": ({"cmake/more.cmake": ""}, True, []),
}


def wait_for_a_later_time(checkout):
    """A file system's clock moves in steps."""
    built = (checkout.build / "libophost_math.so").stat().st_mtime
    wait_for(lambda: time.time() > built + 0.02)


def assert_like_a_fresh_one(site, checkout, **more):
    fresh = Checkout(site.folder / "fresh", like=checkout)
    submit(site, fresh, "--soc", SOC, **more)
    assert checkout.result() == fresh.result()
    shutil.rmtree(fresh.root)


def test_a_fresh_checkout_builds_in_two_lines(site):
    toolkit, checkout = checkout_toolkit(site), Checkout(site.folder / "ops")
    lines = f"source {toolkit.set_env}\n{FARM} submit --soc ascend950 --ops Add"
    built = site.spawn(["bash", "-ec", lines], checkout.root / "math/add").wait()
    assert "1 kernel (1 built)" in built.stdout and "warning" not in built.stderr
    assert checkout.support_info("Add_float16") and checkout.events().count("configure") == 1
    for path in checkout.root.glob("math/*/op_host/*.cpp"):
        path.touch()
    site.env["FARM_TOOLKIT_ENV"] = str(toolkit.set_env)
    assert sorted(checkout.runs()) == ["commands", "gen_bin_scripts", "shared_copy"]
    for flags in ([], ["--prepare"]):
        again = submit(site, checkout, "Add", "--json", *flags).json
        assert again["outputs"] == [str(checkout.output())] and again["counts"]["cached"] == 1
        assert (again["preparing_seconds"], checkout.events(), checkout.runs()) == (0, [], [])


@pytest.mark.parametrize(
    "change",
    slow_except(CHANGES, "a header", "a deleted header", "tiling code", "a definition", "a new operator"),
)
def test_after_a_change_only_what_is_outdated_runs_and_gives_what_a_fresh_checkout_does(
    site, checkout, change
):
    files, configures, compiles = CHANGES[change]
    prepare(site, checkout)
    checkout.events(), checkout.runs()
    checkout.change(files)
    refused = submit(site, checkout, "--no-prepare", code=2).stderr
    assert f"{checkout.root}/{min(files)}" in refused and "--prepare" in refused
    assert "warning" not in submit(site, checkout).stderr
    assert checkout.events() == ["configure"] * configures + [f"compile {name}" for name in compiles]
    assert len(checkout.runs()) == 3 * configures
    assert_like_a_fresh_one(site, checkout)


@pytest.mark.parametrize(
    "change",
    slow_except(
        [name for name in CHANGES if name != "a deleted operator"],
        "tiling code",
        "deleted host code",
        "a definition",
        "a deleted shared folder",
    ),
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
    submit(site, checkout, "--no-prepare", "Abs")
    checkout.change({ADD_TILING: "// edited"})
    submit(site, checkout, "--no-prepare", "Abs")
    checkout.change({"common/src/shared.cpp": "// edited"})
    assert "libophost_math.so" in submit(site, checkout, "--no-prepare", "Abs", code=2).stderr
    site.spawn(["cmake", "--build", "build", "--target", "ophost_math"], checkout.root).wait()
    submit(site, checkout, "--no-prepare", "Abs")
    checkout.events()
    submit(site, checkout, "Abs")
    assert "configure" not in checkout.events()
    # The record of the library's sources has moved on, and the definition is still known to be new.
    assert ADD_DEFINITION in submit(site, checkout, "--no-prepare", code=2).stderr
    submit(site, checkout)
    assert checkout.support_info("Add_int8")


def test_a_header_in_any_folder_outdates_what_the_host_code_that_includes_it_makes(site, checkout):
    dtypes, struct = "common/inc/torch_extension/dtypes.h", "math/add/op_kernel/add.h"
    checkout.change(
        {
            ADD_DEFINITION: '#include "torch_extension/dtypes.h"\nOP_ADD(Add) DTYPES\n',
            ADD_TILING: '#include "../op_kernel/add.h"\n#include "add/helpers/sizes.h"\n',
            dtypes: "#define DTYPES int8\n",
            "math/add/helpers/sizes.h": "",
        }
    )
    prepare(site, checkout)
    checkout.change(
        {struct: "// a struct", dtypes: "#define DTYPES int64\n", "math/add/helpers/sizes.h": "// big"}
    )
    refused = submit(site, checkout, "--no-prepare", code=2).stderr
    assert all(
        f"{name}.h has changed since {checkout.build}/libophost" in refused for name in ("add", "sizes")
    )
    assert "dtypes.h has changed since the ops-info" in refused
    submit(site, checkout)
    assert checkout.support_info("Add_int64") and b"// big" in checkout.result()["library"]


def test_a_header_that_only_the_compiler_knows_of_counts_too(site, checkout):
    forced = write(site.folder / "elsewhere/forced.h", "// first\n")
    site.env["FARM_CMAKE_ARGS"] = f"-DHOST_FLAGS=-include{forced}"
    prepare(site, checkout)
    os.utime(write(forced, "// second\n"), (0, 0))
    prepare(site, checkout)
    assert b"second" in checkout.result()["library"]


def test_a_library_that_a_killed_link_left_empty_is_made_again(site, checkout):
    cut = "test ! -e cut || (: > libophost_math.so && touch linking && sleep 600)"
    append(
        checkout.root / "CMakeLists.txt",
        f'add_custom_command(TARGET ophost_math COMMAND sh -c "{cut}" VERBATIM)\n',
    )
    prepare(site, checkout)
    checkout.change({ADD_TILING: "// edited", "build/cut": ""})
    preparing = site.start("prepare", cwd=checkout.root)
    wait_for((checkout.build / "linking").exists)
    preparing.kill()
    wait_for(lambda: not site.leftovers())
    checkout.change({"build/cut": None})
    submit(site, checkout, "--no-prepare", code=2)
    submit(site, checkout)
    assert b"edited" in checkout.result()["library"]


def test_a_folder_that_lost_its_only_header_gets_it_again(site, checkout):
    submit(site, checkout, "--soc", SOC)
    before = checkout.kernels()
    for text in (None, "// util\n"):
        checkout.change({"common/inc/op_kernel/util.h": text})
        submit(site, checkout, "Add")
    assert checkout.kernels() == before


def test_a_night_in_the_demo_tree_notices_a_deleted_shared_folder(site, demo):
    shutil.rmtree(demo.tree / "math/common")
    night = write(site.folder / "nightly.toml", f'archive = "a"\n[[tree]]\npath = "demo"\nsocs = ["{SOC}"]\n')
    assert "elementwise.h was deleted" in site.farm("nightly", night, "--simulate", code=1).output
    site.farm("prepare", "--tree", demo.tree)
    assert not (demo.sources / "common").exists()


def test_a_host_edit_compiles_no_source_that_merely_includes_through_a_link(site, checkout, toolkit):
    write(toolkit.home / "parts/linked/outer.h", '#include "../inner.h"\n')
    write(toolkit.home / "parts/inner.h", "")
    (toolkit.home / "include/linked").symlink_to("../parts/linked")
    checkout.change({"math/abs/op_host/abs_tiling.cpp": '#include "linked/outer.h"\n'})
    prepare(site, checkout)
    checkout.events()
    checkout.change({ADD_TILING: "// edited"})
    prepare(site, checkout)
    assert checkout.events() == ["compile add_tiling"]


def test_a_new_header_that_hides_another_is_compiled(site, checkout):
    checkout.change({ADD_TILING: '#include "sizes.h"\n', "common/inc/sizes.h": "// shared\n"})
    prepare(site, checkout)
    checkout.change({"math/add/op_host/sizes.h": "// its own\n"})
    prepare(site, checkout)
    assert b"its own" in checkout.result()["library"]


@pytest.mark.parametrize("prepared_by", [prepare, prepare_by_hand])
def test_a_toolkit_that_is_upgraded_behind_its_path_is_used_for_all(site, checkout, toolkit, prepared_by):
    included = '#include "toolkit.h"\n'
    checkout.change({ADD_DEFINITION: f"{included}OP_ADD(Add) USUAL\n", ADD_TILING: f"{included}USUAL\n"})
    prepared_by(site, checkout)
    wait_for_a_later_time(checkout)
    toolkit.install("9.2.0", "int64")
    assert f"The toolkit {toolkit.home} has changed" in submit(site, checkout, "--no-prepare", code=2).stderr
    submit(site, checkout, *["--prepare"] * (prepared_by is prepare_by_hand))
    assert checkout.support_info("Add_int64") and b"int64" in checkout.result()["library"]


@pytest.mark.parametrize("prepared_by", [prepare_by_hand, *slow_cases(prepare)])
def test_a_change_that_comes_with_an_old_time_is_built(site, checkout, prepared_by):
    prepared_by(site, checkout)
    wait_for_a_later_time(checkout)
    os.utime(write(checkout.root / ADD_TILING, "// restored from a backup"), (0, 0))
    assert ADD_TILING in submit(site, checkout, "--no-prepare", code=2).stderr
    prepare(site, checkout)
    assert b"backup" in checkout.result()["library"]


def test_a_tree_that_an_earlier_release_prepared_is_still_farms_own(site, checkout):
    prepare_by_hand(site, checkout)
    tree = find_tree(checkout.root)
    record = {
        "version": 1,
        "stage": "finished",
        "sources": {ADD_TILING: [None, digest_of_file(checkout.root / ADD_TILING)]},
        "latest_change": 1,
        "targets": ["gen_bin_scripts", "ophost_{project}", "prepare_binary_compile_{soc}"],
        "cmake_args": ["-DCMAKE_BUILD_TYPE=Release"],
        "cache": tree.cache,
        "library": [tree.library.stat().st_size, tree.library.stat().st_mtime_ns],
        "ops_info": tree.ops_info(SOC).stat().st_mtime_ns,
        "unmatched": [],
    }
    write(tree.tbe / ".farm-prepared.json", record)
    submit(site, checkout, "--no-prepare")
    checkout.change({ADD_DEFINITION: "OP_ADD(Add) int8"})
    submit(site, checkout)
    assert checkout.support_info("Add_int8")


def test_what_a_fork_copies_by_rules_of_its_own_stays_and_is_brought_up_to_date(site, checkout):
    copying = "COMMAND cp -r ${CMAKE_SOURCE_DIR}/vendor/. ${TBE}/ascendc/vendored"
    append(checkout.root / "CMakeLists.txt", f"add_custom_command(TARGET shared_copy {copying})\n")
    checkout.change(
        {"vendor/tools.h": "// first", "math/add/op_kernel/add.h": '#include "../vendored/tools.h"\n'}
    )
    submit(site, checkout, "--soc", SOC)
    assert submit(site, checkout, "--json").json["preparing_seconds"] == 0
    checkout.change({"vendor/tools.h": "// second"})
    assert submit(site, checkout, "--json").json["counts"]["built"] == 1


def test_upstreams_commands_are_never_outdated_and_farm_prepare_writes_them_again(site, checkout):
    prepare(site, checkout)
    checkout.change({f"{ABS_CONFIG}/abs_simplified_key.ini": "[Abs]\ndefault=1\n"})
    assert "warning" not in submit(site, checkout).stderr and not (checkout.output() / "opc_cmd").exists()
    prepare(site, checkout)
    assert (checkout.output() / "opc_cmd/opc_cmd.sh").exists() and checkout.events().count("configure") == 1
    (checkout.build / "tbe/dynamic/add.py").unlink()
    assert "add.py was deleted" in submit(site, checkout).stderr


@pytest.mark.parametrize("built_by", ["a prepare that fails", *slow_cases("hand")])
def test_an_experiment_that_is_taken_back_with_its_old_time_leaves_the_library(site, checkout, built_by):
    append(
        checkout.root / "CMakeLists.txt", "add_custom_command(TARGET ophost_math COMMAND test ! -e fail)\n"
    )
    prepare(site, checkout)
    kept = shutil.copy2(checkout.root / ADD_TILING, site.folder)
    checkout.change({ADD_TILING: "// an experiment"})
    if built_by == "hand":
        site.spawn(["cmake", "--build", "build", "--target", "ophost_math"], checkout.root).wait()
        wait_for_a_later_time(checkout)
    else:
        (checkout.build / "fail").touch()
        prepare(site, checkout, code=1)
        (checkout.build / "fail").unlink()
    shutil.move(kept, checkout.root / ADD_TILING)
    submit(site, checkout, "--no-prepare", code=2)
    submit(site, checkout)
    assert b"experiment" not in checkout.result()["library"]


def test_a_configuring_that_fails_leaves_no_option_behind_and_costs_no_compile(site, checkout):
    prepare(site, checkout)
    prepare(site, checkout, code=2, FARM_CMAKE_ARGS="-DENABLE_OOM=TRUE -DASCEND_OP_NAME=bad")
    checkout.events()
    submit(site, checkout, "--prepare")
    assert checkout.events() == ["configure"]
    assert "op_debug_config" not in checkout.support_info("Add_float16")


def test_a_definition_that_is_edited_and_restored_while_cmake_runs_counts_as_changed(site, checkout):
    rewrite = f"cp {ADD_DEFINITION} kept COMMAND mv kept {ADD_DEFINITION} WORKING_DIRECTORY {checkout.root}"
    append(checkout.root / "CMakeLists.txt", f"add_custom_command(TARGET ophost_math COMMAND {rewrite})\n")
    assert (
        ADD_DEFINITION in submit(site, checkout, code=2).stderr and checkout.events().count("configure") == 3
    )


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
    submit(site, checkout, FARM_PREPARE=command)
    assert checkout.support_info("Add_int8")
    prepare(site, checkout, code=2, FARM_CMAKE_ARGS="-DASCEND_OP_NAME=bad")
    submit(site, checkout, "--prepare", FARM_PREPARE=command)


def test_tiling_code_may_include_the_headers_of_other_operators_and_libraries(site, checkout):
    append(checkout.root / ADD_TILING, '#include "abs/op_kernel/abs.h"\n#include "add_proto.h"\n')
    headers = ["math/add/op_graph/add_proto.h", "math/abs/op_kernel/abs.h", "math/add/op_api/unused.h"]
    checkout.change(dict.fromkeys(headers, ""))
    prepare(site, checkout)
    checkout.change(dict.fromkeys(headers, "// edited"))
    refused = submit(site, checkout, "--no-prepare", "Add", code=2).stderr
    assert [f"{header} has changed since" in refused for header in headers] == [True, True, False]


def test_the_users_options_survive_and_those_of_cmake_args_come_and_go(site, checkout):
    prepare_by_hand(site, checkout, "-DENABLE_OOM=TRUE", soc="ascend910b")
    assert (
        "warning"
        not in submit(site, checkout, "--prepare", "--soc", SOC, FARM_CMAKE_ARGS="-DA=1,2,-DB='x y'").stderr
    )
    cache = (checkout.build / "CMakeCache.txt").read_text()
    assert all(f"={value}\n" in cache for value in ("Debug", site.folder / "cann", "1,2", "x y"))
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
    calls = [call for call in toolkit.events("start") if call["kernel"].startswith("Add")]
    assert [(call["chip"], call["script"].split('"')[-2]) for call in calls] == [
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
    assert "was prepared in another place" in submit(site, copy, "--no-prepare", code=2).stderr
    submit(site, copy)
    assert checkout.result() == before
    assert_like_a_fresh_one(site, copy)


def test_a_command_can_prepare_instead_and_must_leave_nothing_stale(site, checkout):
    write(checkout.root / "farm.toml", f'prepare = "echo {{soc}} >> ran; {FARM} prepare --soc {{soc}}"\n')
    assert "Pass --soc" in submit(site, checkout, "--prepare", code=2).stderr
    submit(site, checkout, "--soc", "Ascend950")
    submit(site, checkout)
    assert (checkout.root / "ran").read_text() == f"{SOC}\n"
    checkout.change({ADD_DEFINITION: "OP_ADD(Add) int8"})
    assert ADD_DEFINITION in submit(site, checkout, "--prepare", code=2, FARM_PREPARE="true").stderr
    assert "exited with 7" in submit(site, checkout, "--prepare", code=2, FARM_PREPARE="exit 7").stderr


def test_a_command_must_leave_the_library_up_to_date_with_the_sources_that_cmake_compiles(site, checkout):
    prepare_by_hand(site, checkout)
    write(checkout.root / "math/add/op_host/arch22/other_chip.cpp", "// cmake leaves this out\n")
    submit(site, checkout, "--prepare", FARM_PREPARE="cmake -B build")
    append(next(checkout.root.glob("math/add/op_host/*_tiling.cpp")), "// edited\n")
    assert "was built" in submit(site, checkout, "--prepare", code=2, FARM_PREPARE="cmake -B build").stderr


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
    build = site.start("submit", "--no-prepare", cwd=checkout.root)
    wait_for(lambda: "Waiting for another farm" in build.stderr)
    preparing.signal(signal.SIGKILL)
    assert "has not finished" in build.wait(2).stderr
    wait_for(lambda: not site.leftovers())
    hold.unlink()
    checkout.events()
    submit(site, checkout)
    assert checkout.events()[0] == "configure"


def edit_host_code_or_toolkit_at_random(checkout, toolkit, chance):
    """Any operator's tiling code may register a struct for another, with fields from headers anywhere."""
    names = sorted(path.name for path in checkout.root.glob("math/*"))
    name, other, header = chance.choice(names), chance.choice(names), chance.choice(HOST_HEADERS)
    includes = f'#include "{header}"\n#include "toolkit.h"\n'
    registration = f"REGISTER_TILING_DATA_CLASS({other.title()}, FIELDS USUAL)\n"
    edits = [
        {header: f"#define FIELDS {chance.randrange(99)}\n#define DTYPE int{chance.choice([8, 32])}\n"},
        {f"math/{name}/op_host/{name}_def.cpp": f"{includes}OP_ADD({name.title()}) USUAL DTYPE\n"},
        {f"math/{name}/op_host/{name}_tiling.cpp": includes + registration},
    ]
    if chance.random() < 0.15:
        toolkit.install(f"9.{chance.randrange(99)}", chance.choice(["float16", "float32", "bfloat16"]))
        return
    checkout.change(edit := chance.choice(edits))
    if chance.random() < 0.3:
        os.utime(checkout.root / min(edit), (0, 0))


@pytest.mark.parametrize("seed", slow_except(range(int(os.environ.get("EDIT_SEEDS", 2))), 0))
def test_after_random_edits_any_selection_equals_a_fresh_whole_build_and_no_other_operator_leaves(
    site, checkout, toolkit, seed
):
    chance, built = random.Random(seed), set()
    checkout.change(operator_files("neg") | dict.fromkeys(HOST_HEADERS, "#define DTYPE int8\n"))
    for number in range(5):
        for _ in range(chance.choice([1, 2, 6]) if number else 12):
            if chance.random() < 0.5:
                edit_at_random(checkout, chance)
            else:
                edit_host_code_or_toolkit_at_random(checkout, toolkit, chance)
        present = sorted(path.name for path in checkout.root.glob("math/*"))
        names = chance.sample(present, chance.choice([0, 1, 1, 2]))
        others = checkout.kernels(*set(present) - set(names), "") if names and built else {}
        unprepared = submit(site, checkout, "--soc", SOC, "--no-prepare", *names, code=None).popen.returncode
        unprepared_kernels = checkout.kernels(*names) if unprepared == 0 else None
        submit(site, checkout, "--soc", SOC, *names)
        fresh = Checkout(site.folder / f"fresh-{number}", like=checkout)
        submit(site, fresh, "--soc", SOC, FARM_HOME=site.folder / f"home-{number}")
        assert (
            checkout.kernels(*names) == fresh.kernels(*names) and others.items() <= checkout.kernels().items()
        )
        assert unprepared == 2 or unprepared_kernels == fresh.kernels(*names)
        built = built | set(names) if names else set(present)
        assert checkout.published() == {name.title() for name in built}
