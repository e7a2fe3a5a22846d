"""Which commits a night marks for its failures."""

import json
import random
import re
import subprocess

import pytest

from farm.cann.prepare.state import TreeState
from farm.cann.tree import open_tree
from farm.nightly.causes import Causes, Failure
from farm.nightly.commits import commits_between
from farm.system.git import commit_of
from tests.checkouts import ABS_CONFIG, SOC, Checkout, commit, operator_files
from tests.harness import FARM, commit_all, git
from tests.marks import slow_cases
from tests.nights import night, small_tree, write_nightly
from tests.toolkit import Toolkit
from tests.unit.cann_trees import append

OPERATORS = ("add", "abs", "mul")


def marks(summary, key="touches"):
    return {one["subject"]: one[key] for one in summary["commits"] if one[key]}


def commit_edit(tree, subject, path, line="// edited"):
    append(tree / path, f"{line}\n") if (tree / path).exists() else (tree / path).write_text(line)
    commit_all(tree, subject)


@pytest.fixture
def ops(site):
    tree = small_tree(site.folder / "ops").tree
    commit(tree)
    write_nightly(site.folder, {"path": "ops", "socs": [SOC], "prepare": [FARM, "prepare", "--soc={soc}"]})
    return tree


def test_a_renamed_header_and_a_broken_binary_json_are_marked_and_a_readme_is_not(site):
    toolkit = Toolkit(site.folder / "cann", preprocessor=["g++", "-E", "-P"]).source(site)
    toolkit.install("9.1.0", "float16")
    checkout = Checkout(site.folder / "ops")
    checkout.change({"math/add/op_kernel/add.cpp": '// simulate: keys=1\n#include "../inc/util.h"\n'})
    commit(tree := checkout.root)
    write_nightly(site.folder, {"path": "ops", "socs": [SOC], "prepare": [FARM, "prepare", "--soc={soc}"]})
    site.farm("nightly", "nightly.toml")

    git(tree, "mv", "common/inc/op_kernel/util.h", "common/inc/op_kernel/tools.h")
    commit_all(tree, "Rename")
    commit_edit(tree, "Explain", "math/add/README.md")
    commit_edit(tree, "Tune Abs", "math/abs/op_kernel/abs.h")
    said = site.farm("nightly", "nightly.toml", code=1).stdout
    assert re.findall(r" (\w+) \(t\), which (.*)", said) == [("Rename", "can have broken Add")]

    commit_edit(tree, "Break the JSON", f"{ABS_CONFIG}/abs_binary.json", "}")
    commit_edit(tree, "Explain Abs", "math/abs/README.md")
    commit_edit(tree, "Tune Add's host", "math/add/op_host/add_tiling.cpp")
    summary = site.farm("nightly", "nightly.toml", "--json", code=1).json
    assert marks(summary) == {"Rename": ["Add"], "Break the JSON": [f"prepare ops:{SOC}"]}


def test_each_red_night_keeps_its_own_culprit_although_none_was_green(site, ops):
    write_nightly(
        site.folder, {"path": "ops", "socs": [SOC], "prepare": f"{FARM} prepare", "package": "false"}
    )
    night(site, code=1)
    commit_edit(ops, "Explain", "README.md")
    summary, run = night(site, code=1)
    assert [one["subject"] for one in summary["commits"]] == ["Explain"]
    assert "None since" not in (run / "summary.txt").read_text()

    relu = next(ops.glob("*/relu")).relative_to(ops) / "op_kernel/relu.cpp"
    commit_edit(ops, "Break Add", "math/add/op_kernel/add.h", "#error add")
    commit_edit(ops, "Tune Relu", relu)
    assert marks(night(site, code=1)[0]) == {"Break Add": ["Add"]}

    commit_edit(ops, "Break Relu", relu, "#error relu")
    commit_edit(ops, "Try Add", "math/add/op_kernel/add.h")
    summary, _ = night(site, code=1)
    assert marks(summary) == {"Break Add": ["Add"], "Break Relu": ["Relu"]}
    assert marks(summary, "touches_later") == {"Try Add": ["Add"]}

    git(ops, "checkout", "HEAD~4", "--", "math/add")
    commit_all(ops, "Mend Add")
    summary, _ = night(site, code=1)
    assert marks(summary) == {"Break Relu": ["Relu"]} and not marks(summary, "touches_later")


