"""The toolkits and labels that a worker has at one moment."""

import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from farm.board.messages import CANN_LABEL, ISOLATED, compiler_tag
from farm.cann.output.lists import RULES_VERSION
from farm.settings import Settings
from workers.execute.isolation import Installation

PROBE_TIMEOUT = 30
MAX_CAUSE_LENGTH = 200


@dataclass(frozen=True)
class Capabilities:
    # For the jobs that name no toolkit.
    default: Installation
    by_toolkit: Mapping[str, Installation] = field(default_factory=dict)
    # These three are as in `WorkerInfo`.
    retired: Sequence[str] = ()
    unserved: Mapping[str, str] = field(default_factory=dict)
    failed_probes: Mapping[str, str] = field(default_factory=dict)

    def installation(self, toolkit: str | None) -> Installation:
        """If that toolkit has gone, its step finds so and goes back to the board."""
        return self.by_toolkit.get(toolkit or "", self.default)

    def tags(self, settings: Settings) -> list[str]:
        tags = [*settings.labels, *(label for label in settings.probes if label not in self.failed_probes)]
        tags += [f"rules:{RULES_VERSION}", *(f"soc:{soc}" for soc in settings.socs)]
        tags += [ISOLATED] if self.default.for_jobs else []
        for toolkit in filter(None, (one.toolkit for one in self.by_toolkit.values())):
            tags += [f"toolkit:{toolkit.id}"] + ([] if toolkit.simulated else [CANN_LABEL])
            tags += [compiler_tag(name, toolkit.id) for name in toolkit.compilers]
        return list(dict.fromkeys(tags))


def failed_probes(settings: Settings, env: Mapping[str, str]) -> dict[str, str]:
    """The cause of each failure, by label."""
    return {label: cause for label, command in settings.probes.items() if (cause := failure_of(command, env))}


def failure_of(command: Sequence[str], env: Mapping[str, str], cwd: str | None = None) -> str:
    """Empty if it succeeds."""
    try:
        done = subprocess.run(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=PROBE_TIMEOUT,
        )
    except OSError as error:
        return f"it cannot be run: {error.strerror}"
    except subprocess.TimeoutExpired:
        return f"it did not end within {PROBE_TIMEOUT} s"
    last_line = done.stdout.decode(errors="replace").strip().rpartition("\n")[2][-MAX_CAUSE_LENGTH:]
    return f"it exited {done.returncode}: {last_line}".removesuffix(": ") if done.returncode else ""
