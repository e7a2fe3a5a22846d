"""Runs the programs that prepare a tree, into one log, and says whose fault it is if one fails."""

import contextlib
import math
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from farm.cann.compiler.log import excerpt, read_clipped, read_log
from farm.errors import Exit, FarmError, InputError
from farm.settings import Settings
from farm.system.commands import CommandFailed, Commands
from farm.system.files import LOCKED_TREE
from farm.system.host import usable_cores
from farm.system.logging import redact
from farm.system.text import printable

LOGS_KEPT = 20


class PreparingFailed(FarmError):
    def __init__(self, message: str, diagnostics: str, exit_code: Exit) -> None:
        super().__init__(message)
        self.diagnostics, self.exit_code = diagnostics, exit_code


class Shell:
    def __init__(self, root: Path, env: Mapping[str, str], settings: Settings, log: Path) -> None:
        self.log, self._root, self._has_toolkit = log, root, bool(env.get("ASCEND_HOME_PATH"))
        asked = env.get("CMAKE_BUILD_PARALLEL_LEVEL", "")
        self.jobs = min(
            filter(None, [usable_cores(), settings.slots, int(asked) if asked.isdecimal() else 0])
        )
        # With these, ccache finds what was compiled in a checkout at another path.
        self.variables = {
            "CCACHE_BASEDIR": str(root),
            **({} if "CCACHE_HASHDIR" in env else {"CCACHE_NOHASHDIR": "1"}),
        }
        self.variables |= {**env, "CMAKE_BUILD_PARALLEL_LEVEL": str(self.jobs), LOCKED_TREE: str(root)}
        self._commands = Commands(math.inf, self.variables)
        with self.writing():
            log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            log.touch()
            for old in sorted(log.parent.glob("*.log"))[:-LOGS_KEPT]:
                old.unlink(missing_ok=True)

    def note(self, text: str) -> None:
        with self.writing(), open(self.log, "a", encoding="utf-8") as file:
            print(printable(text), file=file)

    def run(self, command: Sequence[str], folder: Path) -> None:
        self.note(f"$ {shlex.join(word for word in command if not word.startswith('--old-file='))}")
        start = self.log.stat().st_size
        try:
            self._commands.run(command, folder, self.log)
        except CommandFailed as error:
            raise self._explained(command, error, self.text(start)) from None

    def stop(self) -> None:
        self._commands.stop()

    def text(self, start: int = 0) -> str:
        with contextlib.suppress(OSError), open(self.log, "rb") as file:
            return redact(read_clipped(file, start))
        return ""

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FarmError(
                f"Cannot prepare {self._root}: {error.filename or self.log}: {error.strerror or error}. "
                "Check the disk space and the permissions, and run again."
            ) from error

    def _explained(self, command: Sequence[str], error: CommandFailed, text: str) -> FarmError:
        if error.status is None:
            return InputError(str(error))
        program, found, shown = os.path.basename(command[0]), read_log(text), excerpt(text)
        is_configuring, is_building = "-S" in command, "--build" in command or "-f" in command
        if (
            host_fault := found.disk_full
            or found.killed
            or (f"{program} was killed" if error.status < 0 else "")
        ):
            return PreparingFailed(f"{host_fault}. Check this host's disk and memory.", shown, Exit.FARM)
        if found.diagnostic and (self._has_toolkit or not is_configuring):
            return PreparingFailed(found.diagnostic, shown, Exit.FAILED)
        named = program if is_configuring or is_building else shlex.join(command)
        ending = f"`{named}` exited with {error.status}."
        if is_configuring and not self._has_toolkit:
            advice = "ASCEND_HOME_PATH is not set: source the toolkit's set_env.sh first."
        elif is_configuring:
            advice = "The setting `cmake_args` adds options, and `prepare` names a command to run instead."
        elif "No rule to make target" in text and "--build" in command:
            advice = "No operator may support this SOC. A fork with other targets can set `prepare_targets`."
        else:
            return PreparingFailed(ending, shown, Exit.FAILED if is_building else Exit.BAD_INPUT)
        return PreparingFailed(f"{ending} {advice}", shown, Exit.BAD_INPUT)
