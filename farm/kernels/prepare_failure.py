"""Says whose fault it is that a program has failed to prepare a tree."""

import os
import shlex
from collections.abc import Sequence

from farm.cann.compiler.log import excerpt, read_log
from farm.cann.prepare.targets import Phase
from farm.errors import Exit, FarmError, InputError
from farm.system.commands import CommandFailed


class PreparingFailed(FarmError):
    def __init__(self, message: str, diagnostics: str, exit_code: Exit) -> None:
        super().__init__(message)
        self.diagnostics, self.exit_code = diagnostics, exit_code


def explained(
    error: CommandFailed, command: Sequence[str], phase: Phase, log: str, *, has_toolkit: bool
) -> FarmError:
    if error.status is None:
        return InputError(str(error))
    program = shlex.join(command) if phase == "command" else os.path.basename(command[0])
    found, shown, ending = read_log(log), excerpt(log), f"`{program}` exited with {error.status}."
    killed = f"`{program}` died of signal {-error.status}" if error.status < 0 else found.killed
    if host_fault := found.disk_full or killed:
        return PreparingFailed(f"{host_fault}. Check this host's disk and memory.", shown, Exit.FARM)
    if phase == "configure" and not has_toolkit:
        advice = "ASCEND_HOME_PATH is not set: source the toolkit's set_env.sh first."
    elif found.diagnostic:
        return PreparingFailed(found.diagnostic, shown, Exit.FAILED)
    elif phase == "configure":
        advice = "The setting `cmake_args` adds options, and `prepare` names a command to run instead."
    elif phase == "command":
        advice = "It comes from the setting `prepare`."
    elif "--target" in command and "No rule to make target" in log:
        advice = "No operator may support this SOC. A fork with other targets can set `prepare_targets`."
    else:
        return PreparingFailed(ending, shown, Exit.FAILED)
    return PreparingFailed(f"{ending} {advice}", shown, Exit.BAD_INPUT)
