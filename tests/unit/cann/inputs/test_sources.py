import functools
import itertools
import os
import random
import shutil
import subprocess

import pytest

from farm.action import SANDBOX
from farm.cann.inputs.sources import SourceScanner
from farm.cann.inputs.toolkit_includes import ToolkitIncludes
from farm.cann.tree import find_tree
from farm.errors import InputError
from farm.store.snapshot import Snapshot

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


@pytest.mark.parametrize(
    "text",
    [
        '%:include "a.h"',
        '??=include "a.h"',
        '#inc??/\nlude "a.h"',
        '// what??/\n#include "a.h"',
        '\u00a0#\0include\u3000"a.h"',
        '#import "a.h"',
        'char data[] = {\n#embed "a.h" limit(4)\n};',
        '#if __has_embed("a.h" limit(1))\n#endif',
        '#ifdef __has_include\n#if defined __has_include && __has_include_next("a.h")\n#endif\n#endif',
        '// was: #include /*old\n#include "a.h"\n/* new */',
        '%\\\n:inc\\\f\nlude "a.h"',
        '// Guard it with __has_include when porting.\n#include "a.h"\nA a = {.include = 1};',
        '#pragma GCC dependency "a.h"',
        '_Pragma("clang dependency \\"a.h\\"")',
        "export import <a.h>;",
        r'asm(".incbin \"a.h\"");',
        r'__asm__("nop\n.include\t\"a.h\"\n");',
        'asm(".IN"\n    "CBIN \\"a" ".h\\", 4");',
        r'asm("\x2e" "incbin \42" "a.h\42");',
        'asm(R"(.incbin "a.h")");',
        '#include "a.h"\nbool b = options.include && __has_builtin(x); int important = import_of(b);',
    ],
)
def test_every_way_to_name_a_file_is_followed(tmp_path, text):
    make_tree(tmp_path, {"op/op.cpp": text, "op/a.h": "", "op/b.h": ""})
    assert found(tmp_path) == {"op/op.cpp", "op/a.h"}


def test_every_match_in_the_search_folders_counts_unless_one_is_beside_the_includer(tmp_path):
    sources = {"op/op.cpp": '#include "sub/a.h"', "op/sub/a.h": '#include "b.h"'}
    matches = dict.fromkeys(["op/b.h", "common/b.h", "common/tensor_api/include/b.h"], "")
    make_tree(tmp_path, sources | matches)
    assert found(tmp_path) == {*sources, *matches}
    write(tmp_path / A, {"op/sub/b.h": ""})
    assert found(tmp_path) == {*sources, "op/sub/b.h"}


def test_only_the_names_of_one_file_are_links(tmp_path):
    names = ["a.h", "equal.h", "hard.h", "soft.h", "way/a.h"]
    includes = "".join(f'#include "{name}"\n' for name in names)
    folder = make_tree(tmp_path, {"op/op.cpp": includes, "op/a.h": "x", "op/equal.h": "x"}) / A / "op"
    (folder / "hard.h").hardlink_to(folder / "a.h")
    (folder / "soft.h").symlink_to("a.h")
    (folder / "way").symlink_to(".")
    assert scan(tmp_path).inputs.links == {f"{A}/op/{name}": f"{A}/op/a.h" for name in names[2:]}


def test_empty_folders_that_an_include_passes_through_are_listed(tmp_path):
    make_tree(tmp_path, {"op/op.cpp": '#include "hollow/../../../../../top.h"'})
    write(tmp_path, {"top.h": ""})
    (tmp_path / A / "op/hollow").mkdir()
    (tmp_path / A / "common").mkdir()
    assert found(tmp_path) == {"op/op.cpp", "top.h"}
    assert scan(tmp_path).inputs.folders == (f"{A}/common", f"{A}/op/hollow")


@pytest.mark.parametrize("way", ["{}/outside.h", "../../../../../outside.h"])
@pytest.mark.parametrize(
    "text",
    [
        '#include "@"',
        '#if __has_include("@")',
        r'asm(".incbin \"@\"");',
        '#define NAME "@"\n#include NAME',
        '#define NAME "@"\nasm(".incbin \\"" NAME "\\"");',
    ],
)
def test_a_file_outside_the_tree_is_refused_if_it_exists(tmp_path, text, way):
    root = make_tree(tmp_path / "tree", {"op/op.cpp": text.replace("@", way.format(tmp_path))})
    assert found(root) == {"op/op.cpp"}
    write(tmp_path, {"outside.h": ""})
    with pytest.raises(InputError, match=f"op.cpp names {tmp_path}/outside.h by "):
        scan(root)


def test_a_macro_is_followed_out_of_the_kernel_sources(tmp_path):
    script = NAMES + r"""options = ['-DOTHER="../../../../other/a.h"']"""
    sources = {"op/op.cpp": "#include TEXT(../../../../lib/top.h)", "unrelated/a.h": f'"{__file__}"'}
    outside = {"lib/top.h": "#include HEADER(impl)", "lib/impl.h": "", "lib/sub/x.h": "", "other/a.h": ""}
    write(make_tree(tmp_path, sources, script), outside | {"unused/a.h": ""})
    assert found(tmp_path) == {*sources, *outside}
    write(tmp_path / A, {"op/op.cpp": "#include TEXT(../../../../ARCH/top.h)"})
    with pytest.raises(InputError, match=r"ARCH/top\.h into the name of a file"):
        scan(tmp_path)


