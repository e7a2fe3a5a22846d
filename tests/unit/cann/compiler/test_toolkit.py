import os
import re
import sys

import pytest

from farm.cann.compiler.environment import compiler_environment
from farm.cann.compiler.toolkit import ARCH, find_toolkit
from farm.errors import InputError

READ_BY_A_COMPILE = [
    "bin/asc_opc",
    "bin/bisheng",
    "bin/ld.lld",
    "compiler/version.info",
    "include/version/asc_devkit_version.h",
    "opp/vendors/config.ini",
    "opp/vendors/acme/op_impl/ai_core/tbe/op_tiling/liboptiling.so",
    "opp/built-in/op_impl/ai_core/tbe/config/ascend950/aic-ascend950-ops-info.json",
    f"opp/built-in/op_impl/ai_core/tbe/op_tiling/lib/linux/{ARCH}/liboptiling.so",
    "bin/opc",
    "bin/llvm-objcopy",
    f"{ARCH}-linux/asc/impl/basic_api/kernel_utils.h",
    f"{ARCH}-linux/tikcpp/tikcfw/kernel_operator.h",
    "compiler/tikcpp/tikcfw/kernel_operator.h",
    "include/ascendc/basic_api/kernel_tensor.h",
    "pkg_inc/op_common/op_kernel/math_util.h",
    "lib/clang/15.0.5/include/__clang_cce_types.h",
    "python/site-packages/asc_op_compile_base/asc_op_compiler/compile_op.py",
    "python/site-packages/opc_tool/opc.py",
    "opp/built-in/op_impl/ai_core/tbe/impl/util/platform_adapter.py",
    f"{ARCH}-linux/data/platform_config/Ascend910B1.ini",
    "share/info/metadef/version.info",
]


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def install(home, version="9.1.0"):
    put(home / "bin/asc_opc", "launcher")
    put(home / "bin/bisheng", "compiler")
    put(home / "compiler/version.info", f"\ufeffVersion={version}\r\n")
    put(home / f"{ARCH}-linux/ascend_toolkit_install.info", f"version={version}\npath={home}\n")
    return home


def find(home, extra=(), **variables):
    env = {"PATH": f"{home}/bin", "ASCEND_HOME_PATH": str(home), **variables}
    return find_toolkit(env, extra, home.parent / "memo.json")


def test_no_launcher_means_no_toolkit(tmp_path):
    assert find(tmp_path / "absent") is None


def test_id_suits_a_queue_name_and_ignores_the_install_path(tmp_path):
    one, two = (find(install(tmp_path / name, "8.0 RC/1")) for name in ("one", "two"))
    assert one.id == two.id
    assert re.fullmatch(r"8\.0_RC_1-[0-9a-f]{16}", one.id)
    assert not one.simulated


@pytest.mark.parametrize("name", READ_BY_A_COMPILE)
def test_file_that_changes_or_appears_makes_another_toolkit(tmp_path, name):
    home = install(tmp_path / "cann")
    before = find(home)
    put(home / "bin/__pycache__/idle.pyc", "")
    assert not before.changed()
    put(home / name, "something else")
    assert before.changed()
    assert find(home).id != before.id


@pytest.mark.parametrize("name", READ_BY_A_COMPILE)
def test_a_patch_by_hand_changes_the_id(tmp_path, name):
    home = install(tmp_path / "cann")
    put(home / name, "one=1")
    before = find(home)
    put(home / name, "one=2")
    os.utime(home / name, (0, 0))
    assert before.changed() and find(home).id != before.id