def test_uncommitted_edits_are_named(site, ops):
    night(site)
    commit_edit(ops, "Explain", "README.md")
    append(ops / "math/add/op_kernel/add.h", "#error mine\n")
    summary, run = night(site, code=1)
    assert summary["uncommitted"] == [
        {"tree": "ops", "files": ["math/add/op_kernel/add.h"], "touches": ["Add"]}
    ]
    assert "ops: math/add/op_kernel/add.h, which can have broken Add" in (run / "summary.txt").read_text()
    assert not marks(summary)
    commit_all(ops, "Commit the edit")
    assert marks(night(site, code=1)[0]) == {"Commit the edit": ["Add"]}


def test_a_merge_that_adds_a_fault_of_its_own_is_marked_in_a_tree_below_the_top(site):
    top = (tree := small_tree(site.folder / "all/ops").tree).parent
    commit(top)
    write_nightly(site.folder, {"path": "all/ops", "socs": [SOC], "prepare": f"{FARM} prepare"})
    night(site)
    git(top, "checkout", "--quiet", "-b", "side")
    commit_edit(top, "Explain", "README.md")
    git(top, "checkout", "--quiet", "main")
    git(top, "merge", "--no-commit", "--no-ff", "side")
    append(tree / "math/add/op_kernel/add.h", "#error add\n")
    commit_all(top, "Merge")
    assert marks(night(site, code=1)[0]) == {"Merge": ["Add"]}


def test_a_merge_that_brings_back_an_old_fault_is_marked(site, ops):
    commit_edit(ops, "Break Add", header := "math/add/op_kernel/add.h", "#error add")
    git(ops, "branch", "side")
    git(ops, "revert", "--no-edit", "HEAD")
    night(site)
    git(ops, "checkout", "--quiet", "side")
    commit_edit(ops, "Explain", "README.md")
    git(ops, "checkout", "--quiet", "main")
    git(ops, "merge", "--no-commit", "--no-ff", "side")
    git(ops, "checkout", "side", "--", header)
    commit_all(ops, "Merge")
    assert marks(night(site, code=1)[0]) == {"Merge": ["Add"]}


@pytest.mark.parametrize("depth", [1, 2])
def test_a_shallow_clone_blames_only_what_it_can_see_until_its_history_is_fetched(site, ops, depth):
    git(site.folder, "clone", "--quiet", ops, origin := site.folder / "origin")
    night(site)
    commit_edit(origin, "Break Add", "math/add/op_kernel/add.h", "#error add")
    commit_edit(origin, "Explain", "README.md")
    commit_edit(origin, "Tune Add", "math/add/op_kernel/add.h")
    git(ops, "fetch", "--quiet", f"--depth={depth}", f"file://{origin}", "main")
    git(ops, "reset", "--hard", "FETCH_HEAD")
    summary, run = night(site, code=1)
    assert list(marks(summary)) == ["Tune Add"] * (depth - 1)
    assert "git fetch --unshallow" in summary["unknown_commits"][0]["cause"]
    assert "ops: git's history does not reach back" in (run / "summary.txt").read_text()

    git(ops, "fetch", "--quiet", "--unshallow", f"file://{origin}", "main")
    summary, _ = night(site, code=1)
    assert marks(summary) == {"Break Add": ["Add"], "Tune Add": ["Add"]} and not summary["unknown_commits"]

    (ops / ".git/HEAD").unlink()
    assert "not a git repository" in night(site, code=1)[0]["unknown_commits"][0]["cause"]


