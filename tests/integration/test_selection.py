"""What people type to select operators and kernels, and what `--changed` selects."""

import json
import os
import random
import re
import shutil

import pytest

from farm.cann.inputs.sources import SourceScanner
from farm.cann.plan.plan import plan_builds
from farm.cann.tree import find_tree
from farm.simulator.tree_files import entry
from farm.store.snapshot import Snapshot
from tests.checkouts import (
    ABS_CONFIG,
    CONFIG,
    SOC,
    commit,
    edit_at_random,
    operator_files,
    options,
    submit,
)
from tests.harness import git
from tests.trees import contents
from tests.unit.cann_trees import append, write

EVERY = {"Add", "Gelu", "Relu", "MatMul", "ReduceSum"}
HOST_HEADERS = ["math/add/op_host/data.h", "math/sub/op_kernel/data.h", "common/inc/op_host/data.h"]
ELEMENTWISE = {"Add", "Gelu", "Relu"}


def planned(site, tree, *words, **more):
    return {
        row["type"] for row in site.farm("plan", "--tree", tree, *words, "--json", **more).json["operators"]
    }


def reasons(site, tree, *words):
    found = site.farm("plan", "--tree", tree, "--json", "--changed", *words).json
    assert {row["type"] for row in found["operators"]} == {
        row["type"] for row in found["changed"]["operators"]
    }
    return {row["type"]: row["why"] for row in found["changed"]["operators"]}


def test_operators_are_taken_as_people_type_them(site, demo):
    wide = "add\N{FULLWIDTH COMMA}mat_mul\N{IDEOGRAPHIC COMMA}\N{IDEOGRAPHIC SPACE}"
    for words in (
        ["Add", "MatMul"],
        [wide],
        ["--ops", wide],
        ["math/add/", "--ops=Mat*"],
        ["math/*", "matmul/", "--exclude=math/reduce_sum"],
        ["--exclude", "*elu,Red*"],
    ):
        assert planned(site, demo.tree, *words) == {"Add", "MatMul"}, words
    built = site.farm(
        "submit", "Relu", "--simulate", "--tree=~/demo", "--soc=ascend950", "--json", HOME=site.folder
    )
    assert [target["name"] for target in built.json["targets"]] == ["Relu"]
    explained = site.farm(
        "explain", *demo.flags, "*elu", "--exclude", "Relu", "--kernels", "*FLOAT16*", "--json"
    )
    assert [row["kernel"][:12] for row in explained.json["kernels"]] == ["Gelu_float16"] * 2
    assert "Did you mean Relu" in site.farm("plan", "--tree", demo.tree, "--exclude", "Rellu").stderr
    refusals = {
        "it is empty": [""],
        "matches 'wrong/add'": ["wrong/add"],
        "leaves no operator": ["Add", "--exclude", "add"],
        "Did you mean '*int32*'": ["--kernels", "int32"],
        "leave out --kernels": ["--kernels", "*", "--emit-cmds", "lists"],
    }
    for message, words in refusals.items():
        assert message in site.farm("plan", "--tree", demo.tree, *words, code=2).stderr
    assert "leave out the operators" in site.farm("submit", "Add", "--commands", ".", code=2).stderr


def test_a_part_of_an_operator_is_cached_but_never_published(site, demo):
    site.farm("submit", *demo.flags, "Add", "Relu")
    before = contents(demo.root)
    for name in ("add/add.h", "relu/relu.h", "gelu/gelu.h"):
        demo.edit(name, "// edited")
    part = site.farm("submit", *demo.flags, "--kernels", "Add_int*,Gelu_float16*,Relu*", "--json").json
    deliveries = {target["name"]: target["delivery"] for target in part["targets"]}
    assert deliveries == {"Add": "kept_previous", "Gelu": "missing", "Relu": "published"}
    assert part["counts"]["built"] == 6 and "Add (2 of 4)" in part["warnings"][0]
    after = contents(demo.root)
    assert after.keys() == before.keys() and all(
        after[name] == before[name] for name in after if "add" in name
    )
    rest = site.farm("submit", *demo.flags, "--exclude", "Relu,MatMul,ReduceSum", "--json").json
    assert (rest["counts"]["cached"], rest["counts"]["built"]) == (4, 4)
    assert contents(demo.root).keys() > before.keys()


