"""The events on a real board, and the states and exit code that they lead to. The test plays the worker."""

import itertools
import threading
import time

import pytest

from farm.action import Action, Inputs, Result
from farm.board.messages import PROTOCOL, Needs, Offer, Outcome, WorkerInfo
from farm.coordinator.build import Build
from farm.coordinator.graph import Step, Target
from farm.errors import InputError
from farm.journal import INTERRUPTED, Attempt
from farm.services import Services
from farm.settings import Settings
from tests.harness import wait_for

# The steps, the events, the states that the steps end in, and the exit code.
# "b<a" waits for a, "a?" is optional, "a!" needs a label that no worker has, "a*" is auxiliary, and
# "a#" has bad input.
# An event is "verb step", or "verb" alone; a verb that is a fault ends the step with it.
TABLE = [
    ("a b<a", "build a, build b", "built built", 0),
    ("a", "reuse a", "cached", 0),
    ("a b<a", "source a", "failed not_run", 1),
    ("a", "unexplained a", "failed", 1),
    ("a", "timeout a", "timed_out", 1),
    ("a", "host a", "error", 3),
    ("a", "crash a", "error", 3),
    ("a#", "", "failed", 1),
    ("a b", "source a", "failed not_run", 1),
    ("a b", "take a, take b, source a, build b", "failed built", 1),
    ("a b", "take a, take b, source a, return b", "failed not_run", 1),
    ("a b", "take a, take b, host a, source b", "error failed", 1),
    ("a b c*<b", "take a, take b, source a, build b, build c", "failed built built", 1),
    ("a", "return a, retry a, build a", "built", 0),
    ("a", "missing a, build a", "built", 0),
    ("a", "lose a, build a", "built", 0),
    ("a", "lose a, lose a, lose a", "error", 3),
    ("a", "take a, flush, build a", "built", 0),
    ("a!", "", "error", 3),
    ("a!? b<a c", "build c", "skipped skipped built", 0),
    ("a b", "build a, take b, cancel", "built not_run", 130),
    ("a b", "take a, halt, build a", "built not_run", 3),
]
KEEP_GOING = [
    ("a b c<a", "source a, build b", "failed built not_run", 1),
    ("a! b", "build b", "error built", 3),
    ("a! b", "timeout b", "error timed_out", 1),
]


class Worker:
    def __init__(self, services, build):
        self._services, self._board, self._build = services, services.board, build
        self._held, self._tokens = {}, map(str, itertools.count())
        self.beat()

    def beat(self):
        self._board.heartbeat(WorkerInfo(name="w", protocol=PROTOCOL, slots=9), [])

    def do(self, verb, name=None):
        board, redis = self._board, self._board.client.redis
        if name is None:
            return self._do_to_the_build(verb)
        wait_for(lambda: name in self._held or self._claim())
        if verb == "take":
            return None
        claim, ticket = self._held.pop(name)
        if verb == "return":
            return board.hand_back(ticket.id, claim.token)
        if verb == "retry":
            return board.retry(
                ticket.id, claim.token, Attempt(worker="w", fault="killed", message=""), claim.needs, 0
            )
        if verb == "lose":
            redis.zadd(f"farm:board:{PROTOCOL}:leases", {ticket.id: 0})
            redis.hset(f"farm:board:{PROTOCOL}:clock", "grace", 0)
            return self.beat()
        return board.finish(ticket.id, claim.token, self._outcome(verb, ticket), {})

    def _do_to_the_build(self, verb):
        if verb == "cancel":
            wait_for(lambda: self._build.record.counts.get("running"))
            self._services.journals.request_cancel(self._build.record, "the test")
        elif verb == "halt":
            self._board.halt(f"{self._build.record.id}/0")
        else:
            self._board.client.redis.flushall()
            self._held.clear()
            self.beat()

    def _claim(self):
        for beside_slots in (False, True):
            if claim := self._board.claim(Offer(worker="w", beside_slots=beside_slots), next(self._tokens)):
                self._held[claim.leases[0].ticket.name] = claim, claim.leases[0].ticket
                return

    def _outcome(self, verb, ticket):
        if verb not in ("build", "reuse"):
            return Outcome(fault=verb, message=verb)
        (log,) = self._services.store.put(b"")
        result = Result(
            action=ticket.action, outputs={}, log=log, opened_watched=True, worker="w", seconds=1, memory=1
        )
        return Outcome(result=result, reused=verb == "reuse")


def steps_of(words, build):
    steps = {}
    for word in words.split():

        def action(word=word):
            if "#" in word:
                raise InputError("bad input")
            return Action(kind="job", name=word[0], args=(), inputs=build.snapshot.add(Inputs().encode()))

        needs = Needs(kind="output_json" if "*" in word else "job", tags=("rare",) * ("!" in word))
        after = [steps[name] for name in word.partition("<")[2]]
        steps[word[0]] = Step(word[0], needs, action, 60, after, optional="?" in word)
        # So that the board offers them in this order.
        steps[word[0]].urgent = True
    return list(steps.values())


def start_build(site, steps, **settings):
    """Returns the build, its worker, and a list that gets its journal when it ends."""
    given = {"redis_url": site.redis().url, "home": site.folder, "store": str(site.folder / "store")}
    build, journals = Build(Services(Settings(**given, **settings)), "run", ""), []
    # No lease of the worker ends unless an event says so.
    worker = Worker(Services(Settings(**given, lease=3600)), build)
    target = Target("T", "scope", steps_of(steps, build))
    threading.Thread(
        target=lambda: journals.append(build.run(lambda _: build.add(target))), daemon=True
    ).start()
    return build, worker, journals


@pytest.mark.parametrize(
    ("steps", "events", "states", "exit_code", "keep_going"),
    [*((*row, False) for row in TABLE), *((*row, True) for row in KEEP_GOING)],
)
def test_events_lead_to_states_and_an_exit_code(site, steps, events, states, exit_code, keep_going):
    # Only a label that nobody has is given up on.
    _, worker, journals = start_build(
        site, steps, lease=3600, keep_going=keep_going, worker_grace=0.1 if "!" in steps else 3600
    )
    for event in filter(None, events.split(", ")):
        worker.do(*event.split())
    (journal,) = wait_for(lambda: journals)
    assert " ".join(step.state for step in journal.steps.values()) == states
    assert journal.build.exit_code == exit_code


def test_a_submitter_that_is_suspended_just_after_a_renewal_counts_no_work_beyond_its_lease(site):
    build, worker, journals = start_build(site, "a", lease=2, worker_grace=3600)
    worker.do("take", "a")
    wait_for(lambda: build.journal.running)
    board, suspended_at, resumed = build.services.board, [], threading.Event()
    renew = board.renew_build

    def renew_and_stop(*args):
        status = renew(*args)
        suspended_at.append(time.time())
        resumed.wait()
        return status

    board.renew_build = renew_and_stop
    end_of_lease = wait_for(lambda: suspended_at)[0] + build.settings.lease
    wait_for(lambda: time.time() > end_of_lease + 0.5)
    worker.do("flush")
    resumed.set()
    wait_for(lambda: build.journal.steps[0].attempts)
    worker.do("build", "a")
    attempt = wait_for(lambda: journals)[0].steps[0].attempts[0]
    assert attempt.fault == INTERRUPTED and attempt.started + attempt.seconds < end_of_lease + 0.01