def test_a_projects_build_script_is_marked_and_its_other_files_only_if_nothing_else_is(tmp_path):
    files = ["build.sh", "app/serve.py", "math/add/op_kernel/add.h", "math/abs/op_kernel/abs.h"]
    (root := Checkout(tmp_path / "ops").root).joinpath("app").mkdir()
    for path in files[:2]:
        (root / path).touch()
    commit(root)
    old = commit_of(root)
    for path in files:
        commit_edit(root, path, path)

    def marked(failure, count):
        commits = commits_between(root, old, commit_of(root)).commits[:count]
        state = TreeState(open_tree(root), tmp_path / "home")
        causes = Causes(state, {one.subject: one.changes() for one in commits}, is_operator_tree=False)
        return set(causes.of(failure, must_find_one=True))

    assert marked(Failure(SOC, "Add"), 4) == {"build.sh", files[2]}
    assert marked(Failure(SOC, "Mul"), 4) == {"build.sh"}
    assert marked(Failure(SOC, "Mul"), 3) == set(files[1:])
    assert marked(Failure(SOC, text="It exited with 1."), 4) == set(files)


def is_broken(root, name):
    """By the preprocessor's own word. It sees the folders as cmake's copies are laid out."""
    own = root / "math" / name
    places = [f"-I{own}/op_kernel", f"-I{root}/common/inc/op_kernel"]
    try:
        for path in own.glob("op_host/config/*/*.json"):
            json.loads(path.read_text())
    except ValueError:
        return True
    return subprocess.run(["cpp", *places, *own.glob("op_kernel/*.cpp")], capture_output=True).returncode != 0


def change_at_random(root, chance, number):
    """Returns the operators that it is certain to leave alone."""
    name = chance.choice(OPERATORS)
    own, shared = root / f"math/{name}/op_kernel", root / "common/inc/op_kernel"
    (folder := chance.choice([own, shared])).mkdir(parents=True, exist_ok=True)
    header = chance.choice(sorted(folder.glob("*.h")) or [folder / f"new{number}.h"])
    kind = chance.choice(
        ["readme", "comment", "include", "include", "error", "rename", "delete", "json", "mend"]
    )
    if kind == "readme":
        (chance.choice([own, own.parent, root]) / "README.md").write_text(str(number))
        return OPERATORS
    if kind == "include":
        (folder / f"new{number}.h").write_text(f"// {number}\n")
        append(chance.choice([own / f"{name}.cpp", *sorted(own.glob("*.h"))]), f'#include "new{number}.h"\n')
    elif kind == "json":
        append(root / ABS_CONFIG / "abs_binary.json", "}")
        return ("add", "mul")
    elif kind == "mend":
        git(root, "checkout", "start", "--", own.parent)
    elif kind in ("comment", "error") or not header.exists():
        header.touch()
        append(header, "#error no\n" if kind == "error" else f"// {number}\n")
    else:
        header.rename(folder / f"moved{number}.h") if kind == "rename" else header.unlink()
    return [other for other in OPERATORS if other != name] if folder == own else []


@pytest.mark.parametrize("seed", [*range(4), *slow_cases(*range(4, 40))])
def test_the_commit_that_broke_an_operator_is_always_marked(tmp_path, seed):
    chance, checkout = random.Random(seed), Checkout(root := tmp_path / "ops")
    for name in OPERATORS:
        checkout.change(operator_files(name, *["util.h"] * (name != "mul")))
    commit(root)
    git(root, "tag", "start")
    old, breakers, spared, checked = commit_of(root), {}, {}, 0
    for number in range(14):
        is_merged = chance.random() < 0.2
        git(root, "checkout", "--quiet", "-B", "side" if is_merged else "main")
        left_alone = change_at_random(root, chance, number)
        commit_all(root, f"Change {number}")
        spared[new := commit_of(root)] = left_alone
        if is_merged:
            git(root, "checkout", "--quiet", "main")
            git(root, "merge", "--quiet", "--no-ff", "--no-edit", "side")
        breakers = {name: breakers.get(name, new) for name in OPERATORS if is_broken(root, name)}
        commits, doubt, _ = commits_between(root, old, commit_of(root))
        state = TreeState(open_tree(root), tmp_path / "home")
        causes = Causes(state, {one.id: one.changes() for one in commits}, is_operator_tree=True)
        for name, breaker in breakers.items():
            marked = causes.of(Failure(SOC, name.title()), must_find_one=True)
            assert breaker in marked and not doubt, (name, number)
            assert not [one for one in marked if name in spared.get(one, OPERATORS)]
            checked += 1
    assert checked