def test_a_dtype_selects_kernels_by_their_tensors_and_output_publishes_the_part_as_partial(site, demo):
    part = ["submit", *demo.flags, "Add", "MatMul", "--output", root := site.folder / "try", "--json"]
    assert "They have bfloat16, float16" in site.farm(*part, "--dtype", "int8", code=2).stderr
    built = site.farm(*part, "--dtype", "FP16,bf16").json
    assert built["counts"]["built"] == 3 and "Add, MatMul are only a part" in built["warnings"][0]
    index = json.loads((root / "config/ascend910b/binary_info_config.json").read_text())
    assert {name: len(entry["binaryList"]) for name, entry in index.items()} == {"Add": 1, "MatMul": 2}
    assert (root / "PARTIAL.txt").read_text().endswith("\nAdd\nMatMul\n") and not demo.root.exists()
    assert not site.farm(*part).json["warnings"] and not (root / "PARTIAL.txt").exists()
    demo.edit("add/add.h", "#error a mistake")
    failed = site.farm(*part, "--dtype", "int32", code=1)
    assert failed.json["failures"][0]["dtypes"] == ["int32"] and "_performance [int32] (" in failed.stderr


def test_changed_builds_what_a_branch_can_affect_and_says_why(site, demo):
    tree = demo.tree
    assert "needs a git checkout" in site.farm("plan", "--tree", tree, "--changed", code=2).stderr
    commit(tree)
    (
        write(tree / "README.md", "new"),
        write(tree / "notes.txt", "new"),
        write(tree / "math/add/tests/a.cpp", ""),
    )
    nothing = site.farm("submit", "--tree", tree, "--changed", "--json", "--junit", "junit.xml")
    assert "can affect none" in nothing.stderr and nothing.json["counts"]["total"] == 0
    assert (
        "nothing to build" in (site.folder / "junit.xml").read_text() and not (tree / "build/binary").exists()
    )

    git(tree, "switch", "-c", "work")
    append(tree / "math/reduce_sum/op_kernel/reduce_sum.h", "// committed\n")
    commit(tree)
    git(tree, "switch", "main")
    append(tree / "matmul/mat_mul/op_kernel/mat_mul.h", "// somebody else's\n")
    commit(tree)
    git(tree, "switch", "work")
    append(tree / "math/common/op_kernel/elementwise.h", "// not committed\n")
    assert reasons(site, tree) == {
        "ReduceSum": "math/reduce_sum/op_kernel/reduce_sum.h changed",
        **dict.fromkeys(ELEMENTWISE, "math/common/op_kernel/elementwise.h changed"),
    }
    assert (
        "differs from its original"
        in site.farm("submit", *demo.flags, "--no-prepare", "--changed", code=2).stderr
    )
    build = site.farm("submit", *demo.flags, "--exclude", "Gelu", "--changed", "HEAD", "--json")
    assert {target["name"] for target in build.json["targets"]} == {"Add", "Relu"}
    assert "Add, Relu: math/common/op_kernel/elementwise.h changed." in build.stderr
    git(tree, "checkout", ".")
    undone = site.farm("submit", *demo.flags, "--changed", "HEAD").stderr
    assert (
        "uncommitted changes" in undone
        and f"Add, Relu: {demo.root} has kernels from other sources." in undone
    )
    git(site.folder, "clone", tree, "clone")
    site.farm("prepare", "--tree", "clone")
    assert set(reasons(site, site.folder / "clone")) == {"ReduceSum"}

    assert "knows no commit 'Add'" in site.farm("plan", "--tree", tree, "--changed", "Add", code=2).stderr
    git(tree, "branch", "-m", "main", "trunk")
    assert set(found := reasons(site, tree)) == EVERY and "no main branch" in found["Add"]


def test_a_repro_folder_within_the_tree_is_no_change(site, demo):
    commit(demo.tree)
    site.farm("submit", *demo.flags, "Add")
    site.farm("repro", "mine", "Add_float16_high_performance", "repro", cwd=demo.tree)
    assert reasons(site, demo.tree) == {}


def test_changed_sees_a_tree_that_lies_deeper_in_a_checkout_that_ignores_nothing(site, demo):
    (deeper := site.folder / "repository/ops").parent.mkdir()
    demo.tree.rename(deeper)
    (deeper / ".gitignore").unlink()
    git(deeper.parent, "init")
    git(deeper.parent, "add", "--all", "--", ".", ":!ops/build")
    git(deeper.parent, "commit", "-m", "first")
    write(deeper / "math/add/op_kernel/elementwise.h", "// hides the shared one\n")
    write(deeper.parent / "other/thing.txt", "")
    assert set(reasons(site, deeper)) == {"Add"}
    append(deeper / "scripts/kernel/binary_config/all_ops_impl_mode.ini", "Relu=high_precision\n")
    assert set(reasons(site, deeper)) == EVERY


@pytest.fixture
def checkout(checkout):
    checkout.change(operator_files("sub", "../inc/a.h", "b.h") | operator_files("neg", "../abs/abs.h"))
    return checkout


