"""The toolkits and labels that a worker has at one moment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from farm.board.messages import CANN_LABEL, ISOLATED, Needs, compiler_tag, release_tag
from farm.cann.output.lists import RULES_VERSION
from farm.settings import Settings
from workers.execute.installation import Installation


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

    def installation_for(self, needs: Needs) -> Installation:
        released = (toolkit for toolkit in self.by_toolkit if release_tag(toolkit) in needs.tags)
        return self.installation(needs.tagged("toolkit") or next(released, None))

    def tags(self, settings: Settings) -> list[str]:
        tags = [*settings.labels, *(label for label in settings.probes if label not in self.failed_probes)]
        tags += [f"rules:{RULES_VERSION}", *(f"soc:{soc}" for soc in settings.socs)]
        tags += [ISOLATED] if self.default.for_jobs else []
        for toolkit in filter(None, (one.toolkit for one in self.by_toolkit.values())):
            tags += [f"toolkit:{toolkit.id}", release_tag(toolkit.id)] + (
                [] if toolkit.simulated else [CANN_LABEL]
            )
            tags += [compiler_tag(name, toolkit.id) for name in toolkit.compilers]
        return list(dict.fromkeys(tags))
