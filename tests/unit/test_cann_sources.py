import os
import random
import shutil
import subprocess

import pytest

from farm.action import SANDBOX
from farm.cann.sources import SourceScanner
from farm.cann.tree import find_tree
from farm.errors import InputError
from farm.snapshot import Snapshot

A = "build/tbe/ascendc"
SCRIPT = "build/tbe/dynamic/op.py"
NAMES = 'ascendc_src_dir_ex = "op"\nascendc_src_dir = "op"\nascendc_src_file = "op.cpp"\n'
GENERATED = r'''
"""Options such as -I/not/a/real/one in prose mean nothing."""
import os, shutil
PYF_PATH = os.path.dirname(os.path.realpath(__file__))

def op(x, kernel_name="op"):
    options = ["-x", "cce", "-DPATTERN=\d"]
    found = shutil.which("bisheng")
    if found:
        headers = os.path.realpath(os.path.join(os.path.dirname(found), "..", "tikcpp"))
    else:
        headers = os.path.realpath("/usr/local/Ascend/latest/compiler/tikcpp")
    options.append("-I" + headers)
    options.append("-I" + os.path.join(headers, "..", "..", "include"))
    options.append("-I" + os.environ.get("ASCEND_HOME_PATH") + os.path.join("/", os.uname().machine, "asc"))
    options.append("-I" + os.path.join(PYF_PATH, "..", "ascendc", "common"))
    options.append("-I" + os.path.join(PYF_PATH, "..", "ascendc", "third"))
    custom_compile_options = {"__ALLSOC__": ["-mllvm -cce-inline=false", "-I${ASCEND_HOME_PATH}/x"]},
    ascendc_src_dir_ex = "op"
    ascendc_src_dir = "op"
    src_file_dict = {"ascend950": "arch35/op.cpp"}
    src_file = get_src_file_from_dict(src_file_dict, soc_short)
    if src_file != "":
        ascendc_src_file = src_file
    else:
        ascendc_src_file = "op.cpp"
    compile_op(src, options, '{}', {"valueDepend": {}})
'''


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def make_tree(root, sources, script=NAMES):
    write(root, {"build/CMakeCache.txt": "CMAKE_PROJECT_NAME:STATIC=math\n", SCRIPT: script})
    write(root / A, sources)
    return root


def scan(root, snapshot=None, **options):
    return SourceScanner(find_tree(root), snapshot or Snapshot(), **options).sources(root / SCRIPT)


def found(root, **options):
    return {path.removeprefix(f"{A}/") for path in scan(root, **options).inputs.files} - {SCRIPT}


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff#include "a.h"\r\n',
        ' \t#  include"a.h" // why',
        "#include <a.h>",
        '#include_next "a.h"',
        '#inc\\\r\nlude \\\n "a.h"',
        '/* one\n two */ # /* three */ include /* four\n */ "a.h"',
        '// old line ends\r#include "a.h"\r',
        "#if 0\n#if defined(__has_include) && __has_include ( <a.h> )\n#endif\n#endif",
        '#define __has_include(x) 0\n// #include "b.h"\nputs("#include b");\n#include "a.h"',
    ],
)
def test_include_is_found_however_it_is_written(tmp_path, text):
    make_tree(tmp_path, {"op/op.cpp": text, "op/a.h": '#include "op.cpp"', "op/b.h": ""})
    assert found(tmp_path) == {"op/op.cpp", "op/a.h"}


def test_new_header_shadows_one_further_along_the_search(tmp_path):
    make_tree(tmp_path, {"op/op.cpp": '#include "sub/a.h"', "op/sub/a.h": '#include "b.h"'})
    for header in ("common/b.h", "op/b.h", "op/sub/b.h"):
        write(tmp_path / A, {header: ""})
        assert found(tmp_path) == {"op/op.cpp", "op/sub/a.h", header}


def test_empty_folders_that_an_include_passes_through_are_listed(tmp_path):
    make_tree(tmp_path, {"op/op.cpp": '#include "hollow/../../../../../top.h"'})
    write(tmp_path, {"top.h": ""})
    (tmp_path / A / "op/hollow").mkdir()
    (tmp_path / A / "common").mkdir()
    assert found(tmp_path) == {"op/op.cpp", "top.h"}
    assert scan(tmp_path).inputs.folders == (f"{A}/common", f"{A}/op/hollow")


def test_include_that_leaves_the_tree_is_left_out(tmp_path):
    write(tmp_path, {"outside.h": ""})
    root = make_tree(tmp_path / "tree", {"op/op.cpp": '#include "../../../../../outside.h"'})
    assert found(root) == {"op/op.cpp"}


def test_absolute_include_is_refused(tmp_path):
    make_tree(tmp_path, {"op/op.cpp": f'#include "{tmp_path}/{SCRIPT}"'})
    with pytest.raises(InputError, match="absolute path"):
        scan(tmp_path)


def test_symlinked_folder_is_mirrored_as_plain_files(tmp_path):
    root = make_tree(tmp_path / "tree", {"op/op.cpp": '#include "link/a.h"'})
    write(tmp_path, {"far/inner/a.h": '#include "../b.h"', "far/b.h": "far away"})
    (root / A / "op/link").symlink_to(tmp_path / "far/inner")
    snapshot = Snapshot()
    assert snapshot.read(scan(root, snapshot).inputs.files[f"{A}/op/b.h"].digest) == b"far away"
    write(root / A, {"op/op.cpp": '#include "link/a.h"\n#include "b.h"', "op/b.h": "near"})
    with pytest.raises(InputError, match="two different files"):
        scan(root)


