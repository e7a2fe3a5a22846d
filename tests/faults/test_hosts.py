import os
import shutil
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from farm.cann.compiler.toolkit import PYTHON_PACKAGES, find_toolkit
from farm.system import host
from tests.faults.farm_under_test import NO_HEADER, ONE, THREE, TWO, logged
from tests.harness import wait_for

NO_TOOLKIT = {"PATH": os.defpath, "ASCEND_HOME_PATH": ""}


def second_release(cv):
    """The environment of another release of the toolkit."""
    home = shutil.copytree(cv.folder / "toolkit", cv.folder / "toolkit2")
    (home / "compiler/version.info").write_text("Version=9.2.0\n")
    return {"ASCEND_HOME_PATH": home, "PATH": f"{home}/bin:{os.defpath}"}


def releases_in(root):
    return {path.read_bytes().partition(b"Version=")[2][:5].decode() for path in root.rglob("*.o")}


def environment_of(call):
    # The shell adds these itself.
    env = psutil.Process(call.pid).environ()
    return {name: value for name, value in env.items() if name not in ("PWD", "OLDPWD", "SHLVL", "_")}


def test_memory_learned_from_a_run_limits_how_many_compiles_start(farm, cv, gate):
    cv.control({"match": ".", "do": "ok", "mb": 150})
    farm.worker("a", slots=3, FARM_MEMORY="300MiB")
    gate.hold("a")
    build = farm.submit(THREE, FARM_DEFAULT_MEMORY="1MiB")
    gate.call(3)
    gate.release()
    build.wait()

    gate.hold("a")
    build = farm.submit(THREE, "--no-cache", FARM_DEFAULT_MEMORY="1MiB")
    gate.call(4)
    farm.let_beat("a", 2)
    assert len(gate.calls) == 4
    gate.release()
    farm.finish(build, THREE)


def test_an_idle_host_starts_one_compile_that_is_larger_than_its_memory(farm, gate):
    gate.hold("a")
    farm.worker("a", slots=2, FARM_MEMORY="1GiB")
    build = farm.submit(TWO, FARM_DEFAULT_MEMORY="1TiB")
    gate.call(1)
    farm.let_beat("a", 2)
    assert len(gate.calls) == 1
    gate.release()
    farm.finish(build, TWO)


def test_a_compile_gets_only_the_allowed_variables(site, farm, gate):
    gate.hold("a")
    site.env |= {"FARM_PASS_ENV": "LICENCE,FARM_REDIS_URL,ASCEND_CUSTOM_OPP_PATH", "LICENCE": "granted"}
    own = {"PATH": f"{sys.prefix}/bin:{site.env['PATH']}", "VIRTUAL_ENV": sys.prefix, "HI_PYTHON": "python3"}
    farm.worker("a", ASCEND_CUSTOM_OPP_PATH="/workers/own", TOKEN="secret", **own)
    build = farm.submit(ONE)
    env = environment_of(gate.call(1))
    optional = {
        "LD_LIBRARY_PATH",
        "PYTHONPATH",
        "PYTHONUSERBASE",
        "ASCEND_OPP_PATH",
        "ASCEND_CUSTOM_OPP_PATH",
    }
    assert env.keys() - optional == {
        *("PATH", "HOME", "TMPDIR", "ASCEND_HOME_PATH", "HI_PYTHON", "LICENCE"),
        *("ASCEND_SLOG_PRINT_TO_STDOUT", "BIN_FILENAME_HASHED", "TILINGKEY_PAR_COMPILE", "BISHENG_REAL_PATH"),
        "KERNEL_CALL_TOKEN",
    }
    assert "/workers/own" not in str(env) and f"{sys.prefix}/bin" not in env["PATH"].split(":")
    assert all(os.access(f"/proc/{gate.call(1).pid}/root{env[name]}", os.W_OK) for name in ("HOME", "TMPDIR"))
    gate.release()
    farm.finish(build, ONE)


def test_toolkit_env_supplies_the_toolkit_and_serial_keys_get_one_core(site, farm, cv, gate):
    gate.hold("a")
    script = site.folder / "set env.sh"
    lines = [
        f"PATH={site.env['PATH']}",
        f"ASCEND_HOME_PATH={cv.folder}/toolkit",
        "PYTHONPATH=/cann",
        "NOISE=1",
    ]
    script.write_text("".join(f"export '{line}'\n" for line in lines))
    farm.worker("a", "--toolkit-env", script, slots=host.usable_cores(), **NO_TOOLKIT)
    build = farm.submit(ONE, FARM_TILING_KEYS="serial")
    env = environment_of(gate.call(1))
    assert (env["PYTHONPATH"], env["TILINGKEY_PARALLEL_JOB"], env.get("NOISE")) == ("/cann", "1", None)
    gate.release()
    farm.finish(build, ONE)


