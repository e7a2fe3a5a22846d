"""Makes an operator's list from its kernels' JSON files. It needs no sandbox and no process."""

import time

from farm.action import Action, Inputs, Result
from farm.cann.actions import make_list
from farm.cann.names import LIST_FILE
from workers.execute.execution import Execution, Executor, Failed


def run_output_json(executor: Executor, run: Execution, action: Action) -> Result:
    start, files = time.monotonic(), executor.store.get_model(Inputs, action.inputs).files
    contents = executor.store.get_many([file.digest for file in files.values()])
    try:
        listing = make_list(action, dict(zip(files, contents, strict=True)))
    except ValueError as error:
        raise Failed("source", str(error)) from error
    run.seconds = round(time.monotonic() - start, 3)
    return executor.keep(run, [(LIST_FILE, listing, False)])
