"""Puts steps on the board as shards, keeps their ranks current, and posts them again if Redis forgets."""

import itertools
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from farm.action import Action, digest_of
from farm.board.messages import SAMPLE_RANK, Needs, Shard, Ticket
from farm.coordinator.estimates import Estimates
from farm.coordinator.graph import Step, Target
from farm.coordinator.placement import Placement
from farm.coordinator.posted_steps import PostedSteps
from farm.coordinator.session import BoardUpdate, Session
from farm.services import Services

if TYPE_CHECKING:
    from celery import Celery

# A smaller change of an estimate is not worth telling the board.
REVISE_BEYOND = 0.1


@dataclass(eq=False)
class _Posted:
    shard: Shard
    steps: list[Step]
    # The first of a target that nothing is known of, which goes early so that something is.
    is_sample: bool


class Dispatcher:
    def __init__(
        self,
        services: Services,
        build: str,
        estimates: Estimates,
        on_update: Callable[[BoardUpdate], None],
    ) -> None:
        self.placement = Placement(services.settings.worker_grace)
        self.posted = PostedSteps()
        self.session: Session | None = None
        self._services, self._build = services, build
        self._session_names = (f"{build}/{number}" for number in itertools.count())
        self._estimates = estimates
        self._on_update = on_update
        # The steps that wait for each ticket. Only a build that has one action twice has more than one.
        self._waiting: dict[str, list[Step]] = {}
        self._used_ids: set[str] = set()
        self._revisable: list[_Posted] = []

    @property
    def steps(self) -> list[Step]:
        return [step for steps in self._waiting.values() for step in steps]

    def steps_of(self, ticket: str) -> list[Step]:
        return self._waiting.get(ticket, [])

    def forget(self, ticket: str) -> list[Step]:
        for step in (steps := self._waiting.pop(ticket, [])):
            self.posted.remove(step)
        return steps

    def forget_where(self, condition: Callable[[Step], bool]) -> list[Step]:
        """For steps that the board will never start."""
        return [step for ticket in self._tickets_where(condition) for step in self.forget(ticket)]

    def withdraw(self, needs: Needs, condition: Callable[[Step], bool]) -> list[Step]:
        """Takes waiting steps off the board, where they could otherwise run unseen."""
        assert self.session
        tickets = self._tickets_where(lambda step: step.needs == needs and condition(step))
        withdrawn = self.session.board.withdraw(self.session.name, needs, tickets)
        return [step for ticket in withdrawn for step in self.forget(ticket)]

    def take_off_board(self, steps: set[Step]) -> list[Step]:
        """Returns those that were on it. One that is running goes on, but its outcome is ignored."""
        posted = {step.needs for step in self.steps if step in steps}
        withdrawn = [step for needs in posted for step in self.withdraw(needs, steps.__contains__)]
        return withdrawn + self.forget_where(steps.__contains__)

    def open_session(self) -> Session:
        if self.session is None:
            board = self._services.board
            self.session = Session(board, next(self._session_names), self._services.settings, self._on_update)
            self.placement.observe(board.workers())
        return self.session

    def post(self, work: Sequence[tuple[Step, Action]]) -> None:
        """The actions and their inputs must be in the store."""
        session = self.open_session()
        groups: dict[tuple[Target, Hashable], list[tuple[Step, Ticket]]] = defaultdict(list)
        now = time.time()
        for step, action in work:
            step.progressed_at = now
            self.posted.put(step)
            if ticket := self._ticket(step, action):
                groups[step.target, step if step.shard is None else step.shard].append((step, ticket))
        sampled: set[Target] = set()
        posted = [self._shard(pairs, sampled) for pairs in groups.values()]
        session.post([one.shard for one in posted])
        session.wants_others = True
        self._revisable += posted
        self._wake(Counter(one.shard.needs for one in posted))

    def revise(self) -> None:
        self._estimates.forget_typical()
        self._revisable = [one for one in self._revisable if one.steps[0].record.state == "waiting"]
        changed = []
        for one in self._revisable:
            rank, memory = self._rank(one.steps, one.is_sample), max(map(self._estimates.memory, one.steps))
            if _differs(rank, one.shard.rank) or _differs(memory, one.shard.memory):
                one.shard.rank, one.shard.memory = rank, memory
                changed.append(one.shard)
        if self.session:
            self.session.board.revise(self.session.name, changed)

    def start_over(self) -> list[Step]:
        """Forgets all that was posted. The old session is closed after the steps are posted again."""
        steps = self.steps
        self.session, self._waiting, self._used_ids, self._revisable = None, {}, set(), []
        self.posted.clear()
        return steps

    def _tickets_where(self, condition: Callable[[Step], bool]) -> list[str]:
        return [ticket for ticket, steps in self._waiting.items() if all(map(condition, steps))]

    def _ticket(self, step: Step, action: Action) -> Ticket | None:
        """None if the step joins a ticket that this build has already posted."""
        key = action.key
        # One build's short time limit must not fail another's step, nor its other settings apply to it.
        evictions, made_at = self._services.caches.evictions.reading.for_action(action)
        terms = f"{key} {step.timeout:g} {step.tiling_keys} {evictions} "
        shared = digest_of(terms.encode() + step.needs.encode())[:32]
        if step.cache == "use" and shared in self._waiting:
            self._waiting[shared].append(step)
            step.record.ticket, step.attempts_heard = shared, 0
            return None
        is_own = step.cache != "use" or shared in self._used_ids
        ticket = f"{shared}-{secrets.token_hex(4)}" if is_own else shared
        self._used_ids.add(ticket)
        self._waiting[ticket] = [step]
        step.record.ticket, step.attempts_heard = ticket, 0
        return Ticket(
            id=ticket,
            action=key,
            name=step.name,
            target=step.target.name,
            timeout=step.timeout,
            cache=step.cache,
            tiling_keys=step.tiling_keys,
            build=self._build,
            evictions=evictions,
            made_at=made_at,
        )

    def _shard(self, pairs: Iterable[tuple[Step, Ticket]], sampled: set[Target]) -> _Posted:
        steps, tickets = map(list, zip(*pairs, strict=True))
        first = steps[0]
        is_sample = first.target not in sampled and self._estimates.duration(first) is None
        sampled.add(first.target)
        memory = max(map(self._estimates.memory, steps))
        shard = Shard(tickets=tickets, needs=first.needs, rank=self._rank(steps, is_sample), memory=memory)
        return _Posted(shard, steps, is_sample)

    def _rank(self, steps: list[Step], is_sample: bool) -> float:
        # The more steps a sample speaks for, the sooner its answer is needed.
        return self._estimates.rank(steps) + (SAMPLE_RANK + len(steps[0].target.steps) if is_sample else 0)

    def _wake(self, shards: Counter[Needs]) -> None:
        """A woken slot goes on while there is work, so one message for each idle slot is enough."""
        from farm.board.celery_app import queue_for, wake

        for needs, count in shards.items():
            workers = self.placement.suitable(needs)
            idle = len(workers) if needs.is_auxiliary else sum(w.slots - w.busy for w in workers)
            wake(self._celery, needs.kind, queue_for(needs), min(count, max(idle, 1)))

    @cached_property
    def _celery(self) -> "Celery":
        from farm.board.celery_app import celery_app

        return celery_app(self._services.board.client)


def _differs(new: float, old: float) -> bool:
    return abs(new - old) > REVISE_BEYOND * old
