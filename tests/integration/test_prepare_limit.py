"""A tree is configured for the selected operators alone, and is never taken for a whole one."""

import pytest

from tests.checkouts import (
    ADD_DEFINITION,
    SOC,
    commit,
    operator_files,
    prepare,
    prepare_by_hand,
    submit,
)
from tests.harness import git, wait_for
from tests.trees import contents
from tests.unit.cann_trees import append, write


@pytest.fixture
def checkout(checkout):
    checkout.change(operator_files("neg") | operator_files("sub") | operator_files("mul"))
    return checkout


def test_only_the_selection_is_configured_and_two_operators_in_turn_cost_nothing(site, checkout):
    assert "1 of 5 operators is configured." in submit(site, checkout, "--soc", SOC, "Add").stdout
    assert sorted(checkout.events()) == ["compile add_tiling", "compile shared", "configure"]
    assert submit(site, checkout, "math/neg", "--json").json["extent"] == "2 of 5 operators are configured."
    assert checkout.events() == ["configure", "compile neg_tiling"]
    for selection in ("add", "N*"):
        submit(site, checkout, selection)
    assert not checkout.events() and checkout.published() == {"Add", "Neg"}
    assert "Did you mean Sub" in submit(site, checkout, "Subb", code=2).stderr and not checkout.events()

    assert "not configured for Abs, Mul, Sub" in submit(site, checkout, "--no-prepare", code=2).stderr
    assert "not configured for Abs" in site.farm("check", "--strict", cwd=checkout.root, code=1).stdout
    assert "configured" not in submit(site, checkout).stdout and len(checkout.configured()) == 5
    assert "ENABLE_CUSTOM:UNINITIALIZED=OFF" in (checkout.build / "CMakeCache.txt").read_text()


def test_a_definition_costs_the_selection_and_no_operator_leaves_the_root(site, checkout):
    submit(site, checkout, "--soc", SOC)
    others = checkout.kernels("abs", "neg", "sub", "mul")
    checkout.change({ADD_DEFINITION: "OP_ADD(Add) int8"})
    submit(site, checkout, "Add")
    assert checkout.configured() == {"add"} and checkout.support_info("Add_int8")
    assert len(checkout.published()) == 5 and others.items() < checkout.kernels().items()


def test_a_limit_that_was_only_taken_out_of_the_cache_removes_no_operator(site, checkout):
    submit(site, checkout, "--soc", SOC)
    checkout.change({ADD_DEFINITION: "OP_ADD(Add) int8"})
    submit(site, checkout, "Add")
    site.spawn(["cmake", "-DASCEND_OP_NAME=", "build"], checkout.root).wait()
    site.spawn(["cmake", "--build", "build", "--target", "ophost_math"], checkout.root).wait()
    submit(site, checkout, "--allow-stale")
    assert len(checkout.published()) == 5


def test_broken_host_code_of_another_operator_is_in_nobodys_way(site, checkout):
    submit(site, checkout, "--soc", SOC, "Add", "Neg")
    checkout.change({"math/neg/op_host/neg_tiling.cpp": "#error a mistake\n"})
    submit(site, checkout, "Add")
    submit(site, checkout, "Neg", code=1)
    submit(site, checkout, "--exclude", "Neg")
    assert checkout.configured() == {"add", "abs", "sub", "mul"}


def test_lists_that_upstream_deleted_come_back_even_after_a_kill(site, checkout):
    hook = 'COMMAND sh -c "test ! -e cut || (touch deleted && sleep 600)" VERBATIM'
    append(
        checkout.root / "CMakeLists.txt", f"add_custom_command(TARGET prepare_binary_compile_{SOC} {hook})\n"
    )
    submit(site, checkout, "--soc", SOC, "Add", "Neg")
    checkout.change({ADD_DEFINITION: "OP_ADD(Add) int8", "build/cut": ""})
    build = site.start("submit", "Add", cwd=checkout.root)
    wait_for((checkout.build / "deleted").exists)
    build.kill()
    wait_for(lambda: not site.leftovers())
    assert not (checkout.output() / f"config/{SOC}/neg.json").exists()
    checkout.change({"build/cut": None})
    submit(site, checkout, "Add")
    assert checkout.published() == {"Add", "Neg"}


