"""What is expected of a step, from history and from the running build."""

import math
import time
from pathlib import Path

import pytest

from farm.action import Result, TilingKeyCounts, digest_of
from farm.board.messages import PROTOCOL, SAMPLE_RANK, Demand, Needs, WorkerInfo, WorkLeft
from farm.coordinator.estimates import Estimates
from farm.coordinator.graph import Step, Target
from farm.coordinator.placement import Placement
from farm.coordinator.time_left import seconds_left
from farm.journal import SlotUse, StepRecord
from farm.store.caches import Caches
from farm.store.directory import DirectoryBackend
from farm.store.history import History
from farm.store.store import Store

DEFAULT_MEMORY = 77


@pytest.fixture
def store(tmp_path):
    return Store(DirectoryBackend(tmp_path))


def estimates_after(store, *, simulated=False, **runs):
    """As the next build sees them, after kernels of Op have run with these seconds and bytes."""
    history, digest = History(Caches(store, Path()), simulated=simulated), digest_of(b"")
    for name, (seconds, memory) in runs.items():
        figures = {"worker": "w", "seconds": seconds, "memory": memory, "opened_watched": True}
        history.note("soc", "Op", name, Result(action=digest, outputs={}, log=digest, **figures))
    history.save_later()()
    return Estimates(History(Caches(store, Path()), simulated=simulated), DEFAULT_MEMORY)


def kernels(names, operator="Op", **needs):
    steps = [Step(name, Needs(kind="compile", **needs), action=None, timeout=1) for name in names]
    target = Target(operator, "soc", steps)
    for step in steps:
        step.target = target
        step.record = StepRecord(number=0, kind="compile", name=step.name, target=operator, scope="soc")
    return steps


def demand(queued=0, running=(), soc=None, **fields):
    needs = Needs(kind="compile", tags=(f"soc:{soc}",) if soc else ())
    work = [WorkLeft(needs=needs, queued=queued, running={"w": running})]
    usual = {"build": "b", "owner": "o", "user": "other", "priority": "interactive", "opened": 0}
    return Demand(work=work, **usual | fields)


def time_left(estimates, steps, slots, *others, priority="interactive", reserved=0, **options):
    placement = Placement(grace=0)
    worker = WorkerInfo(name="w", protocol=PROTOCOL, slots=slots, cores=slots, interactive_slots=reserved)
    placement.observe([worker] if slots else [])
    for step in steps:
        step.record.worker = "w"
    own = demand(user="me", opened=1, priority=priority)
    return seconds_left(estimates.left(steps), own, others, placement, **options)


def test_a_kernel_is_like_its_last_run_or_else_like_its_operators_others(store):
    estimates = estimates_after(store, a=(10, 100), b=(30, 500))
    steps = kernels("abc") + kernels("a", "Other")
    assert list(map(estimates.duration, steps)) == [(10, 10), (30, 30), (20, 20), None]
    assert [estimates.memory(step) for step in steps] == [120, 600, 600, DEFAULT_MEMORY]
    assert estimates.rank(steps) == 60
    assert estimates.memory(*kernels("a", memory=5)) == 5


def test_a_kernel_that_is_still_running_speaks_for_the_others(store):
    estimates, (running, waiting) = estimates_after(store), kernels("ab")
    assert estimates.duration(waiting) is None
    running.record.state, running.record.started = "running", time.time() - 1000
    estimates.forget_typical()
    assert estimates.duration(waiting).work >= 1000
    assert estimates.memory(waiting) == DEFAULT_MEMORY
    assert time_left(estimates, [running, waiting], 1) is None


def test_urgent_steps_go_before_all_others_and_in_turn(store):
    estimates, (short, long) = estimates_after(store, a=(1, 1), b=(900, 1)), kernels("ab")
    short.urgent = long.urgent = True
    first, second = estimates.rank([short]), estimates.rank([long])
    assert estimates.rank([short]) == first > second > 2 * SAMPLE_RANK


def test_the_time_left_is_the_work_per_slot_or_the_longest_step(store):
    estimates, unknown = estimates_after(store, a=(10, 1), b=(30, 1)), kernels("a", "Other")
    steps = kernels("ab") + unknown
    assert [time_left(estimates, steps, slots) for slots in (0, 1, 8)] == [None, 60, 30]
    assert time_left(estimates, unknown, 1) is None


@pytest.mark.parametrize(
    ("slots", "others", "priority", "seconds"),
    [
        (1, [demand(running=[100])], "interactive", 140),
        (2, [demand(running=[100])], "interactive", 40),
        (2, [demand(running=[math.inf])], "interactive", 40),
        (1, [demand(running=[math.inf])], "interactive", None),
        (4, [demand(running=[100] * 4)], "interactive", 110),
        # An equal share, however many builds the other user has.
        (2, [demand(900)], "interactive", 40),
        (2, [demand(900)] * 5, "interactive", 40),
        (2, [demand(math.inf)], "interactive", 40),
        (2, [demand(10)], "interactive", 25),
        # One slot cannot be shared, and the earlier build keeps it.
        (1, [demand(900)], "interactive", 940),
        (1, [demand(900, user="me")], "interactive", 940),
        (2, [demand(900, priority="nightly")], "interactive", 20),
        (2, [demand(900)], "nightly", 470),
        (2, [demand(900, soc="of-no-worker")], "nightly", 20),
    ],
)
def test_the_time_left_allows_for_other_builds(store, slots, others, priority, seconds):
    estimates = estimates_after(store, **dict.fromkeys("abcd", (10, 1)))
    assert time_left(estimates, kernels("abcd"), slots, *others, priority=priority) == seconds


