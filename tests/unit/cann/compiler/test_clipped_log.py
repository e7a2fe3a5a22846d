import io
import random

import pytest

from farm.cann.compiler.log import KEPT_AT_EACH_END, ClippedLog, read_clipped, read_log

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


@pytest.mark.parametrize("pieces", [1, 2, 3])
def test_a_message_is_found_wherever_it_lies_in_one_long_line(pieces):
    before = b"." * (pieces * KEPT_AT_EACH_END - 5)
    line = (before + b"An OSError occurred: no libz").ljust(4 * KEPT_AT_EACH_END + 1, b".")
    assert "An OSError occurred: no libz" in read_log(read_clipped(io.BytesIO(line))).unloadable


@pytest.mark.parametrize("seed", range(5))
def test_however_a_log_arrives_its_ends_and_its_one_error_are_kept(seed):
    chance, log = random.Random(seed), ClippedLog()
    before, after = (NOISE[: chance.randrange(len(NOISE))] * chance.randrange(4) for _ in range(2))
    whole, written = b"first\n" + before + b"\na.cpp:1:1: error: hidden\n" + after + b"\nlast\n", 0
    while written < len(whole):
        log.write(whole[written : (written := written + chance.choice([1, 1000, 1 << 16, 3 << 20]))])
        assert log.latest(5000) == (len(whole[:written]), whole[:written][-5000:])
    assert log.data.startswith(whole[:KEPT_AT_EACH_END]) and log.data.endswith(whole[-KEPT_AT_EACH_END:])
    assert read_log(log.text).diagnostic == "a.cpp:1:1: error: hidden"
    assert len(log.data) < 3 * KEPT_AT_EACH_END + 1000 and (log.data == whole) == (not log.digest_of_left_out)
