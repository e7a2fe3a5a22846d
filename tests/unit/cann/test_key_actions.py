"""What the cache entry of a tiling key depends on, and what it does not."""

import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from farm.action import Action, File, Inputs, digest_of
from farm.cann.compiler.makefile import KeyRecipe, OtherShape
from farm.cann.key_actions import HostPaths, KeyBatch, changed_variables, key_batch

SOURCE, SCRIPT = "build/tbe/ascendc/op/op.cpp", "build/tbe/dynamic/op.py"
USUAL = {
    "source": "int x;",
    "header": "struct S {};",
    "nested": "// nested",
    "option": "-DX=1",
    "toolkit": "9-a",
    "variable": "1",
    "script": "pass",
    "library": "one",
    "entry": "{}",
    "salt": "",
}


def host(folder):
    home = f"{folder}/cann"
    toolkit = SimpleNamespace(
        home=Path(home),
        host_headers=[f"{folder}/gcc/include/cstdint"],
        real_homes=(home,),
        programs={"bisheng": f"{home}/bin/bisheng"},
    )
    return folder / "sandbox", home, HostPaths(f"{folder}/sandbox", toolkit)


def batch_in(folder, *words, **changes):
    given, (root, home, paths) = USUAL | changes, host(folder)
    files = {SOURCE: given["source"], SCRIPT: given["script"]}
    generated = {
        "work/m/k.cpp": f'#include "{root}/build/tbe/dynamic/../ascendc/op/op.cpp"\n#include "nested.h"\n',
        "work/m/nested.h": given["nested"],
        "work/m/data.h": given["header"],
    }
    for name, text in (files | generated).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    inputs = Inputs(files={name: File(digest=digest_of(text.encode())) for name, text in files.items()})
    kernel = Action(
        kind="compile",
        name="K",
        args=("asc_opc",),
        inputs=digest_of(inputs.encode()),
        texts={"entry.json": given["entry"]},
        watched={"lib.so": digest_of(given["library"].encode())},
        cwd="work",
        toolkit=given["toolkit"],
    )
    start = [
        f"{home}/bin/bisheng",
        "-c",
        f"-I{home}/include",
        f"{root}/work/m/k.cpp",
        given["option"],
        *words,
    ]
    recipes = [
        KeyRecipe(str(key), [[*start, "-include", f"{root}/work/m/data.h", "-o", f"{root}/work/m/{key}.o"]])
        for key in range(12)
    ]
    return key_batch(kernel, inputs, recipes, {"V": given["variable"]}, paths, root, given["salt"]), recipes


def entries(folder, **changes):
    return [entry for entry, _ in batch_in(folder, **changes)[0].recipes]


@pytest.mark.parametrize("what", USUAL)
def test_an_entry_changes_with_all_that_a_key_reads_and_with_nothing_else(tmp_path, what):
    before, after = entries(tmp_path), entries(tmp_path, **{what: f"{USUAL[what]}2"})
    assert len(set(before)) == 12
    assert before == after if what in ("script", "library", "entry") else set(before).isdisjoint(after)


@pytest.mark.parametrize("seed", range(10))
def test_a_batch_is_the_same_on_every_host_and_comes_back_in_that_hosts_paths(tmp_path, seed):
    chance = random.Random(seed)
    here, there = (tmp_path / "".join(chance.choices("ab.-_+1", k=chance.randint(3, 9))) for _ in range(2))
    (sent, _), (own, recipes) = batch_in(here), batch_in(there)
    assert sent.encode() == own.encode() and str(tmp_path).encode() not in sent.encode()
    received, (root, _, paths) = KeyBatch.model_validate_json(sent.encode()), host(there)
    assert [paths.restore_recipe(recipe) for _, recipe in received.recipes] == recipes
    texts = paths.restore_action(received.shared).texts
    assert texts == {f"work/m/{path.name}": path.read_text() for path in (root / "work/m").iterdir()}
    assert "build/tbe/dynamic" in received.sources.folders


@pytest.mark.parametrize(
    "word",
    ["@options", "-MD", "-Im", "./a.h", "-I{root}/work/m", "{root}/work/m/absent.h", "{root}/" + SCRIPT],
)
def test_a_command_that_could_read_or_write_unknown_files_is_left_to_make(tmp_path, word):
    with pytest.raises(OtherShape):
        batch_in(tmp_path, word.format(root=tmp_path / "sandbox"))


def test_a_command_that_names_a_folder_of_this_host_stays_on_it(tmp_path):
    assert not batch_in(tmp_path, "-I/no/such/folder")[0].outside_path
    assert batch_in(tmp_path, f"-I{tmp_path}")[0].outside_path == str(tmp_path)


def test_no_digest_covers_what_lies_outside_the_toolkit_and_the_hosts_known_headers(tmp_path):
    root, home, paths = host(tmp_path)
    for name in (f"{home}/a.h", f"{home}/../other/a.h", "gcc/include/cstdint", "ccache", root / "a.h"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "alias").symlink_to(home)
    covered = [f"{root}/a.h", f"-I{home}", f"-I{tmp_path}/alias", f"-I{tmp_path}/gcc", f"{tmp_path}/ccache"]
    assert not paths.unhashed_path([*covered, "/dev/null", "-I/no/such/folder"])
    other = os.path.normpath(f"{home}/../other")
    for word in (f"-I{other}", f"--sysroot={other}", f"-include{other}/a.h", f"-I{home}/../other"):
        assert paths.unhashed_path([*covered, word]).startswith(other)


def test_only_what_asc_opc_has_set_counts_of_the_environment():
    given = {"PATH": "/a:/b", "HOME": "/h", "SAME": "1"}
    seen = given | {"PATH": "/new:/a:/b", "SHLVL": "2", "ADDED": "x"}
    assert changed_variables(given, seen) == {"PATH": "/new", "ADDED": "x"}
