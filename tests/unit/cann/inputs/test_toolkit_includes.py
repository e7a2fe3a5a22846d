from types import SimpleNamespace

import pytest

from farm.cann.compiler.file_digests import FileDigests
from farm.cann.inputs.toolkit_includes import toolkit_includes
from tests.unit.cann_trees import write


def scanned(folder, *texts):
    headers = [str(write(folder / f"toolkit/{number}.h", text)) for number, text in enumerate(texts)]
    digests = FileDigests(folder / "memo")
    return toolkit_includes(
        SimpleNamespace(id="9.1.0-a", home=folder, headers=headers, host_headers=[], digests=digests)
    )


@pytest.mark.parametrize(
    "texts",
    [
        ['#if __has_include("tuning.h")'],
        ['#define HAS(x) __has_include(x)\n#if HAS("tuning.h")'],
        ["#define HAS __has_include", "#define FINDS(x) HAS(x)", "#if FINDS(<tuning.h>)"],
        ['#define CAT(a, b) a##b\n#if CAT(__has_, include)("tuning.h")'],
    ],
)
def test_a_name_that_a_toolkit_looks_for_is_found_behind_its_macros(tmp_path, texts):
    assert "tuning.h" in scanned(tmp_path, *texts).names


def test_only_a_macro_that_leaves_the_name_to_its_user_stands_for_a_probe(tmp_path):
    lines = ["HAS(x) __has_include(x)", "ALSO HAS", "USES_TBB __has_include(<tbb.h>)", "__has_include(x) 0"]
    found = scanned(tmp_path, *(f"#define {line}" for line in lines))
    assert found.probe_macros == {"HAS", "ALSO"}


def test_a_header_of_the_host_is_read_again_when_it_changes_under_the_same_id(tmp_path):
    def names(text):
        header, digests = str(write(tmp_path / "cstdint", text)), FileDigests(tmp_path / "memo")
        toolkit = SimpleNamespace(
            id="9.1.0-a", home=tmp_path, headers=[], host_headers=[header], digests=digests
        )
        return toolkit_includes(toolkit).names

    assert names("#include <a.h>") == ("a.h",) and names("#include <other.h>") == ("other.h",)
