"""All that is known of the trial compile, as the worker saw it."""

import re
import shlex
import textwrap
from collections import defaultdict
from importlib.resources import files

from pydantic import BaseModel

from farm.action import SANDBOX, Action
from farm.cann.compiler.environment import ALLOWED, CALL_ENV, FINGERPRINTED, SERIAL_KEYS_ENV
from farm.cann.names import ENTRY_FILE, OUTPUT_FOLDER
from farm.journal import StepRecord
from farm.system.text import duration, printable, size

# Any other variable came through pass_env, and may be a secret.
_SHOWN = (*ALLOWED, *FINGERPRINTED, *CALL_ENV, *SERIAL_KEYS_ENV, "HOME", "TMPDIR")
_TOLD = re.compile(r"^farm-doctor (\w+) (.*)\n?", re.MULTILINE)


def traced(action: Action) -> Action:
    """The same compile, under a script that reports from whichever worker runs it, even if it fails."""
    script = files("farm.doctor").joinpath("trace_compile.sh").read_text()
    given = (SANDBOX, f"{SANDBOX}/{OUTPUT_FOLDER}/{action.name}", "|".join([*_SHOWN, *action.env]))
    return action.model_copy(
        update={"args": ("/bin/sh", "-c", script, "trace_compile", *given, *action.args)}
    )


class TrialReport(BaseModel):
    kernel: str
    worker: str
    toolkit: str
    sandbox: str
    cwd: str
    command: list[str]
    environment: dict[str, str]
    entry: str
    # Sizes by path within the sandbox.
    inputs: dict[str, int]
    made: dict[str, int]
    # None if it was stopped.
    exit_status: int | None
    seconds: float
    memory: int
    log: str
    kernel_json: str
    object_sha256: str

    @classmethod
    def of(cls, action: Action, step: StepRecord, log: str) -> "TrialReport":
        told = defaultdict(list)
        for topic, line in _TOLD.findall(log):
            told[topic].append(line)
        sandbox = "".join(told["sandbox"]).replace(" ", "/")
        inputs, after = _sizes(told["before"]), _sizes(told["after"])

        def real(text: str) -> str:
            return text.replace(SANDBOX, sandbox)

        return cls(
            kernel=action.name,
            worker=step.worker,
            toolkit=action.toolkit,
            sandbox=sandbox,
            cwd=f"{sandbox}/{action.cwd}",
            command=list(map(real, action.args)),
            environment=dict(real(line).partition("=")[::2] for line in sorted(told["variable"])),
            entry=action.texts[ENTRY_FILE],
            inputs=inputs,
            made={path: length for path, length in after.items() if inputs.get(path) != length},
            exit_status=int(told["status"][0]) if told["status"] else None,
            seconds=step.seconds,
            memory=step.memory,
            log=real(_TOLD.sub("", log)).strip("\n"),
            kernel_json=real("\n".join(told["json"])),
            object_sha256="".join(told["sum"]).partition(" ")[0],
        )

    def text(self) -> str:
        ending = "stopped" if self.exit_status is None else self.exit_status
        parts = {
            "Kernel": f"{self.kernel}, on worker {self.worker} with toolkit {self.toolkit}",
            "Command": f"cd {shlex.quote(self.cwd)}\n" + " \\\n  ".join(map(shlex.quote, self.command)),
            "Environment": "\n".join(f"{name}={value}" for name, value in self.environment.items()),
            f"Sandbox, {self.sandbox}": _listing(self.inputs),
            f"Input, {ENTRY_FILE}": self.entry,
            "Exit status": f"{ending}, after {duration(self.seconds)}, with a peak of {size(self.memory)}",
            "Log": self.log,
            "Files made": _listing(self.made),
            f"Output, {self.kernel}.json": self.kernel_json,
        }
        blocks = (
            f"{title}:\n{textwrap.indent(body.rstrip() or 'none', '  ')}" for title, body in parts.items()
        )
        return printable("\n".join(blocks))


def _sizes(lines: list[str]) -> dict[str, int]:
    pairs = (line.rpartition(" ")[::2] for line in lines)
    return {path: int(length) for path, length in pairs if length.isdigit()}


def _listing(sizes: dict[str, int]) -> str:
    return "\n".join(f"{length:>11,}  {path}" for path, length in sizes.items())
