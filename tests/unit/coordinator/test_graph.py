"""Which steps may go ahead, and when a target is complete."""

import random

import pytest

from farm.action import Result, digest_of
from farm.board.messages import Needs
from farm.coordinator.graph import Graph, Step, Target
from farm.coordinator.recorder import Recorder
from farm.services import Services
from farm.settings import Settings

DIGEST = digest_of(b"")
RESULT = Result(action=DIGEST, outputs={}, log=DIGEST, opened_watched=True, worker="a", seconds=1, memory=1)


@pytest.fixture
def graph():
    return Graph(Recorder(Services(Settings()), "run", "", []), take_off_board=lambda _: [])


def step(name, *after):
    return Step(name, Needs(kind="job"), action=None, timeout=1, after=after)


def added(graph, *steps):
    graph.add(target := Target("T", "scope", steps))
    return target


@pytest.mark.parametrize("seed", range(20))
def test_a_step_is_offered_once_and_only_when_all_before_it_have_succeeded(graph, seed):
    chance, steps = random.Random(seed), []
    for number in range(30):
        steps.append(step(f"s{number}", *chance.sample(steps, min(number, chance.randrange(3)))))
    targets = [added(graph, *steps[start : start + 5]) for start in range(0, 30, 5)]
    running, offered = [], []
    while graph.has_ready or running:
        ready = graph.take_ready()
        assert all(before.result for one in ready for before in one.after)
        running, offered = running + ready, offered + ready
        if running:
            ending = ("built", RESULT) if chance.random() < 0.85 else ("failed", None)
            graph.finish(running.pop(chance.randrange(len(running))), *ending)
    runnable = [one for one in steps if all(before.result for before in one.after)]
    assert sorted(offered, key=steps.index) == runnable
    assert all(one.record.state == "not_run" for one in steps if one not in runnable)
    assert set(graph.complete_targets()) == set(targets)


@pytest.mark.parametrize(
    ("ending", "state", "words"),
    [("failed", "not_run", "did not succeed"), ("skipped", "skipped", "was skipped")],
)
def test_a_step_that_cannot_run_names_the_one_that_it_waited_for(graph, ending, state, words):
    second = step("second", first := step("first"))
    added(graph, first, second)
    assert graph.take_ready() == [first]
    graph.finish(first, ending)
    assert graph.take_ready() == []
    assert (second.record.state, second.record.message) == (state, f"it waits for first, which {words}")


def test_starting_steps_again_reopens_their_target_and_keeps_their_order(graph):
    second = step("second", first := step("first"))
    target = added(graph, first, second)
    for _ in range(2):
        for one in (first, second):
            assert not graph.complete_targets() and one.result is None
            assert graph.take_ready() == [one]
            graph.finish(one, "built", RESULT)
        assert graph.complete_targets() == [target]
        graph.again([second, first], "lost")


def test_a_target_is_held_until_it_is_ready_and_is_settled_once(graph):
    target = added(graph)
    target.is_ready = lambda: False
    assert graph.complete_targets() == [] and not graph.is_empty
    target.is_ready = lambda: True
    assert graph.complete_targets() == [target]
    graph.settle(target)
    assert graph.complete_targets() == [] and graph.is_empty
