"""What farm learns from a repository's sources before anything is generated."""

import inspect
import random

import pytest

from farm.cann.prepare import parsers
from farm.cann.prepare.effects import Effects
from farm.cann.prepare.source_files import SourceFiles
from farm.cann.tree import declared_project, open_tree
from tests.unit.cann_trees import write

PARSERS = [one for name, one in vars(parsers).items() if inspect.getmodule(one) is parsers and name[0] != "_"]
PIECES = [
    b"OP_ADD(",
    b"Add",
    b")",
    b"/*",
    b"*/",
    b"//",
    b'"',
    b"\n",
    b"\xff",
    b"#include ",
    b"<",
    b"DEPENDENCIES ",
    b"${x}",
    b"AddConfig(",
    b"REGISTER_TILING_DATA_CLASS(",
    b",",
    b"{",
    b"[",
    b'"op_list":',
    b"\\",
    b"\0",
]


def effects_of(root, files):
    for name in ("add", "abs", "neg"):
        write(root / f"math/{name}/op_host/{name}_def.cpp", f"OP_ADD({name.title()});")
        write(root / f"math/{name}/op_kernel/{name}.cpp", "")
    for path, text in files.items():
        write(root / path, text)
    return Effects(SourceFiles(open_tree(root), root / ".memo"), {})


def test_any_bytes_parse_to_a_list_of_words():
    chance = random.Random(1)
    for _ in range(500):
        data = b"".join(chance.choices(PIECES, k=chance.randrange(20)))
        assert all(isinstance(word, str) for parser in PARSERS for word in parser(data))


def test_a_definition_reads_the_same_however_it_is_spaced_commented_and_saved():
    chance = random.Random(2)
    for _ in range(200):
        gaps = ["", " ", "\r\n", "\t", "/* OP_ADD(Old) */", "// OP_ADD(Older)\r\n"]
        text = "".join(chance.choice(gaps) + word for word in ("OP_ADD", "(", "MatMulV3", ")", ";"))
        assert parsers.defined_types(chance.choice(["", "\ufeff"]).encode() + text.encode()) == ["MatMulV3"]


@pytest.mark.parametrize(
    ("files", "needed"),
    [
        ({}, set()),
        ({"math/add/CMakeLists.txt": "f(DEPENDENCIES abs # neg\n)"}, {"abs"}),
        ({"math/add/CMakeLists.txt": "set(D neg)\nf(DEPENDENCIES ${D})"}, {"neg"}),
        ({"math/common/op_host/tools.cpp": ""}, {"math.common"}),
        ({"math/abs/op_host/t.cpp": "REGISTER_TILING_DATA_CLASS(Add_1000, Data)"}, {"abs"}),
        ({"math/abs/op_host/t.cpp": "#define R(x) REGISTER_TILING_DATA_CLASS(x, Data)\nR(Add)"}, {"abs"}),
        ({"math/abs/op_host/t.cpp": "#define R(x) REGISTER_TILING_DATA_CLASS(x##dd, Data)\nR(A)"}, {"abs"}),
        ({f"math/{name}/op_host/t.cpp": "BEGIN_TILING_DATA_DEF(Data)" for name in ("add", "neg")}, {"neg"}),
        (
            {
                "math/add/op_host/t.cpp": '#include "abs/op_host/b.h"',
                "math/abs/op_host/b.h": "",
                "math/abs/op_host/b.cpp": "",
            },
            {"abs"},
        ),
    ],
)
def test_an_operator_needs_those_that_it_declares_calls_or_that_have_a_say_in_it(tmp_path, files, needed):
    assert effects_of(tmp_path, files).needed_for(["add"]) == {"add", *needed}


@pytest.mark.parametrize(
    ("header", "files"),
    [
        ("math/add/op_host/tests/t.h", {"math/add/op_host/t.cpp": '#include "tests/t.h"'}),
        ("common/forced.h", {"math/add/CMakeLists.txt": 'options("SHELL:-include ${ROOT}/common/forced.h")'}),
    ],
)
def test_a_header_counts_wherever_it_lies_and_however_it_is_included(tmp_path, header, files):
    assert effects_of(tmp_path, {header: "", **files}).outdated_by(header, "changed").library == {"add"}


def test_an_include_that_a_macro_gives_may_be_any_header(tmp_path):
    effects = effects_of(
        tmp_path, {"math/add/op_host/t.cpp": "#include CHOSEN\n", "math/abs/any/where.h": ""}
    )
    assert effects.outdated_by("math/abs/any/where.h", "changed").library == {"add"}


@pytest.mark.parametrize("text", ["project(nn)", "set(PKG_NAME nn)\r\nPROJECT( ${PKG_NAME} VERSION 1)"])
def test_the_project_is_known_before_it_is_configured(tmp_path, text):
    write(tmp_path / "CMakeLists.txt", text)
    assert declared_project(tmp_path) == "nn"