def test_a_file_that_only_the_sandbox_would_find_beside_a_linked_folder_is_refused(tmp_path):
    root = make_tree(tmp_path / "tree", {"op/op.cpp": '#include "link/a.h"\n#include "x.h"', "op/x.h": ""})
    write(tmp_path, {"far/inner/a.h": '#if __has_include("../x.h")'})
    (root / A / "op/link").symlink_to(tmp_path / "far/inner")
    with pytest.raises(InputError, match="leaves a symlinked folder"):
        scan(root)


@pytest.mark.parametrize(
    "option",
    [
        "@flags.txt",
        "-include-pch a.pch",
        "--sysroot=/opt",
        "-ivfsoverlay a.yaml",
        "-fmodules",
        "-iprefix /opt/",
    ],
)
def test_an_option_that_cannot_be_followed_is_refused(tmp_path, option):
    make_tree(tmp_path, {"op/op.cpp": ""}, f"{NAMES}options = {['-O2', *option.split()]}")
    with pytest.raises(InputError, match=f"op.py has the compile option {option}"):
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
        ("#include $HEADER", NAMES),
        ("#define HAS(x) __has_include(<x.h>)", NAMES),
        ("#define my_def __has_include", NAMES),
        ('#define HAS_B __has_include("b.h")', NAMES),
        ("#if SAME(__has_include(<NAME.h>))", NAMES),
        ("#/*" + "long" * 100 + '*/include "b.h"', NAMES),
        ('#if JOIN(__has_, include)("b.h")', NAMES),
        ('#pragma include_alias("x.h", "y.h")', NAMES),
        ('#define DATA(name) ".incbin " #name', NAMES),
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
        '["-Xclang", "-include", "-Xclang", "@/inc/a.h"]',
        '["--include-directory=@/inc"]',
        '["--imacros=@/inc/a.h"]',
        '["-Wa,-I@/inc"]',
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


def test_a_tree_within_the_toolkit_keeps_its_own_include_folders(tmp_path):
    option = f'{NAMES}o = "-I{tmp_path}/tree/{A}/more"'
    root = make_tree(tmp_path / "tree", {"op/op.cpp": "#include <a.h>", "more/a.h": ""}, option)
    assert found(root, toolkit_home=tmp_path) == {"op/op.cpp", "more/a.h"}


def test_a_folder_outside_the_tree_is_an_input_unless_it_is_the_toolkits(tmp_path):
    write(tmp_path, {"tree2/a.h": ""})
    root = make_tree(tmp_path / "tree", {"op/op.cpp": "#include <a.h>"}, f'{NAMES}o = "-I{tmp_path}/tree2"')
    assert found(root) == {"op/op.cpp", "sources/0/a.h"}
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


def read_by_gcc(folder, search):
    command = ["gcc", "-E", "-M", "-MG", "-nostdinc", *search, "-xc", "op/op.cpp"]
    rule = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    return {os.path.normpath(word) for word in rule.split() if (folder / word).is_file() and "/" in word}


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is the independent check")
@pytest.mark.parametrize("seed", range(25))
def test_the_sandbox_preprocesses_like_the_tree_in_any_search_order(tmp_path, seed):
    root = make_tree(tmp_path / "tree", random_sources(random.Random(seed)))
    snapshot, sandbox = Snapshot(), tmp_path / "sandbox"
    inputs = scan(root, snapshot).inputs
    write(sandbox, {path: snapshot.read(file.digest).decode() for path, file in inputs.files.items()})
    for folder in inputs.folders:
        (sandbox / folder).mkdir(parents=True)
    for search in (["-Iop", "-Icommon"], ["-Icommon", "-Iop"], ["-Icommon"]):
        assert found(root) >= read_by_gcc(root / A, search) == read_by_gcc(sandbox / A, search)


@pytest.mark.parametrize("seed", range(30))
def test_a_probe_that_macros_paste_together_takes_the_header_that_it_may_find(tmp_path, seed):
    chance, word = random.Random(seed), "__has_include"
    cuts = [0, *sorted(chance.sample(range(1, len(word)), chance.randint(1, 3))), len(word)]
    first, *others = (word[start:end] for start, end in itertools.pairwise(cuts))
    rest = functools.reduce(lambda right, left: f"CAT({left}, {right})", reversed(others))
    macros = f"#define PASTE(x, y) x##y\n#define CAT(x, y) PASTE(x, y)\n#define START {first}\n"
    main = f'#include "macros.h"\n#if CAT(START, {rest})("maybe.h")\n#endif\n'
    assert "op/maybe.h" in found(
        make_tree(tmp_path, {"op/op.cpp": main, "op/macros.h": macros, "op/maybe.h": ""})
    )


def test_one_letter_variables_and_pasted_underscores_are_no_probe(tmp_path):
    main = "#define NAME(a, b) a##_##b\nvoid f() { g(h, a, s, i, n, c, l, u, d, e); }\n"
    assert found(make_tree(tmp_path, {"op/op.cpp": main, "other/x.h": ""})) == {"op/op.cpp"}


@pytest.mark.parametrize("has_computed", [False, True])
def test_what_the_toolkits_headers_can_name_is_taken_with_what_that_includes(tmp_path, has_computed):
    sources = dict.fromkeys(["common/deep.h", "common/chosen.h", "common/unused.h", "beside.h"], "")
    sources |= {
        "op/op.cpp": '#define USER_HEADER "chosen.h" // why',
        "common/sub/tuning.h": '#include "deep.h"',
    }
    names = ToolkitIncludes(names=("sub/tuning.h", "../beside.h", "cstdint"), has_computed=has_computed)
    taken = {
        "op/op.cpp",
        "common/sub/tuning.h",
        "common/deep.h",
        "beside.h",
        *["common/chosen.h"] * has_computed,
    }
    assert found(make_tree(tmp_path, sources), toolkit_includes=names) == taken