@pytest.mark.parametrize(
    ("source", "script"),
    [
        ("#include HEADER", NAMES),
        ("", "src = choose()"),
        ("", "def broken("),
        ("", NAMES + 'options.append("-include")\noptions.append(header)'),
        ("", NAMES + 'options = ["-I" + str(Path(__file__).parent / "x")]'),
        ("", NAMES + 'options = ["-Irelative"]'),
    ],
)
def test_what_cannot_be_followed_takes_every_source(tmp_path, source, script):
    make_tree(tmp_path, {"op/op.cpp": source, "other/b.h": "", "other/__pycache__/c.pyc": ""}, script)
    (tmp_path / A / "other/loop").symlink_to(tmp_path / A)
    assert found(tmp_path) == {"op/op.cpp", "other/b.h"}


def test_generated_script_is_understood(tmp_path):
    sources = {"op/op.cpp": "#include <t.h>", "op/arch35/op.cpp": "", "third/t.h": ""}
    make_tree(tmp_path, sources | {"op/unused.h": "", "third/unused.h": ""}, GENERATED)
    assert found(tmp_path) == set(sources)
    assert scan(tmp_path).texts == {}


@pytest.mark.parametrize(
    "option",
    [
        '["-I@/inc"]',
        '["-O2 -isystem @/inc"]',
        '["-I",\n"@/build/../inc"]',
        """'{"compile_options": ["-I@/inc"]}'""",
        '["-include", "@/inc/a.h"]',
    ],
)
def test_absolute_option_into_the_tree_does_not_tie_it_to_its_place(tmp_path, option):
    results = []
    for root in (tmp_path / "one", tmp_path / "two"):
        make_tree(root, {"op/op.cpp": '#include "a.h"'}, f"{NAMES}o = {option}".replace("@", str(root)))
        write(root, {"inc/a.h": "", "inc/unused.h": ""})
        results.append(scan(root))
    assert results[0] == results[1]
    assert results[0].inputs.files.keys() == {f"{A}/op/op.cpp", "inc/a.h"}
    assert results[0].texts == {SCRIPT: f"{NAMES}o = {option}".replace("@", SANDBOX)}


def test_option_outside_the_tree_needs_an_extra_input_or_the_toolkit(tmp_path):
    write(tmp_path, {"tree2/a.h": ""})
    root = make_tree(tmp_path / "tree", {"op/op.cpp": "#include <a.h>"}, f'{NAMES}o = "-I{tmp_path}/tree2"')
    with pytest.raises(InputError, match="extra_inputs"):
        scan(root)
    assert found(root, toolkit_home=tmp_path / "tree2") == {"op/op.cpp"}
    assert found(root, extra_inputs=[tmp_path / "tree2"]) == {"op/op.cpp", "extra/0/a.h"}
    assert f'"-I{SANDBOX}/extra/0"' in scan(root, extra_inputs=[tmp_path / "tree2"]).texts[SCRIPT]


def test_missing_main_source_is_named(tmp_path):
    with pytest.raises(InputError, match=r"ascendc/op/op\.cpp is missing"):
        scan(make_tree(tmp_path, {"other/b.h": ""}))


def test_file_mode_is_not_an_input(tmp_path):
    before = scan(make_tree(tmp_path, {"op/op.cpp": ""}))
    (tmp_path / A / "op/op.cpp").chmod(0o755)
    assert scan(tmp_path) == before


def random_sources(rng):
    folders = ["op", "op/sub", "common", "common/sub", "inc"]
    paths = {"op/op.cpp"} | {f"{rng.choice(folders)}/{rng.choice('abcde')}.h" for _ in range(16)}
    spellings = ['#include "{}"', '  #  include "{}"\r', '#/* c */include \\\n"{}"', '/**/#include "{}" // c']
    sources = {}
    for number, path in enumerate(sorted(paths)):
        ways = rng.choices(["", "", "sub/", "../", "../inc/", "../common/", "sub/../"], k=5)
        lines = [rng.choice(spellings).format(f"{way}{rng.choice('abcde')}.h") for way in ways]
        sources[path] = "\n".join([f"#ifndef G{number}", f"#define G{number}", *lines, "#endif\n"])
    return sources


def read_by_gcc(folder):
    command = ["gcc", "-E", "-M", "-MG", "-nostdinc", "-Iop", "-Icommon", "-xc", "op/op.cpp"]
    rule = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    return {os.path.normpath(word) for word in rule.split() if (folder / word).is_file() and "/" in word}


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is the independent check")
@pytest.mark.parametrize("seed", range(25))
def test_scan_agrees_with_gcc_and_its_sandbox_preprocesses_alike(tmp_path, seed):
    root = make_tree(tmp_path / "tree", random_sources(random.Random(seed)))
    snapshot, sandbox = Snapshot(), tmp_path / "sandbox"
    inputs = scan(root, snapshot).inputs
    write(sandbox, {path: snapshot.read(file.digest).decode() for path, file in inputs.files.items()})
    for folder in inputs.folders:
        (sandbox / folder).mkdir(parents=True)
    assert found(root) == read_by_gcc(root / A) == read_by_gcc(sandbox / A)