def test_what_an_operator_needs_is_configured_or_copied_with_it(site, checkout):
    checkout.named_as_ops_nn()
    checkout.change(
        {
            "math/add/CMakeLists.txt": "add_modules_sources(OPTYPE add DEPENDENCIES neg)\n",
            "math/sub/op_host/sub_tiling.cpp": "REGISTER_TILING_DATA_CLASS(Add_1, Data)\n",
            "math/add/op_kernel/add.h": '#include "../abs/abs.h"\n',
        }
    )
    prepared = site.farm("prepare", "--soc", SOC, "Add", cwd=checkout.root).stdout
    assert f"is prepared for {SOC}: 1 operator.\n3 of 5 operators are configured." in prepared
    assert (
        checkout.configured() == {"add", "neg", "sub"} and (checkout.build / "tbe/ascendc/abs/abs.h").exists()
    )


def test_ops_nn_as_its_own_script_leaves_it_is_taken_over_and_keeps_the_users_limit(site, checkout):
    checkout.named_as_ops_nn()
    prepare_by_hand(site, checkout, "-DASCEND_OP_NAME=add", "-DASCEND_COMPILE_OPS=add", project="nn")
    site.spawn(["cmake", "-DENABLE_CUSTOM=TRUE", "build"], checkout.root).wait()
    checkout.change({ADD_DEFINITION: "OP_ADD(Add) int8"})
    assert "--prepare" in submit(site, checkout, code=2).stderr
    submit(site, checkout, "--prepare")
    assert checkout.published() == {"Add"}
    submit(site, checkout, "Neg")
    assert "2 of 5" in submit(site, checkout).stdout
    checkout.change({"math/add": None})
    submit(site, checkout, "Sub")
    submit(site, checkout, "*")
    assert "configured" not in submit(site, checkout).stdout and len(checkout.published()) == 4


def test_no_selection_goes_beyond_the_limit_in_cmake_args_until_that_is_removed(site, checkout):
    checkout.named_as_ops_nn()
    submit(site, checkout, "--soc", SOC)
    limited = {"FARM_CMAKE_ARGS": "-DASCEND_OP_NAME=add;neg"}
    assert "2 of 5" in submit(site, checkout, **limited).stdout and len(checkout.published()) == 5
    assert "limits the tree to add;neg" in submit(site, checkout, "Mul", code=2, **limited).stderr
    checkout.change({"math/sub": None})
    assert "Removed" in submit(site, checkout, **limited).stdout and len(checkout.published()) == 4
    submit(site, checkout)
    assert len(checkout.configured()) == 4


def test_plan_and_explain_change_nothing_and_say_what_a_build_would_prepare(site, checkout):
    fresh = site.farm("plan", "--soc", SOC, "Add", "--json", cwd=checkout.root).json
    assert fresh["prepare"]["unplanned"] == ["Add"] and not checkout.build.exists()
    submit(site, checkout, "--soc", SOC, "Add")
    assert site.farm("plan", "Add", "--json", cwd=checkout.root).json["prepare"] is None
    append(checkout.root / "math/add/op_kernel/add.h", "// edited\n")
    before = contents(checkout.build)
    explained = site.farm("explain", "Add", cwd=checkout.root)
    assert "update 1 copied file" in explained.stderr and "1 of 1 kernel to compile" in explained.stdout
    planned = site.farm("plan", "Add", "Neg", cwd=checkout.root)
    assert "configure it for Add, Neg" in planned.stderr and "kernels of Neg are not known" in planned.stderr
    assert "1 operator, 1 kernel" in planned.stdout and contents(checkout.build) == before


def test_a_pull_request_configures_only_what_it_affects(site, checkout):
    commit(checkout.root)
    git(checkout.root, "switch", "-c", "work")
    checkout.change({"README.md": "Only a document"})
    commit(checkout.root)
    assert "nothing to build" in submit(site, checkout, "--soc", SOC, "--changed").stdout
    assert not checkout.build.exists()
    append(checkout.root / "math/neg/op_kernel/neg.h", "// edited\n")
    checkout.change(operator_files("div") | {"math/mul": None})
    submit(site, checkout, "--soc", SOC, "--changed", "--exclude", "Abs")
    assert checkout.configured() == {"neg", "div"} and checkout.published() == {"Neg", "Div"}
    checkout.change({"math/div": None})
    submit(site, checkout, "--changed")
    assert checkout.published() == {"Neg"}


def test_a_night_takes_no_limited_tree_for_a_whole_one(site, checkout):
    submit(site, checkout, "--soc", SOC)
    checkout.change({ADD_DEFINITION: "OP_ADD(Add) int8"})
    submit(site, checkout, "Add")
    night = write(
        site.folder / "nightly.toml", f'archive = "nights"\n[[tree]]\npath = "ops"\nsocs = ["{SOC}"]\n'
    )
    assert "not configured for Abs, Mul, Neg, Sub" in site.farm("nightly", night, code=1).output
    assert len(checkout.published()) == 5
    prepare(site, checkout)
    site.farm("nightly", night)