def test_tiling_key_leaves_out_the_kernels_that_lack_it_and_publishes_only_to_output(site, checkout, toolkit):
    # Only the int32 kernel has the key 7, and none has the key 8.
    toolkit.control({"match": "int32", "keys": 8}, {"match": ".", "keys": 1})
    checkout.change({"math/add/op_host/add_def.cpp": "OP_ADD(Add) float16 int32"})
    add = ["--soc", SOC, "Add", "--json", "--tiling-key"]
    assert "not published" in submit(site, checkout, *add, "7").json["warnings"][0] and not checkout.kernels()
    submit(site, checkout, *add, "7", "--output", part := site.folder / "part")
    assert [path.stem for path in part.glob("*/add/*.o")] == ["Add_int32_high_performance"]
    assert len(json.loads((part / f"config/{SOC}/add.json").read_text())["binList"]) == 1
    assert (part / "PARTIAL.txt").exists()
    assert "has a tiling key that" in submit(site, checkout, *add, "8", code=1).json["failures"][0]["message"]


def test_host_code_selects_who_owns_or_names_it_and_doubt_selects_all(site, checkout):
    struct = "BEGIN_TILING_DATA_DEF(Block)\n"
    checkout.change(
        {
            "math/sub/op_host/sub_tiling.cpp": '#include "add/op_kernel/shapes.h"\n#include "shared.h"\n',
            "math/add/op_kernel/shapes.h": "",
            "common/inc/op_host/shared.h": "",
            "math/neg/op_host/neg_tiling.cpp": "REGISTER_TILING_DATA_CLASS(Abs_100, Data)\n",
            "math/add/op_host/add_tiling.cpp": '#include "blocks.h"\n',
            "math/abs/op_host/abs_tiling.cpp": '#include "blocks.h"\n',
            "math/add/op_host/blocks.h": struct,
            "math/abs/op_host/blocks.h": struct,
            "math/abs/op_host/unused.h": struct,
            "version.info": "1",
        }
    )
    commit(checkout.root)
    site.farm("prepare", "--soc", SOC, cwd=checkout.root)
    everything = {"Add", "Abs", "Sub", "Neg"}
    cases = {
        "math/sub/op_host/sub_tiling.cpp": {"Sub"},
        "math/abs/op_host/unused.h": set(),
        "math/add/op_kernel/shapes.h": {"Sub"},
        "common/inc/op_host/shared.h": {"Sub"},
        "math/neg/op_host/neg_tiling.cpp": {"Neg", "Abs"},
        "math/add/op_host/blocks.h": {"Add", "Abs"},
        f"{ABS_CONFIG}/abs_simplified_key.ini": {"Abs"},
        "math/abs/op_host/config/ascend910b/abs_simplified_key.ini": set(),
        "math/abs/op_api/abs.cpp": set(),
        "common/src/shared.cpp": everything,
        "version.info": everything,
        "cmake/third_party/opbase.cmake": everything,
        "common/notes.txt": set(),
        "scripts/ci/check.sh": set(),
        "farm.toml": everything,
    }
    for path, expected in cases.items():
        checkout.change({path: "\n"})
        assert set(reasons(site, checkout.root)) == expected, path
        git(checkout.root, "stash", "--include-untracked")
    entries = [
        *options(ascend950="-DNEW_CHIP", ascend910b="-DOLD_CHIP"),
        {"name": "Mul", "compute_units": []},
    ]
    checkout.change(operator_files("mul") | {"math/mul/CMakeLists.txt": "", CONFIG: entries})
    for words in ([], ["--exclude", "Abs"], ["*u*"]):
        assert (
            "Prepare the tree again"
            in site.farm("submit", "--no-prepare", *words, "--changed", cwd=checkout.root, code=2).stderr
        )
    built = site.farm("submit", "--json", "--changed", cwd=checkout.root).json
    assert [target["name"] for target in built["targets"]] == ["Mul"]


def test_a_link_to_a_folder_and_a_submodule_select_all(site, demo):
    (demo.tree / "math/add/op_kernel/arch").symlink_to(".")
    commit(write(demo.tree / "math/more/file", "").parent)
    commit(demo.tree)
    site.farm("prepare", "--tree", demo.tree)
    assert not reasons(site, demo.tree)
    append(demo.tree / "math/more/file", "edited")
    assert set(reasons(site, demo.tree)) == EVERY
    commit(demo.tree / "math/more"), commit(demo.tree)
    (demo.tree / "math/add/op_kernel/arch").unlink()
    assert set(reasons(site, demo.tree)) == EVERY