def test_a_toolkits_place_links_and_bytecode_do_not_set_it_apart(tmp_path):
    homes = [install(tmp_path / name) for name in ("one", "two")]
    for home in homes:
        put(home / f"{ARCH}-linux/include/a.h", "header")
        (home / "include").symlink_to(home / f"{ARCH}-linux/include")
        (home / "include/loop").symlink_to(home / "include")
        put(home / "python/site-packages/tbe/a.py", "code")
        put(home / "python/site-packages/tbe-1.dist-info/direct_url.json", str(home))
    one = find(homes[0])
    put(homes[0] / "python/site-packages/tbe/__pycache__/a.pyc", "")
    assert not one.changed()
    assert one.id == find(homes[1], PYTHONPATH=f"{homes[1]}/python/site-packages").id


def test_the_compilers_packages_count_wherever_pythonpath_has_them(tmp_path):
    home, packages = install(tmp_path / "cann"), tmp_path / "packages"
    put(packages / "numpy/a.py", "")
    assert find(home, PYTHONPATH=str(packages)).id == find(home).id
    put(packages / "tbe/a.py", "")
    assert find(home, PYTHONPATH=str(packages)).id != find(home).id


def test_repointed_link_is_noticed(tmp_path):
    latest = tmp_path / "latest"
    latest.symlink_to(install(tmp_path / "old"))
    before = find(latest)
    latest.unlink()
    latest.symlink_to(install(tmp_path / "new", "9.2.0"))
    assert before.changed()
    assert find(latest).version == "9.2.0"


def test_extra_variable_joins_the_fingerprint_without_being_shown(tmp_path):
    home = install(tmp_path / "cann")
    one, two = (find(home, ["LICENCE"], LICENCE=value) for value in ("secret1", "secret2"))
    assert one.id != two.id
    assert "secret" not in repr(one)


def test_trees_own_opp_folder_is_not_part_of_the_toolkit(tmp_path):
    home = install(tmp_path / "cann")
    put(tmp_path / "build/CMakeCache.txt", "")
    put(tmp_path / "build/opp/vendors/config.ini", "")
    assert find(home, ASCEND_OPP_PATH=f"{tmp_path}/build/opp").id == find(home).id


@pytest.mark.parametrize("bad_memo", ["{", "[]", '{"x": 1}'])
def test_large_file_is_hashed_once_and_a_bad_memo_is_ignored(tmp_path, bad_memo):
    home, memo = install(tmp_path / "cann"), tmp_path / "memo.json"
    put(home / "bin/bisheng", "x" * (2 << 20))
    memo.write_text(bad_memo)
    digest = find(home).parts["bisheng"]
    memo.write_text(memo.read_text().replace(digest, "remembered"))
    assert find(home).parts["bisheng"] == "remembered"
    put(home / "bin/bisheng", "y" * (2 << 20))
    assert find(home).parts["bisheng"] not in (digest, "remembered")


def test_only_allowed_variables_reach_a_compile(monkeypatch):
    listed = ["FARM_REDIS_URL", "ASCEND_CUSTOM_OPP_PATH", "MAKEFLAGS", "WANTED"]
    for name in (*listed, "UNLISTED", "HI_PYTHON"):
        monkeypatch.setenv(name, "x")
    assert compiler_environment(None, listed).keys() & {*listed, "UNLISTED", "HI_PYTHON"} == {
        "WANTED",
        "HI_PYTHON",
    }


@pytest.mark.skipif(sys.prefix == sys.base_prefix, reason="needs a virtualenv")
def test_path_leaves_out_the_farms_virtualenv(monkeypatch):
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin/:/usr/bin")
    assert compiler_environment(None)["PATH"] == "/usr/bin"


def test_script_is_sourced_and_its_failure_reported(tmp_path):
    script = tmp_path / "set env; $x.sh"
    script.write_text('echo hello\nexport ASCEND_HOME_PATH=$(dirname "${BASH_SOURCE[0]}") PATH=/a=b\n')
    env = compiler_environment(script)
    assert (env["ASCEND_HOME_PATH"], env["PATH"]) == (str(tmp_path), "/a=b")
    script.write_text("echo no driver; exit 0\n")
    with pytest.raises(InputError, match="no driver"):
        compiler_environment(script)
