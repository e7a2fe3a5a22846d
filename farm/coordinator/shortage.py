"""Decides whether steps that no worker can take go on waiting, and says what they lack."""

from collections.abc import Callable, Iterator

from farm.board.messages import Needs
from farm.coordinator.dispatch import Dispatcher
from farm.coordinator.placement import describe_needs, describe_workers
from farm.coordinator.steps import Step
from farm.services import Services


class Shortage:
    def __init__(self, services: Services, dispatcher: Dispatcher, say: Callable[[str], None]) -> None:
        self._services = services
        self._dispatcher = dispatcher
        self._say = say
        self._awaited: set[Needs] = set()

    def withdraw_hopeless(self) -> Iterator[tuple[Step, str]]:
        """Each step that waits no longer, with the reason."""
        placement, embedded = self._dispatcher.placement, self._services.embedded
        if embedded and not placement.ever_had_workers:
            embedded.check_start()
            return
        # Most steps share one Needs object, whose id is much cheaper than its hash.
        waiting = {id(s.needs): s.needs for s in self._dispatcher.steps if s.record.state == "waiting"}
        for needs in set(waiting.values()):
            if placement.is_hopeless(needs) or (embedded and not placement.was_met(needs)):
                yield from self._withdraw(needs)

    def _withdraw(self, needs: Needs) -> Iterator[tuple[Step, str]]:
        wanted, workers = describe_needs(needs), describe_workers(self._dispatcher.placement.workers)
        is_remote = self._services.is_remote
        patient = self._services.settings.wait and is_remote
        fix = "Start such a worker, or pass --wait." if is_remote else "Use a farm that has one."

        def is_lost(step: Step) -> bool:
            return step.record.state == "waiting" and (step.optional or not patient)

        for step in self._dispatcher.withdraw(needs, is_lost):
            yield step, f"no worker has {wanted}" + ("" if step.optional else f". {fix} {workers}")
        if patient and needs not in self._awaited:
            self._awaited.add(needs)
            self._say(f"Waiting for a worker with {wanted}. {workers}")
