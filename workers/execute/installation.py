"""A toolkit, or the lack of one, with all else that its steps get from the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from farm.action import Action, without_host_headers
from farm.cann.compiler.environment import job_environment
from farm.cann.compiler.toolkit import Toolkit
from farm.cann.inputs.toolkit_includes import ToolkitIncludes
from farm.settings import NPU_LABEL
from farm.system import host
from farm.system.namespaces import Namespaces

USES_CARDS = "a job uses Ascend cards, which their driver does not share between isolated jobs."


@dataclass(frozen=True, eq=False)
class Installation:
    env: Mapping[str, str]
    toolkit: Toolkit | None = None
    includes: ToolkitIncludes = field(default_factory=ToolkitIncludes)
    # None if they are not isolated.
    for_compiles: Namespaces | None = None
    for_jobs: Namespaces | None = None
    # As in `WorkerInfo`.
    not_isolated: str = ""

    def for_action(self, action: Action, pass_env: Sequence[str]) -> "Installation":
        if action.kind != "job":
            return self
        own = replace(self, env=job_environment(self.env, pass_env))
        uses_cards = "devices" in action.notes or NPU_LABEL in action.notes.get("requires", "").split(",")
        # The driver takes each mount namespace for a container, which claims all cards that it sees.
        if self.for_jobs and uses_cards and host.has_ascend_driver():
            return replace(own, for_jobs=None, not_isolated=USES_CARDS)
        return own

    def has_toolkit_of(self, action: Action, *, until: float) -> bool:
        """Whether that toolkit stayed on disk as it was when probed, at least until that monotonic time."""
        if not (toolkit := self.toolkit):
            return False
        own = without_host_headers(toolkit.id) if action.kind == "job" else toolkit.id
        return own == action.toolkit and not toolkit.changed(until=until)
