"""The toolkit and labels that a worker has, which can change while it runs."""

import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from farm.board.messages import CANN_LABEL
from farm.cann.compiler.toolkit import Toolkit
from farm.cann.output.lists import RULES_VERSION
from farm.services import local_toolkit
from farm.settings import Settings

PROBE_TIMEOUT = 30


@dataclass(frozen=True)
class Capabilities:
    env: Mapping[str, str]
    toolkit: Toolkit | None
    tags: list[str]

    def has(self, toolkit: str, *, until: float) -> bool:
        """Whether that toolkit stayed on disk as it was when probed, at least until that monotonic time."""
        if self.toolkit is None or self.toolkit.id != toolkit:
            return False
        return not self.toolkit.changed(until=until)

    def without_toolkit(self) -> "Capabilities":
        tags = [tag for tag in self.tags if tag.partition(":")[0] not in ("toolkit", "compiler", CANN_LABEL)]
        return Capabilities(self.env, None, tags)


def probe_capabilities(settings: Settings, *, simulate: bool) -> Capabilities:
    env, toolkit = local_toolkit(settings, simulate=simulate)
    probed = [label for label, command in settings.probes.items() if _succeeds(command, env)]
    tags = [
        *settings.labels,
        *probed,
        f"rules:{RULES_VERSION}",
        *(f"soc:{soc}" for soc in settings.socs),
    ]
    if toolkit:
        tags += [f"toolkit:{toolkit.id}"] + ([] if toolkit.simulated else [CANN_LABEL])
        tags += [f"compiler:{name}" for name in toolkit.compilers]
    return Capabilities(env, toolkit, list(dict.fromkeys(tags)))


def _succeeds(command: Sequence[str], env: Mapping[str, str]) -> bool:
    quiet = subprocess.DEVNULL
    try:
        status = subprocess.call(
            command, env=env, stdin=quiet, stdout=quiet, stderr=quiet, timeout=PROBE_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return status == 0
