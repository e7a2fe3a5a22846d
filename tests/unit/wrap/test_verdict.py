import json

import pytest

from farm.cann.plan.invocation import wanted_by
from farm.errors import Cancelled, Crash, Exit, FarmError
from farm.journal import BuildRecord, Journal
from farm.wrap.verdict import Loss, MissingKernels, conclude

CALL = ["Add.py", "--input_param", "add.json", "--output=out", "--core_type=AiCore"]


def test_a_call_that_farm_cannot_serve_still_names_its_kernels(tmp_path):
    missing = MissingKernels()
    assert wanted_by(["--help"], tmp_path) is None
    missing.note(wanted_by(CALL, tmp_path), Loss("no input"))
    assert list(missing.now()) == [(tmp_path / "out", "add.json")]
    entries = [{"bin_filename": name, "inputs": [], "outputs": []} for name in ("Add_1", "Add_2")]
    (tmp_path / "add.json").write_text(json.dumps({"op_type": "Add", "op_list": entries}))
    missing.note(wanted_by(CALL, tmp_path), Loss("failed"))
    assert [name for _, name in missing.now()] == ["Add_1", "Add_2"]
    missing.note(wanted_by(CALL, tmp_path), None)
    assert not missing.now()


@pytest.mark.parametrize(
    ("status", "error", "loss", "ending"),
    [
        (0, None, Loss("no worker", Exit.FARM), (3, "error")),
        (0, FarmError("no Redis"), None, (3, "error")),
        (4, FarmError("no Redis"), None, (4, "error")),
        (2, None, None, (2, "failed")),
        (4, Crash("a bug"), Loss("failed"), (3, "error")),
        (0, Cancelled("Interrupted."), Loss("killed"), (130, "cancelled")),
        (143, Cancelled("Interrupted."), None, (143, "cancelled")),
    ],
)
def test_the_exit_code_and_the_state(tmp_path, status, error, loss, ending):
    build = BuildRecord(id="", command="wrap", title="", owner="", priority="", started=0, updated=0)
    missing = MissingKernels()
    missing.note(wanted_by(CALL, tmp_path), loss)
    conclude(Journal(build, error=error), status, missing, is_interrupted=False)
    assert (build.exit_code, build.state) == ending and build.error
