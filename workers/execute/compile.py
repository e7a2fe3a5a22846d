"""Compiles one kernel, or one of its tiling keys, and judges how that went."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from farm.action import Action, Result
from farm.board.messages import Fault
from farm.cann.actions import compiler_of
from farm.cann.compiler.environment import CALL_ENV, SERIAL_KEYS_ENV
from farm.cann.compiler.log import NO_GIVEN_KEY, ClippedLog, LogFindings, read_log
from farm.cann.compiler.makefile import KeyRecipe
from farm.cann.compiler.outputs import built_files, kernel_problem
from farm.cann.names import OUTPUT_FOLDER
from farm.errors import FarmError
from farm.journal import with_key_note
from farm.store.tiling_keys import CompiledKey, KeyFacts
from farm.system.content import file_content, private_copy
from farm.system.process import Ended, Launch, Watch
from workers.execute.execution import KILLED_STATUS, Abandoned, Execution, Workplace
from workers.execute.open_watcher import OpenWatcher
from workers.execute.sandbox import Failed, Sandbox

# A compiler's or a linker's own verdicts on what it was given.
REFUSALS: tuple[Fault, ...] = ("source", "header", "unexplained")
# Gives the log for the next command in that sandbox.
NewLog = Callable[[Sandbox], ClippedLog]


class KeyFailed(Failed):
    def __init__(self, fault: Fault, message: str, status: int, log: str) -> None:
        super().__init__(fault, message)
        self.status, self.log = status, log


class KeyLauncher:
    """Starts the keys of one sandbox. They share its namespaces, as they would under make."""

    def __init__(self, sandbox: Sandbox, workplace: Workplace) -> None:
        self.sandbox, self.workplace = sandbox, workplace
        self._shared = sandbox.namespaces and workplace.supervisor.shared(sandbox.namespaces, sandbox.cwd)

    def launch(self, launch: Launch, args: list[str]) -> Launch:
        return launch._replace(
            args=args, namespaces=self._shared.for_program(args[0]) if self._shared else None
        )

    def close(self) -> None:
        """For when no key runs any more."""
        if self._shared:
            self._shared.close()


def run_compile(execution: Execution, sandbox: Sandbox, open_watcher: OpenWatcher) -> Result:
    try:
        return _compile_with_sound_keys(execution, sandbox, open_watcher)
    finally:
        if execution.keys:
            execution.keys.save_pack()


def _compile_with_sound_keys(execution: Execution, sandbox: Sandbox, open_watcher: OpenWatcher) -> Result:
    """If asc_opc fails after its tiling keys, any of them may be bad. So none is used again."""
    keys = execution.keys
    # At most twice, since the second run compiles all its keys itself.
    while True:
        try:
            result = _compile_kernel(execution, sandbox, open_watcher)
        except Failed as failure:
            if not (keys and _may_be_an_objects_fault(execution, failure) and keys.discard_keys()):
                raise
            with contextlib.suppress(FarmError):
                execution.say(f"it is tried again with tiling keys of this worker alone, after: {failure}")
        else:
            execution.refused_keys_of = keys.workers_whose_keys_differed() if keys else []
            return result


def _may_be_an_objects_fault(execution: Execution, failure: Failed) -> bool:
    """A linker may refuse a bad object, hang on it or crash. But SIGKILL comes from outside."""
    has_crashed = failure.fault == "killed" and -signal.SIGKILL != execution.status < 0
    return not execution.key_failure and (failure.fault in (*REFUSALS, "timeout") or has_crashed)


def _compile_kernel(execution: Execution, sandbox: Sandbox, open_watcher: OpenWatcher) -> Result:
    action, output, workplace = sandbox.action, sandbox.root / OUTPUT_FOLDER, execution.workplace
    began = time.monotonic()
    execution.fill(sandbox, OUTPUT_FOLDER, writable=False)
    command = sandbox.command(OUTPUT_FOLDER)
    command.env.update(CALL_ENV | SERIAL_KEYS_ENV)
    with open_watcher.watching((sandbox.root / path).parent for path in action.watched) as was_opened:
        ended = (execution.keys or execution).run(sandbox, command)
        opened = was_opened()
    # Without its tiling library, asc_opc may generate what no compiler accepts.
    if execution.key_failure and not read_log(execution.log).unloadable:
        raise execution.key_failure
    if _is_left_out(action, ended, execution.log):
        return execution.store_result(tuple, opened=opened)
    if failure := judge_compile(
        compiler_of(action),
        ended,
        execution.log,
        output,
        action.name,
        disk_is_full=workplace.disk.was_full(began),
    ):
        raise Failed(*failure)
    dumps = [path for pattern in action.outputs for path in sandbox.matching(pattern)]
    return execution.store_result(
        lambda: sandbox.read([*built_files(output, action.name), *dumps]), opened=opened
    )


def _is_left_out(action: Action, ended: Ended, log: str) -> bool:
    selects_keys = any(arg.startswith("--tiling_key=") for arg in action.args)
    return selects_keys and ended.status == 1 and NO_GIVEN_KEY in log and not read_log(log).unloadable


def compile_key(
    recipe: KeyRecipe, launch: Launch, launcher: KeyLauncher, watch: Watch, new_log: NewLog
) -> CompiledKey:
    """Does what make would do for one key. `launch` gives the folder and the variables."""
    sandbox, workplace = launcher.sandbox, launcher.workplace
    with contextlib.suppress(FileNotFoundError):
        os.unlink(sandbox.on_host(recipe.object))
    seconds, began = 0.0, time.monotonic()
    for command in recipe.commands:
        ended = workplace.run(sandbox, launcher.launch(launch, command), output := new_log(sandbox), watch)
        log, seconds = sandbox.anonymise(output.text), seconds + ended.seconds
        # A fallback gives other bytes, so a kill must not lead to it.
        if ended.status <= 0 or read_log(log).killed:
            break
    if ended.status and watch.is_called_off:
        raise Abandoned
    if ended.status and ended.timed_out:
        raise Failed("timeout", with_key_note(ended.describe(), recipe.number))
    sandbox.check_inputs(workplace.cache)
    made = sandbox.on_host(recipe.object)
    if not ended.status and os.path.isfile(made) and (content := file_content(made)):
        # It is saved later, when the link may have removed it.
        kept = private_copy(content, workplace.scratch)
        return CompiledKey(KeyFacts(log=log, seconds=seconds, memory=ended.memory), kept)
    program = os.path.basename(command[0])
    fault, message = _blame(
        program, ended, read_log(log), "it wrote no object.", workplace.disk.was_full(began)
    )
    raise KeyFailed(fault, with_key_note(message, recipe.number), ended.status, log)


def judge_compile(
    program: str, ended: Ended, log: str, output: Path, kernel: str, *, disk_is_full: bool
) -> tuple[Fault, str] | None:
    """The exit status proves nothing: the compiler often exits 0 having built nothing, or the wrong thing."""
    findings = read_log(log)
    if ended.timed_out:
        return "timeout", ended.describe()
    if findings.unloadable:
        return "unloadable", "the host cannot load the tiling library"
    problem = "" if ended.status else kernel_problem(output, kernel)
    return None if problem is None else _blame(program, ended, findings, problem, disk_is_full)


def _blame(
    program: str, ended: Ended, findings: LogFindings, lacking: str, disk_is_full: bool
) -> tuple[Fault, str]:
    """`lacking` says what is wrong with the files, in case the program exited 0."""
    if findings.disk_full or (disk_is_full and not findings.diagnostic):
        return "host", "the scratch disk is full"
    if ended.status < 0 or ended.status == KILLED_STATUS:
        return "killed", f"{program} {ended.describe()}"
    if findings.killed:
        return "killed", f"a child of {program} was killed: {findings.killed}"
    if findings.diagnostic:
        return "header" if findings.may_blame_the_host else "source", findings.diagnostic
    return "unexplained", f"{program} {ended.describe()}" + ("" if ended.status else f", but {lacking}")
