import io

from farm.cann.compiler.log import read_log
from workers.execute.log_file import KEPT_AT_EACH_END, read_clipped

NOISE = b"compiling one more tiling key\n" * (KEPT_AT_EACH_END // 15)


def test_a_small_log_is_kept_whole_whatever_its_bytes():
    assert read_clipped(io.BytesIO(b"caf\xc3\xa9 \xff\n")) == "café \ufffd\n"


def test_a_large_log_keeps_its_ends_and_the_errors_between():
    text = read_clipped(io.BytesIO(b"first\n" + NOISE + b"a.cpp:1:1: error: hidden\n" + NOISE + b"last\n"))
    assert text.startswith("first\n") and text.endswith("last\n") and "log clipped" in text
    assert read_log(text).diagnostic == "a.cpp:1:1: error: hidden"
    assert len(text) < 3 * KEPT_AT_EACH_END


def test_no_flood_of_errors_hides_an_unloadable_library():
    errors = b"a.cpp:1:1: error: again\n" * 1000
    unloadable = b"An OSError occurred: no libz, when load tiling so x.so\n"
    text = read_clipped(io.BytesIO(NOISE + errors + unloadable + errors + NOISE))
    assert read_log(text).unloadable and text.count("error: again") < 1000
