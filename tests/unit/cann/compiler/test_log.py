import pytest

from farm.cann.compiler.log import SIGNIFICANT, excerpt, read_log

DIAGNOSTIC = """\
In file included from /t/add.cpp:2:
/t/add.h:12:5: error: use of undeclared identifier 'n'
int x = n;
        ^
/t/add.cpp:9:1: note: in instantiation of 'Run'"""


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("unloadable", "[ERROR] An OSError occurred: libc.so: bad version, when load tiling so /t/lib.so"),
        ("killed", "make: *** [k.mk:4: k_0.o] Killed"),
        ("killed", "make[1]: *** [k.mk:4: k_0.o] Error 137"),
        ("killed", "bisheng: error: unable to execute command: Killed"),
        ("killed", "g++: fatal error: Killed signal terminated program cc1plus"),
        ("killed", "/cann/bin/asc_opc: line 31:  4711 Killed      python3 opc.py"),
        ("killed", "Killed"),
        ("disk_full", "fatal error: error in backend: IO failure on output stream: No space left on device"),
        ("diagnostic", "/t/a.h:3: error: Killed is not a type"),
        ("diagnostic", "/t/a.h:3:10: fatal error: 'b.h' file not found"),
    ],
)
def test_line_is_of_one_kind(kind, line):
    log = f"start\r\n{line}\r\nend\r\n"
    assert {name: found for name, found in vars(read_log(log)).items() if found} == {kind: line}
    assert SIGNIFICANT.search(f"{line}\r\n")


def test_harmless_lines_are_no_finding():
    log = (
        "An AttributeError occurred: x, when load tiling so /t/lib.so\n/t/a.h:3:1: warning: unused 'Killed'\n"
    )
    assert not any(vars(read_log(log)).values())


def test_excerpt_shows_a_repeated_diagnostic_once_with_its_context():
    assert excerpt(("chatter\n" * 40 + DIAGNOSTIC + "\n") * 3 + "chatter\n" * 40) == DIAGNOSTIC


def test_excerpt_is_short_and_else_shows_the_end():
    assert len(excerpt("".join(f"a.h:{n}:1: error: {'x' * 9999}\n" for n in range(99)))) < 11_000
    assert excerpt("\n".join(map(str, range(100)))).split() == [str(n) for n in range(75, 100)]


@pytest.mark.parametrize("mark", ["*** ", "*", "1", ":1", " ", "line 1: ", "x", "from x:1", "a: "])
def test_a_line_of_a_megabyte_is_read_and_shown_by_what_matters(mark):
    """It would take hours, and so meet the limit of every test, if a pattern were quadratic."""
    noise = mark * (1_000_000 // len(mark))
    log = f"{noise}\n{noise} a.h:1:1: error: late\n{noise}\n"
    for shown in (read_log(log).diagnostic, excerpt(log)):
        assert "error: late" in shown and len(shown) < 3000
