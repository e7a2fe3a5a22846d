"""Compiles one kernel."""

from farm.action import Result
from farm.cann.actions import OUTPUT_FOLDER
from farm.cann.compiler.log import CALL_ENV
from farm.cann.compiler.outputs import kernel_files
from workers.execute.execution import Executor
from workers.execute.open_watcher import Opens
from workers.execute.sandbox import Sandbox
from workers.run import Failed, Run
from workers.verdict import judge_compile


def run_compile(executor: Executor, run: Run, sandbox: Sandbox, opens: Opens, cores: int) -> Result:
    action, output = sandbox.action, sandbox.root / OUTPUT_FOLDER
    executor.fill(sandbox, OUTPUT_FOLDER, writable=False)
    command = executor.command(run, sandbox, executor.scratch / "home")
    command.env.update(CALL_ENV, TILINGKEY_PARALLEL_JOB=str(cores))
    with opens.watching((sandbox.root / path).parent for path in action.watched) as was_opened:
        ended = executor.execute(run, sandbox, command)
        opened = was_opened()
    if verdict := judge_compile(ended, run.log, output, action.name, disk_is_full=executor.disk_is_full()):
        raise Failed(*verdict)
    dumps = [path for pattern in action.outputs for path in sandbox.matching(pattern)]
    return executor.keep(run, sandbox.read([*kernel_files(output, action.name), *dumps]), opened=opened)
