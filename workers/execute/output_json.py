"""Makes an operator's list from its kernels' JSON files. It needs no sandbox and no process."""

import time

from farm.action import Action, Inputs, Result
from farm.cann.actions import LIST_FILE, make_list
from workers.execute.execution import Executor
from workers.run import Failed, Run


def run_output_json(executor: Executor, run: Run, action: Action) -> Result:
    start, files = time.monotonic(), executor.store.get_model(Inputs, action.inputs).files
    contents = executor.store.get_many([file.digest for file in files.values()])
    try:
        listing = make_list(action, dict(zip(files, contents, strict=True)))
    except ValueError as error:
        raise Failed("source", str(error)) from error
    run.seconds = round(time.monotonic() - start, 3)
    return executor.keep(run, [(LIST_FILE, listing, False)])
