import os
import shlex
import shutil

import pytest

from tests.harness import free_port


def levels(report):
    return {found["check"]: found["level"] for found in report["findings"]}


def flagged(report, level):
    return {found["check"] for found in report["findings"] if found["level"] == level}


def said(report, check):
    return " ".join(f"{f['text']} {f['fix']}" for f in report["findings"] if f["check"] == check)


def try_kernel(site, entry, *flags, code=0, **env):
    return site.farm("doctor", "--json", "--tree", entry.tree, *flags, code=code, **env).json


def test_reports_a_compile_in_full_and_publishes_nothing(site, demo):
    before = set(demo.tree.rglob("*"))
    text = site.farm("doctor", *demo.flags).stdout
    secret = {"FARM_PASS_ENV": "LICENCE", "LICENCE": "hunter2\nsecond=line"}
    again = site.farm("doctor", *demo.flags, "--json", **secret)
    seen = again.json["compile"]

    assert set(demo.tree.rglob("*")) == before
    for part in ("Command:", "Environment:", "Sandbox,", "Exit status:", "Log:", "Files made:", "0 problems"):
        assert part in text
    # The smallest operators register their own tiling struct, and are passed over.
    assert seen["kernel"].startswith("ReduceSum")
    assert levels(again.json)["compile.library-used"] == "ok"
    assert seen["command"][0] == "asc_opc"
    assert f"--output={seen['sandbox']}/out/" in seen["command"]
    assert seen["environment"]["ASCEND_CUSTOM_OPP_PATH"] == f"{seen['sandbox']}/build"
    assert "build/tbe/dynamic/reduce_sum.py" in seen["inputs"]
    assert f"out/{seen['kernel']}_deterministic.o" in seen["made"]
    assert seen["environment"]["LICENCE"] == "***"
    assert "hunter2" not in again.output and "second" not in seen["environment"]


def test_says_when_the_library_went_untested(site, demo):
    report = site.farm("doctor", *demo.flags, "--ops", "Add", "--json").json
    assert "registers its own struct" in said(report, "compile.library-used")


@pytest.mark.parametrize(
    ("fault", "code", "broken"),
    [
        ("fail", 1, {"compile.exit", "compile.files"}),
        ("silent", 1, {"compile.files"}),
        ("truncate", 1, {"compile.sha256"}),
        ("unloadable", 3, {"compile.library-loads"}),
    ],
)
def test_names_the_assumption_that_a_compiler_breaks(site, cv, fault, code, broken):
    cv.control({"match": "", "do": fault})
    report = try_kernel(site, cv, "--ops", "ResizeLinear", code=code)
    assert flagged(report, "problem") == {"compile", *broken}
    assert "SIMULATED asc_opc" in report["compile"]["log"]
    assert report["compile"]["environment"]["BIN_FILENAME_HASHED"] == "1"


def test_notices_paths_in_the_object_and_files_that_would_be_dropped(site, cv):
    launcher = cv.folder / "toolkit/bin/asc_opc"
    launcher.rename(real := launcher.with_name("real"))
    launcher.write_text(f"""#!/bin/sh
{shlex.quote(str(real))} "$@" && cd ../out || exit
for object in *.o; do
    old=$(sha256sum <$object | cut -c-64); pwd >>$object; new=$(sha256sum <$object | cut -c-64)
    sed -i s/$old/$new/ *.json
done
touch extra.txt
""")
    launcher.chmod(0o755)
    assert "compile.paths" not in flagged(try_kernel(site, cv), "warning")
    site.env["FARM_ISOLATION"] = "off"
    report = try_kernel(site, cv)
    assert {"compile.paths", "compile.other-files"} <= flagged(report, "warning")
    assert "out/extra.txt" in said(report, "compile.other-files")
    assert "compiler/version.info = version=9.1.0" in said(report, "toolkit.parts")


def test_goes_on_past_each_problem_of_a_host(site):
    empty = site.folder / "empty"
    empty.mkdir()
    (site.folder / "file").touch()
    broken = {"PATH": empty, "FARM_STORE": site.folder / "file/store", "FARM_MIN_FREE_DISK": "900PiB"}
    report = site.farm("doctor", "--json", code=3, FARM_SLOTS=1000, **broken).json
    assert flagged(report, "problem") == {"toolkit", "redis.program", "store", "home.disk", "scratch.disk"}
    assert "apt-get install" in said(report, "redis.program")
    assert levels(report)["host.cores"] == "warning"


def test_a_wrong_setting_or_flag_exits_2(site):
    flags = ("--json", "--toolkit-env", "absent.sh")
    report = site.farm("doctor", *flags, code=2, FARM_SCRATCH=site.folder / "a b").json
    assert flagged(report, "problem") == {"toolkit", "scratch", "embedded"}
    assert "needs --tree" in site.farm("doctor", "--ops", "Add", code=2).stderr


def test_finds_what_is_wrong_with_a_redis(site):
    site.redis("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru")
    report = site.farm("doctor", "--json", "--simulate", code=3).json
    assert flagged(report, "problem") == {"redis.eviction", "workers"}
    assert {"redis.password", "redis.memory", "redis.persistence"} <= flagged(report, "warning")
    assert "farm cache limit 42MiB" in said(report, "redis.memory")


def test_reports_an_absent_redis_once_and_shows_no_password(site):
    store = site.redis("--user", "default", "on", ">hunter2", "~*", "+@all", "-info")
    board = f"redis://farm:hunter2 too@127.0.0.1:{free_port()}/0"
    places = {"FARM_REDIS_URL": board, "FARM_STORE": store.url.replace("//", "//:hunter2@")}
    run = site.farm("doctor", "--json", code=3, **places)
    assert flagged(run.json, "problem") == {"redis"}
    assert levels(run.json).items() >= {("store", "ok"), ("store-redis.info", "warning")}
    assert levels(run.json)["store-redis.password"] == "ok"
    assert "hunter2" not in run.output


def test_compares_the_workers_with_this_host(site, cv):
    site.redis()
    site.worker("far", "--soc", cv.soc)
    bare = try_kernel(site, cv, PATH=os.defpath, ASCEND_HOME_PATH="")
    assert levels(bare)["toolkit"] == "warning"
    assert bare["compile"]["worker"] == "far"

    lacking = site.farm("doctor", "--json", "--soc", "ascend310p", code=3).json
    assert flagged(lacking, "problem") == {"workers.soc"}

    other = shutil.copytree(cv.folder / "toolkit", cv.folder / "other")
    (other / "compiler/version.info").write_text("Version=9.2.0\n")
    differing = site.farm("doctor", "--json", code=3, PATH=f"{other}/bin:{os.defpath}").json
    assert "this host has 9.2.0-" in said(differing, "workers.toolkit")
