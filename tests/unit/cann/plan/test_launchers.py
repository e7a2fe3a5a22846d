from pathlib import Path

import pytest

from farm.cann.plan.invocation import Invocation
from farm.cann.plan.launchers import guessed_args, launchers_beside

FLAGS = ["--main_func=f", "--output=.", "--impl_mode=", "--kernel-template-input=A=1;B=(2)"]
WORDS = '  --main_func=f     --output=$2 --impl_mode="" --kernel-template-input="A=1;B=(2)"'


def guesses(folder, text, script="/b/src/add/Add.py", name="Mul-mul-0.sh"):
    (folder / name).write_text(text)
    (folder / "build.sh").write_text(text)
    call = Invocation(
        Path(script), Path("/b/bin/add"), folder, "Add", "ascend910b", (), folder / "K_param.json"
    )
    return [args for launcher in launchers_beside(call) for args in guessed_args(launcher, "opc", call)]


@pytest.mark.parametrize(
    "line", ["opc $1 {}", "res=$(opc $1 {} )", 'res=$(opc "${{1}}" {} 2>&1)', "opc $1 \\\n {} | tee log"]
)
def test_the_call_is_found_however_the_launcher_runs_it(tmp_path, line):
    text = f"#!/bin/bash\n# opc $1 --old\necho start\n{line.format(WORDS)}\necho 'done\n"
    assert guesses(tmp_path, text) == [["/b/src/mul/Mul.py", *FLAGS]]


@pytest.mark.parametrize("line", ["asc_opc $1 --a=1", "opc $1 --soc_version=$SOC", 'opc $1 --a="1', "\0\xff"])
def test_another_compiler_or_an_unknown_value_gives_no_guess(tmp_path, line):
    assert guesses(tmp_path, line) == []


@pytest.mark.parametrize(
    ("script", "name", "guessed"),
    [
        ("/b/src/Add.py", "Mul-mul-0.sh", ["/b/src/Mul.py"]),
        ("/b/dynamic/add.py", "Mul-mul-0.sh", ["/b/dynamic/mul.py"]),
        ("/b/any.py", "Add-add-7.sh", ["/b/any.py"]),
        ("/b/any.py", "Mul-mul-0.sh", []),
    ],
)
def test_a_script_is_expected_where_the_callers_own_lies(tmp_path, script, name, guessed):
    assert [args[0] for args in guesses(tmp_path, "opc $1 --a=1", script, name)] == guessed
