from pathlib import Path

import pytest

from farm.errors import InputError
from farm.nightly.config import load_nightly
from farm.nightly.rounds import rounds_of

CONFIGS = Path(__file__).parents[3] / "configs"
TREE = '[[tree]]\npath = "ops"\nsocs = ["ascend950"]\n'


def load(folder, text):
    (folder / "nightly.toml").write_text(f'archive = "runs"\n{text}', newline="\r\n")
    return load_nightly(folder / "nightly.toml")


def test_the_example_loads_with_paths_relative_to_it():
    nightly = load_nightly(CONFIGS / "nightly.toml")
    assert nightly.archive == str(CONFIGS / "archive")
    assert [(tree.label, tree.folder.parent) for tree in nightly.tree] == [
        ("ops-math", CONFIGS),
        ("transformer", CONFIGS),
    ]
    assert "--soc=ascend950" in rounds_of(nightly.tree[0])[0].expand_command(
        nightly.tree[0].prepare, "ascend950"
    )


def test_only_the_soc_is_substituted_and_arguments_stay_whole(tmp_path):
    (tree,) = load(tmp_path, TREE + 'prepare = ["a b", "--soc={soc} x", "${soc}", "{print}", 8]').tree
    assert rounds_of(tree)[0].expand_command(tree.prepare, "ascend950") == [
        "a b",
        "--soc=ascend950 x",
        "${soc}",
        "{print}",
        "8",
    ]


def test_socs_may_be_spelt_as_on_the_command_line(tmp_path):
    (tree,) = load(tmp_path, '[[tree]]\npath = "ops"\nsocs = "Ascend910B1, ASCEND950"').tree
    assert tree.socs == ["ascend910b", "ascend950"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nothing to build"),
        ("keep = 0\n" + TREE, "keep: Input should be greater"),
        (TREE + 'prepar = ["x"]', "tree 1 prepar: unknown key. Did you mean prepare"),
        (TREE + "keep = 3", "tree 1 keep: unknown key"),
        (TREE + 'prepare = ["x", "{SOC}"]', "{SOC} would not be replaced"),
        ('on_failure = "mail {soc}"\n' + TREE, "cannot have {soc}"),
        (TREE + 'package = "make {socs}"', "{socs} would not be replaced"),
        (TREE + 'command = "make {toolkit}"', "the tree names none"),
        (TREE + 'command = "make"\npackage = "cp"', "both command and package"),
        (TREE.replace('0"', '0", "ascend910b"') + 'command = "make"', "the same for each SOC"),
        (TREE + 'toolkit = "9"\ntoolkits = ["9.1"]', "both toolkit and toolkits"),
        (TREE + 'toolkits = ["9.1", "9.1"]', "lists 9.1 twice"),
        (TREE + 'toolkits = ["/opt/cann"]', "a version or an id"),
        (TREE + "toolkits = [9.10]", "tree 1 toolkits 1"),
        (TREE + 'toolkits = ["9"]\n' + TREE.replace("ops", "ops@9"), "two trees are called ops@9"),
        (TREE + 'package = " "', "names no program"),
        (TREE + 'name = "../算子"', "no slash"),
        (TREE + 'profile = "maths"', "Did you mean math"),
        (TREE + TREE.replace("ops", "./ops/") + 'name = "again"', "has two [[tree]] tables"),
        (TREE + TREE.replace("ops", "fork/ops"), "two trees are called ops"),
        (TREE.replace('"ascend950"', '"ascend950", "Ascend950"'), "lists ascend950 twice"),
        ('jobs = ["a/jobs.toml", "b/jobs.toml"]', "two job files are called jobs"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(InputError) as refusal:
        load(tmp_path, text)
    assert message in str(refusal.value)
    assert str(tmp_path / "nightly.toml") in str(refusal.value)