def test_no_build_mixes_two_toolkit_releases(farm, cv):
    farm.worker("a")
    farm.finish(farm.submit(ONE, **NO_TOOLKIT), ONE)
    farm.worker("b", **second_release(cv))
    said = farm.submit(ONE, **NO_TOOLKIT).wait(2).stderr
    assert "several toolkits: 9.1.0-" in said and ", 9.2.0-" in said and "--toolkit" in said
    ops = f"{ONE},{TWO},{THREE}"
    farm.finish(farm.submit(ops), ops)
    assert releases_in(cv.root) == {"9.1.0"}
    assert farm.submit(ops, "--toolkit", "9.2.0", "--json").wait().json["counts"]["built"] == 6
    assert releases_in(cv.root) == {"9.2.0"}


def test_a_toolkit_that_changes_under_a_worker_discards_its_compiles(farm, cv, gate):
    gate.hold("a")
    a, build = farm.worker("a"), farm.submit(ONE, FARM_WORKER_GRACE=2)
    gate.call(1)
    (cv.folder / "toolkit/compiler/version.info").write_text("Version=9.2.0\n")
    gate.release()
    said = build.wait(3).stdout
    assert "no worker has soc ascend950, toolkit 9.1.0-" in said
    assert not farm.keys("store:v1:results:*") and not releases_in(cv.root)
    logged(a, "toolkit_changed")
    farm.finish(farm.submit(ONE, "--wait"), ONE)
    assert releases_in(cv.root) == {"9.2.0"}


def test_with_no_suitable_worker_a_build_says_what_each_has_or_waits(site, farm, cv):
    site.worker("a", "--soc", "ascend910b")
    farm.worker("b", **second_release(cv))
    # The hour of grace is for workers that were there and left.
    build = farm.submit(ONE, FARM_WORKER_GRACE=3600)
    patient = farm.submit(ONE, "--wait", "--output", site.folder / "other")
    said = build.wait(3).stdout
    assert "no worker has soc ascend950, toolkit 9.1.0-" in said and "--wait" in said
    assert "a: soc ascend910b; toolkit 9.1.0-" in said and "b: soc ascend950; toolkit 9.2.0-" in said
    wait_for(lambda: "Waiting for a worker" in patient.stderr)
    farm.worker("c")
    patient.wait()
    cv.check("--ops", ONE, "--output", site.folder / "other")


def test_a_compiler_finds_the_packages_that_its_user_has_installed(site, farm, gate):
    home = site.folder / "user"
    packages = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": f"{home}/.local"}))
    packages.mkdir(parents=True)
    (packages / "installed_by_user.py").touch()
    gate.spoil("a", f"{os.path.realpath(sys.executable)} -c 'import installed_by_user' || exit")
    farm.worker("a", HOME=home, PYTHONUSERBASE="")
    farm.finish(farm.submit(ONE), ONE)


def test_the_compilers_packages_of_each_python_of_the_user_are_part_of_the_toolkit(site, cv):
    env, ids = cv.env | {"PYTHONUSERBASE": str(site.folder / "user")}, set()
    for version in ("3.10", "3.11", "3.9"):
        package = site.folder / f"user/lib/python{version}/site-packages/{PYTHON_PACKAGES[-1]}"
        package.mkdir(parents=True)
        (package / "__init__.py").write_text("patched = True")
        ids.add(find_toolkit(env, [], site.folder / "digests.json").id)
    assert len(ids) == 3


@pytest.mark.parametrize("who", ["the worker a", "this shell"])
def test_a_variable_that_the_compiler_lacks_is_named_with_pass_env(site, farm, gate, who):
    gate.spoil("a", f'[ "$CPLUS_INCLUDE_PATH" ] || {{ {NO_HEADER}; }}')
    variable = {"CPLUS_INCLUDE_PATH": "/opt/c++"}
    a = farm.worker("a", **variable if who == "the worker a" else {})
    said = farm.submit(ONE, **variable if who == "this shell" else {}).wait(1).stderr
    assert f"CPLUS_INCLUDE_PATH, which {who} has set" in said and "FARM_PASS_ENV=CPLUS_INCLUDE_PATH" in said
    assert "FARM_PASS_ENV=CPLUS_INCLUDE_PATH" in site.farm("doctor", code=None, **variable).stdout

    a.kill()
    site.env |= variable | {"FARM_PASS_ENV": "CPLUS_INCLUDE_PATH"}
    farm.worker("a")
    farm.finish(farm.submit(ONE), ONE)
    assert "toolkit.variables" not in site.farm("doctor", code=None).stdout