def test_the_time_left_allows_for_reserved_slots_cores_and_memory(store):
    estimates, steps = estimates_after(store, **dict.fromkeys("abcd", (10, 1))), kernels("abcd")
    for running, seconds in [([100], 40), ([100, 5], 45)]:
        assert (
            time_left(estimates, steps, 2, demand(running=running), priority="nightly", reserved=1) == seconds
        )
    assert time_left(estimates, kernels("abcd", cores=4), 8) == 20
    steps[0].record.state, steps[0].record.started = "running", time.time()
    assert time_left(estimates, steps, 8, lacks_room=True) == pytest.approx(40, abs=2)


def test_a_simulated_build_leaves_real_history_alone(store):
    (step,) = kernels("a")
    estimates_after(store, a=(300, 1000))
    assert estimates_after(store, simulated=True, a=(1, 1)).duration(step).work == 1
    assert estimates_after(store).duration(step).work == 300


def test_the_time_left_allows_for_keys_that_spread_are_cached_or_are_done(store):
    history, digest, (step,) = History(Caches(store, Path())), digest_of(b""), kernels("a")
    keys = TilingKeyCounts(total=100, front_end_seconds=2, longest_seconds=3)
    figures = {"worker": "w", "seconds": 202, "memory": 1, "opened_watched": True, "tiling_keys": keys}
    history.note("soc", "Op", "a", Result(action=digest, outputs={}, log=digest, **figures))
    history.save_later()()
    estimates = Estimates(History(Caches(store, Path())), DEFAULT_MEMORY)
    assert [time_left(estimates, [step], slots) for slots in (1, 10, 1000)] == [202, 20.2, 5]
    step.keys_are_cached = True
    assert (time_left(estimates, [step], 1), estimates.rank([step])) == (2, 2)
    step.tiling_keys = "serial"
    assert time_left(estimates, [step], 1000) == 202

    step.tiling_keys, step.record.state, step.record.started = "farm", "running", time.time() - 5000
    step.record.tiling_keys = TilingKeyCounts(total=100, built={"w": 60}, built_seconds=600)
    # Keys wait, so it will get no more slots than it has.
    for running, seconds in [(1, 400), (8, 50), (40, 10)]:
        step.record.slot_uses = [SlotUse("w", slot, 0, 0, 1, "running", "7") for slot in range(running)]
        assert time_left(estimates, [step], 1000) == seconds

    # With no slot at all, it waits for the other builds, and is never overdue.
    slot_uses, step.record.usual_seconds = step.record.slot_uses, 202
    step.record.slot_uses = [SlotUse("w", 0, 0, 0, 1, "built", "7")]
    assert time_left(estimates, [step], 1, demand(900), priority="nightly") == 1300
    assert not estimates.overdue([step])
    step.record.slot_uses = slot_uses

    # However long it has run, it is overdue only when no key has ended for a while.
    step.record.usual_seconds, step.progressed_at = 202, time.time()
    assert not estimates.overdue([step])
    step.progressed_at -= 30
    assert estimates.overdue([step])


def test_the_time_left_follows_this_builds_pace_and_one_step_that_hangs_does_not_set_it(store):
    estimates, steps = estimates_after(store, **dict.fromkeys("abcd", (10, 1))), kernels("abcd")
    for step in steps:
        step.record.usual_seconds = 10
    assert time_left(estimates, steps, 1) == 40
    for _ in range(3):
        estimates.note_built(10, 50)
    assert time_left(estimates, steps, 1) == 200
    running = steps[0].record
    running.state, running.started = "running", time.time() - 55
    steps[0].progressed_at = running.started
    assert not estimates.overdue(steps) and time_left(estimates, steps[:1], 1) > 5
    running.started = steps[0].progressed_at = time.time() - 1000
    assert estimates.overdue(steps) == steps[:1]
    running.overdue = True
    assert time_left(estimates, steps, 1) == pytest.approx(250, abs=10)
    assert time_left(estimates, steps[:1], 1) is None


def test_a_long_build_does_not_undo_what_another_user_has_built_meanwhile(store):
    def noted(user, action):
        history, digest = History(Caches(store, Path()), user=user), digest_of(action)
        figures = {"worker": "w", "seconds": 1, "memory": 1, "opened_watched": True}
        history.note("soc", "Op", "a", Result(action=digest, outputs={}, log=digest, **figures))
        return history.save_later()

    noted("first", b"old")()
    save_long_build = noted("second", b"other")
    noted("first", b"new")()
    save_long_build()
    assert History(Caches(store, Path())).of("soc", "Op").actions_by_user == {
        "first": {"a": digest_of(b"new")},
        "second": {"a": digest_of(b"other")},
    }
