"""What a producer hands to a build: targets, each made of steps."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from farm.action import SANDBOX, Action, Result
from farm.board.messages import CacheUse, Needs
from farm.journal import Delivery, StepRecord


@dataclass(eq=False, slots=True)
class Step:
    name: str
    needs: Needs
    # Called once every step in `after` has its result. An InputError from it fails this step alone.
    action: Callable[[], Action]
    timeout: float
    # Steps of this target or of one added before it.
    after: Sequence["Step"] = ()
    cache: CacheUse = "use"
    # Reported as skipped, not as an error, if no worker meets its needs.
    optional: bool = False
    # Steps of one target with the same value, other than None, are claimed together.
    shard: Hashable = None
    # Somebody is waiting for this very step.
    urgent: bool = False

    # The build fills these in.
    result: Result | None = field(default=None, init=False)
    record: StepRecord = field(init=False)
    target: "Target" = field(init=False)


class Target:
    """Steps whose results are delivered together or not at all: an operator, or a job.

    The methods are called in the build's own thread.
    """

    def __init__(self, name: str, scope: str, steps: Sequence[Step]) -> None:
        self.name = name
        self.scope = scope
        # History stays under this one if a producer narrows the scope that reports show.
        self.history_scope = scope
        self.steps = steps

    def is_ready(self) -> bool:
        """Delivery, and giving up, wait while this is false."""
        return True

    def objection(self, result: Result) -> str | None:
        """Why a step has failed although it ran to the end, if it has."""
        return None

    def deliver(self) -> Delivery | None:
        """Every step has a result. After a MissingBlob, it is called again once they are rebuilt."""
        return None

    def give_up(self) -> Delivery | None:
        """Every step has ended, and some have no result."""
        return None

    def localise(self, text: str) -> str:
        """A message or a log, with its sandbox paths put in the user's terms."""
        return text.replace(f"{SANDBOX}/", "").replace(SANDBOX, ".")

    def name_input(self, path: str) -> str:
        """What the user calls a file of the sandbox."""
        return path
