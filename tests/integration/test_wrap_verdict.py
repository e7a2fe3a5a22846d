"""The exit code of `farm wrap`, with which its summary, its JUnit and its journal must agree."""

from xml.etree import ElementTree

import pytest

from tests.integration.test_wrap_projects import toolkit  # noqa: F401
from tests.projects.project import Project

WORDS = """
exec &> said
call() { opc src/Mul.py --main_func=mul --input_param=gen/Mul_float16_param.json --soc_version=Ascend910B1 \\
    --impl_mode= --output=${OUT:-out} "$@"; }
real() { SKT_ENABLE=1 call "$@"; }
spoil() { echo '#error' > src/mul.h; }
mend() { echo > src/mul.h; }
"""
LACKS = "The command exited with 0, but its output lacks 1 kernel: Mul_float16."
SCRIPTS = {
    "ignored": ("call; spoil; call; mend; OUT=elsewhere call; true", 1, LACKS),
    "built later": ("spoil; call; mend; call; call --tiling_key=9; true", 0, "succeeded"),
    "built later by the real compiler": (
        "spoil; call; mend; real; real --tiling_key=9; true",
        0,
        "succeeded",
    ),
    "ignored of the real compiler": ("spoil; real; true", 1, f"{LACKS} The real opc exited with"),
    "the command's own": ("call; exit 7", 7, "The command exited with 7."),
}


@pytest.mark.parametrize(("script", "code", "said"), SCRIPTS.values(), ids=SCRIPTS)
def test_every_report_agrees_with_the_exit_code(site, toolkit, script, code, said):  # noqa: F811
    project, junit = Project(site, toolkit, "flat", operators={"mul": 1}), site.folder / "junit.xml"
    project.start().wait()
    work = project.folder / "build/temp.linux/kernels/binary/ascend910b"
    summary = site.farm("wrap", "--junit", junit, "bash", "-c", WORDS + script, cwd=work, code=code).stderr
    assert said in summary and ("succeeded" in summary) == (code == 0) == ("error:" not in summary)
    totals = ElementTree.parse(junit).getroot().attrib
    assert (totals["failures"] == totals["errors"] == "0") == (code == 0)
    journal = site.farm("attach", "last", "--json", code=code).json
    assert (journal["exit_code"], journal["state"]) == (code, "failed" if code else "built")
