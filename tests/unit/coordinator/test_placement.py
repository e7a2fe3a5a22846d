import pytest

from farm.board.messages import PROTOCOL, Needs, WorkerInfo, describe_needs, describe_workers
from farm.coordinator.placement import FIRST_WAIT_SECONDS, Placement

GRACE = 60
NEEDS = Needs(kind="compile", tags=("soc:x", "toolkit:1"))
WORKER = WorkerInfo(name="a", protocol=PROTOCOL, tags=["soc:x", "toolkit:1", "npu"], cores=2)


def changed(**fields):
    return WORKER.model_copy(update=fields)


class Watch:
    def __init__(self):
        self.now = 0
        self.placement = Placement(GRACE, lambda: self.now)

    def has_waited_enough(self, now, *workers):
        self.now = now
        self.placement.observe(list(workers))
        return self.placement.has_waited_enough(NEEDS)


@pytest.mark.parametrize("other", [changed(tags=["soc:x"]), changed(paused="drained"), changed(protocol=0)])
def test_a_need_that_was_never_met_is_hopeless_within_seconds(other):
    watch = Watch()
    assert [watch.has_waited_enough(now, other) for now in (0, FIRST_WAIT_SECONDS)] == [False, True]


@pytest.mark.parametrize("left", [[], [changed(paused="stopping")], [changed(tags=["soc:x"])]])
def test_a_worker_that_leaves_or_withdraws_its_toolkit_gets_its_grace(left):
    watch = Watch()
    assert not watch.has_waited_enough(0, WORKER)
    assert [watch.has_waited_enough(now, *left) for now in (1, GRACE, GRACE + 1)] == [False, False, True]


def test_the_grace_starts_anew_after_a_return_during_which_nothing_waited():
    watch = Watch()
    watch.has_waited_enough(0, WORKER)
    watch.has_waited_enough(1)
    watch.placement.observe([WORKER])
    assert not watch.has_waited_enough(1000)


def test_the_wording_gives_what_is_wanted_and_what_there_is():
    needs = Needs(kind="job", tags=("soc:x", "npu"), cores=4, memory=2 << 30)
    assert describe_needs(needs) == "soc x, label npu, 4 cores, 2.0 GiB of memory"
    said = describe_workers([changed(paused="drained")])
    assert "a: soc x; toolkit 1;" in said and "labels npu; 2 cores" in said and said.endswith("drained")
