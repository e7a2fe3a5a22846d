"""Runs the programs that prepare a tree, and keeps their output in one log."""

import contextlib
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from farm.cann.compiler.log import read_clipped
from farm.cann.prepare.targets import Phase
from farm.errors import explaining
from farm.kernels.prepare_failure import explained
from farm.kernels.selection import LOCKED_TREE
from farm.publish.locks import held_variable, wait_for_publishing_in
from farm.publish.output_root import keeping_lists
from farm.settings import Settings
from farm.system.commands import CommandFailed, Commands
from farm.system.host import usable_cores
from farm.system.logging import redact
from farm.system.text import printable

LOGS_KEPT = 20


class PrepareRunner:
    def __init__(
        self, root: Path, env: Mapping[str, str], settings: Settings, log: Path, say: Callable[[str], None]
    ) -> None:
        self._say = say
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

    def run(self, command: Sequence[str], folder: Path, phase: Phase) -> None:
        self.note(f"$ {shlex.join(word for word in command if not word.startswith('--old-file='))}")
        start = self.log.stat().st_size
        try:
            self._commands.run(command, folder, self.log, variables=held_variable())
        except CommandFailed as error:
            raise explained(error, command, phase, self.text(start), has_toolkit=self._has_toolkit) from None

    def keeping_lists(self, root: Path, soc: str) -> contextlib.AbstractContextManager[None]:
        return keeping_lists(root, soc, self._say)

    def wait_for_other_builds(self) -> None:
        wait_for_publishing_in(self._root, self._say)

    def stop(self) -> None:
        self._commands.stop()

    def text(self, start: int = 0) -> str:
        with contextlib.suppress(OSError), open(self.log, "rb") as file:
            return redact(read_clipped(file, start))
        return ""

    def writing(self) -> contextlib.AbstractContextManager[None]:
        fix = f"Check the disk space and the permissions of its build folder and of {self.log.parent}."
        return explaining(f"Cannot prepare {self._root}", fix)
