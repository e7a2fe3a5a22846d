"""The sources of a call that comes from no tree."""

import itertools
import os
import random
import runpy
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from farm.action import SANDBOX
from farm.cann.inputs.caller import Caller
from farm.cann.inputs.script import read_script
from farm.cann.inputs.sources import SourceScanner
from farm.errors import InputError
from farm.store.snapshot import Snapshot
from tests.unit.cann.inputs.test_sources import GENERATED, NAMES, write

SCRIPT = "build/work/dynamic/Op.py"
FOLDERS = ("op", "op/impl", "common", "third/a/include", "third/b", "build/work/ascendc/common", "build/gen")


def scan(root, options=(), snapshot=None, **variables):
    text = f"import os\nHERE = os.path.dirname(__file__)\n{NAMES}options = [{', '.join(options)}]\n"
    write(root, {SCRIPT: text})
    caller = Caller(root, {"BUILD_KERNEL_SRC": "op/op.cpp"} | {k: str(v) for k, v in variables.items()})
    return SourceScanner(None, snapshot or Snapshot(), caller=caller).sources(root / SCRIPT)


def preprocess(script, variables, cwd):
    options = [
        option.replace("$ROOT", variables.get("ROOT", "")) for option in runpy.run_path(script)["options"]
    ]
    command = ["g++", "-E", "-P", *options, variables["BUILD_KERNEL_SRC"]]
    return subprocess.check_output(command, env={"PATH": os.environ["PATH"], **variables}, cwd=cwd)


def random_project(root, seed):
    """Headers that reach each other by relative paths and through each kind of search folder."""
    chance = random.Random(seed)
    headers = [f"{chance.choice(FOLDERS)}/h{number}.h" for number in range(8)]
    searched = chance.sample(FOLDERS, 4)
    for path in ["op/op.cpp", *headers]:
        lines = ["#pragma once", f"in {os.path.basename(path)}"][path.endswith(".cpp") :]
        for other in chance.sample(headers, 2):
            start = chance.choice([os.path.dirname(path), *searched])
            way = os.path.relpath(other, start)
            lines.append(f'#include "{way}"' if start == os.path.dirname(path) else f"#include <{way}>")
        write(root, {path: "\n".join(lines)} | {f"{folder}/unused.h": "" for folder in FOLDERS})
    options = [
        f'"-I{root}/{searched[0]}"',
        f'"-I$ROOT/{searched[1]}"',
        f'"-I" + os.path.dirname(os.path.dirname(os.path.dirname(HERE))) + "/{searched[2]}"',
    ]
    return chance.sample(options, 3), {"ROOT": str(root), "CPATH": f"{root}/{searched[3]}"}


@pytest.mark.parametrize("seed", range(15))
def test_a_sandbox_compiles_as_the_project_does_wherever_that_lies(tmp_path, seed):
    snapshot, found = Snapshot(), []
    for root in (tmp_path / "here", tmp_path / "far/away"):
        options, variables = random_project(root, seed)
        found.append(scan(root, options[: seed % 3 + 1] if seed % 2 else options, snapshot, **variables))
    assert found[0] == found[1]
    sources, sandbox = scan(root, options, snapshot, **variables), tmp_path / "sandbox"
    assert not any(path.endswith("unused.h") for path in sources.inputs.files)
    for folder in sources.inputs.folders:
        (sandbox / folder).mkdir(parents=True)
    files = {path: snapshot.read(file.digest).decode() for path, file in sources.inputs.files.items()}
    write(
        sandbox, files | {path: text.replace(SANDBOX, str(sandbox)) for path, text in sources.texts.items()}
    )
    expected = preprocess(root / SCRIPT, variables | {"BUILD_KERNEL_SRC": "op/op.cpp"}, root)
    root.rename(tmp_path / "gone")
    env = {name: value.replace(SANDBOX, str(sandbox)) for name, value in sources.env.items()}
    assert preprocess(sandbox / sources.script, env, sandbox) == expected


def test_folders_that_do_not_reach_each_other_keep_no_trace_of_where_they_lie(tmp_path):
    write(tmp_path, {"op/op.cpp": "#include <a.h>", "far/away/a.h": "", "idle/b.h": ""})
    sources = scan(tmp_path, CPATH=f"idle:{tmp_path}/far/away:/usr/local/Ascend/include")
    assert sources.inputs.files.keys() == {"sources/0/dynamic/Op.py", "sources/1/op.cpp", "sources/2/a.h"}
    assert sources.env["CPATH"] == f"{SANDBOX}/sources/2:/usr/local/Ascend/include"
    assert sources.mounts.host_path("sources/2/a.h") == tmp_path / "far/away/a.h"


def test_a_library_near_the_script_stays_near_it(tmp_path):
    write(tmp_path, {"op/op.cpp": "", "build/op_tiling/liboptiling.so": ""})
    sources = scan(tmp_path)
    assert (sources.script, *sources.watched) == (
        "sources/0/work/dynamic/Op.py",
        "sources/0/op_tiling/liboptiling.so",
    )


def test_a_variable_in_an_option_is_part_of_the_sources(tmp_path):
    write(tmp_path, {"op/op.cpp": ""})
    one, two = (scan(tmp_path, ['"-DLEVEL=${LEVEL}"'], LEVEL=level, OTHER=level) for level in "12")
    assert one != two == scan(tmp_path, ['"-DLEVEL=${LEVEL}"'], LEVEL=2)


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ('"-Iop"', "starts at the caller's folder"),
        ('"-DX=$(ODD)"', "Give it a plain value"),
        ('os.environ.get("ODD", "")', "reads the variable ODD"),
        ('"-I" + os.path.join("ROOT", "op")', "puts together from pieces"),
        ('"-IROOT/a,b"', "has a comma"),
        ('"-IROOT", "-I" + os.path.join(HERE, unknown)', "the build itself lies in that folder"),
    ],
)
def test_what_a_sandbox_cannot_have_is_refused(tmp_path, option, said):
    write(tmp_path, {"op/op.cpp": "", "a,b/a.h": ""})
    with pytest.raises(InputError, match=said):
        scan(tmp_path, [option.replace("ROOT", str(tmp_path))], ODD='a"b')


def test_a_project_within_the_toolkit_is_refused(tmp_path):
    write(tmp_path, {SCRIPT: NAMES})
    with pytest.raises(InputError, match="lies within the toolkit"):
        SourceScanner(None, Snapshot(), toolkit_home=tmp_path).sources(tmp_path / SCRIPT)


def test_an_empty_entry_of_cpath_is_the_callers_folder_if_that_has_a_header(tmp_path):
    write(tmp_path, {"op/op.cpp": "#include <a.h>"})
    assert "CPATH" not in scan(tmp_path, CPATH=":/none").env
    write(tmp_path, {"a.h": ""})
    assert scan(tmp_path, CPATH=":/none").env["CPATH"] == f"{SANDBOX}/sources/0"


def test_scripts_can_be_read_in_several_threads_at_once():
    class Garbage:
        """Collecting it runs Python code, which lets another thread in while one is parsing."""

        def __init__(self):
            self.itself = self

        def __del__(self):
            time.sleep(0)

    def read(number, depth):
        Garbage()
        return (
            read(number, depth - 1) if depth else read_script(f"{GENERATED * 5}# {number}".encode(), "op.py")
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(script.sources for script in pool.map(read, range(200), itertools.cycle(range(1, 8))))
