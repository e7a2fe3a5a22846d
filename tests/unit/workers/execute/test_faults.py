import hashlib
import json

import pytest

from farm.system.process import Ended
from workers.execute.compile import judge_compile
from workers.execute.job import judge_job

ERROR = "add.cpp:3:1: error: no such type"
UNLOADABLE = "[ERROR] An OSError occurred: no libz, when load tiling so x.so"


def ended(status, timed_out=False):
    return Ended(status, timed_out, seconds=1, memory=1)


@pytest.mark.parametrize(
    ("status", "log", "built", "full", "fault"),
    [
        (0, "", True, False, None),
        (0, UNLOADABLE, True, False, "unloadable"),
        (0, "", False, False, "unexplained"),
        (1, "", True, False, "unexplained"),
        (0, ERROR, False, False, "source"),
        (1, ERROR, False, True, "source"),
        (1, "a.h:3:10: fatal error: 'cstdint' file not found", False, False, "header"),
        (1, "a.h:3:10: fatal error: cstdint: No such file or directory", False, False, "header"),
        (1, "/usr/include/c++/7/cmath:9:1: error: no member named 'abs'", False, False, "header"),
        (1, f"{ERROR}\n/usr/include/math.h:9:1: error: it follows", False, False, "source"),
        (1, "", False, True, "host"),
        (1, "fatal error: cannot write: No space left on device", False, False, "host"),
        (-9, ERROR, False, False, "killed"),
        (-11, "", True, False, "killed"),
        (137, "", False, False, "killed"),
        (1, "clang: fatal error: unable to execute command: Killed", False, False, "killed"),
    ],
)
def test_a_compile_is_judged_by_its_files_and_log_as_well(tmp_path, status, log, built, full, fault):
    if built:
        described = {"binFileName": "Add", "supportInfo": {}, "sha256": hashlib.sha256(b"code").hexdigest()}
        (tmp_path / "Add.json").write_text(json.dumps(described))
        (tmp_path / "Add.o").write_bytes(b"code")
    verdict = judge_compile("asc_opc", ended(status), log, tmp_path, "Add", disk_is_full=full)
    assert (verdict and verdict[0]) == fault


def test_a_timeout_is_not_taken_for_the_kill_that_ends_it(tmp_path):
    assert judge_compile("asc_opc", ended(-9, True), "", tmp_path, "Add", disk_is_full=False)[0] == "timeout"
    assert judge_job(ended(-9, True), disk_was_full=False)[0] == "timeout"


@pytest.mark.parametrize(
    ("status", "full", "fault"),
    [
        (0, True, "host"),
        (1, False, "source"),
        (1, True, "host"),
        (-11, False, "source"),
        (137, False, "killed"),
    ],
)
def test_a_job_is_judged_by_its_status(status, full, fault):
    verdict = judge_job(ended(status), disk_was_full=full)
    assert (verdict and verdict[0]) == fault
