"""The ways in which git, or the state of an output root, could hide a change from `--changed`."""

import pytest

from farm.simulator.tree_files import entry
from tests.checkouts import ABS_CONFIG, ADD_TILING, OPBASE_HEADER, SOC, commit, submit
from tests.harness import git
from tests.marks import slow_cases
from tests.unit.cann_trees import append, write

RELU = "activation/relu/op_kernel/relu.h"


def selected(site, tree, *words, **env):
    found = site.farm("plan", "--tree", tree, "--soc", SOC, "--json", "--changed", *words, **env)
    return {row["type"] for row in found.json["changed"]["operators"]}, found.stderr


def test_an_edit_that_was_built_and_undone_is_built_again(site, checkout):
    commit(checkout.root)
    submit(site, checkout, "--soc", SOC)
    before = checkout.kernels()
    edits = {
        f"{ABS_CONFIG}/abs_binary.json": {"op_type": "Abs", "op_list": [entry("Abs_other")]},
        ADD_TILING: "REGISTER_TILING_DATA_CLASS(Add, Other)\n",
    }
    for path, text in edits.items():
        checkout.change({path: text})
        submit(site, checkout, "--changed")
        assert checkout.kernels() != before
        git(checkout.root, "checkout", ".")
        assert len(submit(site, checkout, "--changed", "--json").json["targets"]) == 1
        assert checkout.kernels() == before
    submit(site, checkout, "Add", "--oom")
    assert selected(site, checkout.root)[0] == {"Add"}
    assert selected(site, checkout.root, "--dtype", "int4")[0] == set()
    assert selected(site, checkout.root, FARM_CMAKE_ARGS="-DHOST_FLAGS=-DFOO")[0] == {"Add", "Abs"}
    checkout.change({f"{ABS_CONFIG}/abs_binary.json": {"op_type": "Abs", "op_list": []}})
    submit(site, checkout, "--changed")
    assert checkout.published() == {"Add"}


@pytest.mark.parametrize("first", ["prepare", *slow_cases("submit")])
def test_farms_records_show_an_edit_of_opbase_and_a_commit_on_main(site, checkout, first):
    write(checkout.root / ".gitignore", "/third_party/\n")
    commit(checkout.root)
    site.farm(first, "--soc", SOC, cwd=checkout.root)
    assert selected(site, checkout.root)[0] == set()
    checkout.change({OPBASE_HEADER: "// edited"})
    assert selected(site, checkout.root)[0] == {"Add"}
    append(checkout.root / "math/abs/op_host/abs_tiling.cpp", "// edited\n")
    commit(checkout.root), commit(checkout.root)
    site.farm("prepare", cwd=checkout.root)
    submit(site, checkout, "--changed")
    assert checkout.published() == {"Add", "Abs"} and selected(site, checkout.root)[0] == set()


def test_a_branch_is_never_its_own_base_and_an_empty_comparison_warns(site, demo):
    commit(demo.tree)
    assert "warning: --changed found no difference" in selected(site, demo.tree)[1]
    git(demo.tree, "switch", "-c", "work")
    append(demo.tree / RELU, "// edited\n")
    commit(demo.tree)
    git(site.folder, "clone", "--single-branch", demo.tree, "branch-only")
    site.farm("prepare", "--tree", "branch-only")
    assert len(selected(site, site.folder / "branch-only")[0]) == 5
    git(demo.tree, "switch", "main")
    git(demo.tree, "merge", "--no-ff", "-m", "merged", "work")
    git(site.folder, "clone", demo.tree, "merged")
    git(site.folder, "clone", "--depth=1", demo.tree.as_uri(), "shallow")
    for clone in ("merged", "shallow"):
        site.farm("prepare", "--tree", clone)
    write(site.folder / "merged/README.md", "")
    git(site.folder / "merged", "add", "README.md")
    for words in ([], ["origin/main"]):
        types, said = selected(site, site.folder / "merged", *words)
        assert types == {"Relu"} and "compares with its parent" in said
        git(site.folder / "merged", "switch", "--detach")
    assert len(selected(site, site.folder / "shallow")[0]) == 5


@pytest.mark.parametrize(
    "way", ["assume-unchanged", "ignored", "variables", *slow_cases("skip-worktree", "tag", "replace")]
)
def test_gits_own_settings_hide_no_change(site, demo, way):
    commit(tree := demo.tree)
    git(tree, "switch", "-c", "work")
    append(tree / RELU, "// edited\n")
    env = {}
    if way in ("assume-unchanged", "skip-worktree"):
        git(tree, "update-index", f"--{way}", RELU)
    elif way == "ignored":
        git(tree, "checkout", ".")
        append(tree / ".git/info/exclude", "local.h\n")
        write((tree / RELU).with_name("local.h"), "")
    elif way == "variables":
        commit(other := write(site.folder / "other/file", "").parent)
        env = {"GIT_DIR": other / ".git", "GIT_WORK_TREE": other, "GIT_INDEX_FILE": other / ".git/index"}
    else:
        commit(tree)
        git(tree, *(["tag", "main"] if way == "tag" else ["replace", "main", "work"]))
    assert selected(site, tree, **env)[0] == {"Relu"}
