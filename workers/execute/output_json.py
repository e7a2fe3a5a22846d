"""Makes an operator's list from its kernels' JSON files. It needs no sandbox and no process."""

import time

from farm.action import Action, File, Inputs, Result, digest_of
from farm.cann.actions import make_list
from farm.cann.names import LIST_FILE
from workers.execute.execution import Execution
from workers.execute.sandbox import Failed


def run_output_json(execution: Execution, action: Action) -> Result:
    store = execution.workplace.store
    start, files = time.monotonic(), store.get_model(Inputs, action.inputs).files
    contents = list(store.get_blobs([file.digest for file in files.values()]))
    try:
        data = make_list(action, dict(zip(files, contents, strict=True)))
    except ValueError as error:
        raise Failed("source", str(error)) from error
    execution.seconds = round(time.monotonic() - start, 3)
    return execution.store_result(lambda: [(LIST_FILE, File(digest=digest_of(data)), data)])