def edit_anything_at_random(checkout, chance):
    edits = [
        {"math/add/op_host/add_def.cpp": f"OP_ADD(Add) float16 {chance.choice(['int32', 'int64'])}"},
        {
            f"{ABS_CONFIG}/abs_binary.json": {
                "op_type": "Abs",
                "op_list": [entry(f"Abs_{chance.randrange(9)}")],
            }
        },
        {f"{ABS_CONFIG}/abs_simplified_key.ini": f"[Abs]\ndefault={chance.randrange(2)}\n"},
        {CONFIG: options(ascend950=f"-DN={chance.random()}")},
        {f"math/sub/op_kernel/{chance.choice('ab')}.h": f"// {chance.random()}"},
    ]
    checkout.change(chance.choice(edits)) if chance.random() < 0.3 else edit_at_random(checkout, chance)


def edit_host_code_at_random(checkout, chance):
    """A tiling file registers any operator's struct, and takes its fields from any header."""
    header, field = chance.choice(HOST_HEADERS), f"FIELD({chance.randrange(999)})\n"
    inner = "".join(f'#include "{one}"\n' for one in HOST_HEADERS[HOST_HEADERS.index(header) + 1 :][:1])
    registered = (
        f'#include "{header}"\nREGISTER_TILING_DATA_CLASS({chance.choice(["Add", "Abs", "Neg"])}, Data)\n'
    )
    tiling = "math/{0}/op_host/{0}_tiling.cpp".format(chance.choice(["add", "abs", "neg", "sub"]))
    checkout.change(
        chance.choice(
            [{header: field}, {header: field + inner}, {tiling: registered}, {tiling: registered + field}]
        )
    )


def structs(checkout, op_type):
    """What the real compiler would take from the tiling library."""

    def expanded(path):
        text = path.read_text() if path.exists() else ""
        return re.sub(r'#include "(.*)"', lambda found: expanded(checkout.root / found[1]), text)

    texts = map(expanded, sorted(checkout.root.glob("math/*/op_host/*_tiling.cpp")))
    return [text for text in texts if f"CLASS({op_type}," in text]


def actions(site, checkout):
    """What decides each kernel's bytes."""
    site.farm("prepare", "--soc", SOC, cwd=checkout.root)
    (plan,) = plan_builds(tree := find_tree(checkout.root), [], [])
    scanner = SourceScanner(tree, Snapshot())
    return {
        one.type: (one.kernels, scanner.sources(one.script), structs(checkout, one.type))
        for one in plan.operators
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("EDIT_SEEDS", 1))))
def test_after_random_edits_changed_leaves_out_no_operator_whose_kernels_change(site, checkout, seed):
    chance, spared = random.Random(seed), 0
    checkout.change(dict.fromkeys(HOST_HEADERS, ""))
    for _ in range(30):
        edit_host_code_at_random(checkout, chance)
    before = actions(site, checkout)
    # Host code has rounds of its own, since another edit could select the same operators.
    for edit in [edit_anything_at_random, edit_host_code_at_random] * 5:
        commit(checkout.root)
        for _ in range(chance.randint(1, 3)):
            edit(checkout, chance)
            if chance.random() < 0.3:
                git(checkout.root, "add", "--all")
        found = site.farm("plan", "--json", "--changed", "HEAD", cwd=checkout.root).json["changed"]
        unprepared = {row["type"] for row in found["operators"]}
        after = actions(site, checkout)
        selected = planned(site, checkout.root, "--changed", "HEAD")
        different = {name for name in after if after[name] != before.get(name)}
        assert different <= selected and different <= unprepared
        before, spared = after, spared + len(after.keys() - selected)
    assert spared


def test_changed_in_a_shallow_clone_selects_more_and_never_less(site, demo):
    commit(demo.tree)
    git(demo.tree, "switch", "-c", "work")
    append(demo.tree / "math/reduce_sum/op_kernel/reduce_sum.h", "// the pull request's\n")
    commit(demo.tree)
    git(demo.tree, "switch", "main")
    append(demo.tree / "matmul/mat_mul/op_kernel/mat_mul.h", "// somebody else's\n")
    commit(demo.tree)
    git(site.folder, "clone", "--depth=1", "--branch=work", demo.tree.as_uri(), clone := site.folder / "ci")
    shutil.copytree(demo.tree / "build", clone / "build", symlinks=True)
    assert reasons(site, clone).keys() == EVERY
    git(clone, "fetch", "--depth=1", "origin", "main")
    assert reasons(site, clone, "FETCH_HEAD").keys() == {"ReduceSum", "MatMul"}
    git(clone, "fetch", "--unshallow", "origin", "main", "work")
    assert reasons(site, clone, "FETCH_HEAD").keys() == {"ReduceSum"}
