"""Compiles one kernel."""

from pathlib import Path

from farm.action import Result
from farm.board.messages import Fault
from farm.cann.compiler.environment import CALL_ENV
from farm.cann.compiler.log import read_log
from farm.cann.compiler.outputs import built_files, kernel_problem
from farm.cann.names import OUTPUT_FOLDER
from farm.system.process import Ended
from workers.execute.execution import KILLED_STATUS, Execution
from workers.execute.open_watcher import OpenWatcher
from workers.execute.sandbox import Failed, Sandbox


def run_compile(execution: Execution, sandbox: Sandbox, open_watcher: OpenWatcher, cores: int) -> Result:
    action, output = sandbox.action, sandbox.root / OUTPUT_FOLDER
    execution.fill(sandbox, OUTPUT_FOLDER, writable=False)
    command = execution.command(sandbox, execution.workplace.scratch / "home")
    command.env.update(CALL_ENV, TILINGKEY_PARALLEL_JOB=str(cores))
    with open_watcher.watching((sandbox.root / path).parent for path in action.watched) as was_opened:
        ended = execution.run(sandbox, command)
        opened = was_opened()
    if failure := judge_compile(
        ended, execution.log, output, action.name, disk_is_full=execution.disk_is_full()
    ):
        raise Failed(*failure)
    dumps = [path for pattern in action.outputs for path in sandbox.matching(pattern)]
    return execution.store_result(sandbox.read([*built_files(output, action.name), *dumps]), opened=opened)


def judge_compile(
    ended: Ended, log: str, output: Path, kernel: str, *, disk_is_full: bool
) -> tuple[Fault, str] | None:
    """The exit status proves nothing: the compiler often exits 0 having built nothing, or the wrong thing."""
    findings = read_log(log)
    if ended.timed_out:
        return "timeout", ended.describe()
    if findings.unloadable:
        return "unloadable", "the host cannot load the tiling library"
    problem = f"asc_opc {ended.describe()}" if ended.status else kernel_problem(output, kernel)
    if problem is None:
        return None
    if findings.disk_full or (disk_is_full and not findings.diagnostic):
        return "host", "the scratch disk is full"
    if ended.status < 0 or ended.status == KILLED_STATUS:
        return "killed", problem
    if findings.killed:
        return "killed", f"a child of asc_opc was killed: {findings.killed}"
    if findings.diagnostic:
        return "source", findings.diagnostic
    return "unexplained", problem if ended.status else f"asc_opc exited 0, but {problem}"
