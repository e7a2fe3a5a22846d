"""What a compile takes from its host: its C++ headers, and the folders that it must see."""

import os
import subprocess

import pytest

from farm.cann.compiler.needed_folders import needed_folders
from farm.cann.compiler.toolkit import find_toolkit
from farm.errors import FarmError
from farm.system.namespaces import Namespaces, find_commands
from farm.system.view import View
from tests.job_files import program
from tests.unit.cann_trees import append, write


@pytest.fixture
def header(tmp_path):
    return write(tmp_path / "gcc-12/include/c++/cstdint", "header\n")


@pytest.fixture
def env(tmp_path, header):
    home = tmp_path / "cann/9.1"
    write(home / "compiler/version.info", "Version=9.1.0\n")
    program(home / "bin", "asc_opc", "")
    program(home / "bin", "bisheng", f"echo empty_kernel.o: {header}")
    return {"PATH": f"{home}/bin:{os.defpath}", "ASCEND_HOME_PATH": str(home)}


@pytest.mark.parametrize("ignored", [False, True])
def test_only_a_header_that_counts_changes_a_toolkit(tmp_path, env, header, ignored):
    def find():
        return find_toolkit(env, [], tmp_path / "memo", ignore_host_headers=ignored)

    toolkit = find()
    write(header.with_name("of-a-new-package.h"), "new")
    assert not toolkit.changed() and find().id == toolkit.id
    append(header, "changed")
    assert toolkit.changed() == (find().id != toolkit.id) == (not ignored)


def test_the_answer_of_a_killed_compiler_is_not_remembered(tmp_path, env, header):
    flag = write(tmp_path / "short-of-memory", "")
    script = f"test -e {flag} && kill -9 $$; echo empty_kernel.o: {header}"
    program(tmp_path / "cann/9.1/bin", "bisheng", script)
    with pytest.raises(FarmError, match="died of signal 9"):
        find_toolkit(env, [], tmp_path / "memo")
    flag.unlink()
    assert find_toolkit(env, [], tmp_path / "memo").host_headers == [str(header)]


def test_a_compile_sees_what_its_toolkit_leads_to_and_no_more(tmp_path, env, header):
    home, shims = tmp_path / "cann/9.1", tmp_path / "pyenv/shims"
    (home / "opp").symlink_to(write(tmp_path / "cann/opp-9.1/version.info", "linked\n").parent)
    program(tmp_path / "pyenv/versions/3.11", "python3", "echo python")
    program(shims, "python3", f"exec {tmp_path}/pyenv/versions/3.11/python3")
    library = write(tmp_path / "driver/lib64/libascend_hal.so", "library\n")
    beside = write(tmp_path / "gcc-12/lib/gcc/crtbegin.o", "beside\n")
    other = write(tmp_path / "cann/notes", "other\n")
    env |= {"PATH": f"{shims}:{env['PATH']}", "LD_LIBRARY_PATH": str(library.parent)}
    view = View((path, "read") for path in needed_folders(env, find_toolkit(env, [], tmp_path / "memo")))
    script = f"python3; cat {home}/opp/version.info {library} {header} {beside} {other}"
    command = Namespaces(find_commands(), view).command(["/bin/sh", "-c", script], "/", {})
    seen = subprocess.run(command, env=env, capture_output=True, text=True).stdout.split()
    assert seen == ["python", "linked", "library", "header", "beside"]
