"""Which of a build's steps wait on the board and which run, known without a look at each."""

import time

from farm.board.messages import Event, Needs
from farm.coordinator.graph import Step


class PostedSteps:
    def __init__(self) -> None:
        # The inner tables are sets that keep their order. None is empty.
        self.queued: dict[Needs, dict[Step, None]] = {}
        self.running: dict[Step, None] = {}
        # The running steps that wait for something on their worker, with what the worker has said.
        self.held_up: dict[Step, Event] = {}
        # By the monotonic clock: when a step was last heard to run.
        self.last_ran = 0.0

    def put(self, step: Step) -> None:
        """For a step that is new, or whose state has changed."""
        self.remove(step)
        if step.record.state == "running":
            self.running[step], self.last_ran = None, time.monotonic()
        else:
            self.queued.setdefault(step.needs, {})[step] = None

    def remove(self, step: Step) -> None:
        self.running.pop(step, None)
        self.held_up.pop(step, None)
        if steps := self.queued.get(step.needs):
            steps.pop(step, None)
            if not steps:
                del self.queued[step.needs]

    def clear(self) -> None:
        self.queued, self.running, self.held_up = {}, {}, {}
