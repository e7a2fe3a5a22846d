"""Who gets a worker's slots, on a simulated farm."""

import random

import pytest

from farm.board.messages import SAMPLE_RANK
from tests.simulation.mixes import check
from tests.simulation.simulated_farm import Build, SimulatedFarm, Step, Worker


@pytest.fixture
def run(site):
    redis = site.redis()
    return lambda workers, *builds: SimulatedFarm(redis, workers, builds).run()


def kernel(keys, seconds=1.0, **more):
    # Keys that all took the same time would end together, and so make room by chance.
    return Step(0.5, [[seconds * (0.75 + key % 11 / 20) for key in range(keys)]], **more)


@pytest.mark.parametrize(
    "seeds", [range(1, 16), pytest.param(range(16, 61), marks=pytest.mark.slow)], ids=str
)
def test_no_slot_idles_no_cap_is_passed_shares_are_even_and_every_build_ends(site, seeds):
    redis = site.redis()
    kinds = {program.kind for seed in seeds for program in check(redis, seed).programs}
    assert kinds >= {"job", "front end", "key", "link"}


def test_of_two_workers_that_have_built_a_key_the_record_names_the_one_whose_object_is_linked(site):
    keys = [one for one in check(site.redis(), seed=432).programs if one.key and one.outcome == "built"]
    assert len({(one.step, one.key) for one in keys}) < len(keys)


@pytest.mark.parametrize("rank", [None, SAMPLE_RANK], ids=["with history", "first build"])
def test_a_heavy_kernel_goes_before_the_short_ones_that_wait(run, rank):
    short = (Step(8, rank=rank) for _ in range(29))
    build = Build([heavy := kernel(64, rank=rank and rank + 1), *short])
    run([Worker(4)], build)
    # In one slot it would take 64 s.
    assert heavy.ended < 40 and build.ended < 1.1 * (64 + 29 * 8) / 4


def test_a_build_does_not_end_on_short_kernels_whose_work_cannot_be_spread(run):
    # There are too many to start at once beside the front ends of the heavy ones.
    short = [Step(1, [[4], [4], [4]]) for _ in range(20)]
    build = Build([*(kernel(200, seconds=2) for _ in range(2)), *short])
    run([Worker(16)], build)
    assert build.ended < 1.07 * (2 * 400 + 20 * 13) / 16


def test_a_job_that_needs_the_whole_host_and_a_kernel_of_many_keys_both_end_promptly(run):
    long, wide = Build([kernel(64)]), Build([Step(1, cores=8)], arrives=2)
    run([Worker(8)], long, wide)
    assert wide.ended < 2 + 1.25 + 1 and long.ended < 64 / 8 + 4


def test_keys_go_on_while_a_wide_job_has_to_wait_for_a_long_step_anyway(run):
    build = Build([Step(60), keys := kernel(63)])
    run([Worker(8)], build, Build([Step(1, cores=8)], arrives=2))
    assert keys.ended < 63 / 7 + 2


def test_keys_fill_the_host_between_one_wide_job_and_the_next(run):
    build = Build([kernel(64)])
    run([Worker(8)], build, Build([Step(1, cores=8) for _ in range(50)], arrives=1))
    assert build.ended < 8 * (1.25 + 1) + 2


@pytest.mark.parametrize("workers", [[8], [1, 7]], ids=str)
@pytest.mark.parametrize("rival", ["keys", "steps"])
def test_two_equal_builds_get_half_of_the_slots_each(run, workers, rival):
    first = Build([kernel(200)])
    second = Build(
        [kernel(200)] if rival == "keys" else [Step(1 + n % 7 / 7) for n in range(150)], arrives=0.1
    )
    farm = run(list(map(Worker, workers)), first, second)
    for build in (first, second):
        assert 3.5 < sum(farm.slots_of(build, third / 3) for third in range(15, 75)) / 60 < 4.5


@pytest.mark.parametrize("seed", range(4))
def test_users_get_equal_shares_however_many_builds_each_has(run, seed):
    chance = random.Random(seed)

    def work():
        return [kernel(100)] if chance.random() < 0.5 else [Step(1 + n % 7 / 7) for n in range(80)]

    counts = {"ci": chance.randint(3, 6), "engineer": 1, "lead": 2}
    builds = [Build(work(), chance.random(), user=user) for user in counts for _ in range(counts[user])]
    farm = run([Worker(slots) for slots in chance.choice([[12], [4, 8]])], *builds)
    for build in builds:
        held = sum(farm.slots_of(build, third / 3) for third in range(15, 60)) / 45
        assert abs(held - 4 / counts[build.user]) < 0.7


@pytest.mark.parametrize("workers", [[6], [1, 5]], ids=str)
def test_keys_that_are_killed_once_do_not_slow_the_others(run, workers):
    kills = dict.fromkeys([0, 2, 4, 117, 119], 1)
    build = Build([kernel(120, memory=150, uses=10, key_uses=20, kills=kills)])
    farm = run([Worker(slots, memory=1000) for slots in workers], build)
    assert farm.slots_of(build, 15) == 6 and build.ended < 1.2 * 125 / 6


def test_kernels_that_wait_stay_within_the_memory_cap(run):
    builds = [Build([kernel(3, memory=400, uses=300, key_uses=50) for _ in range(4)]) for _ in range(4)]
    farm = run([Worker(2, memory=1000)], *builds)
    lifetimes = [(min(p.start for p in farm.programs if p.step is s), s.ended) for s in farm.steps.values()]
    assert max(sum(start <= at < end for start, end in lifetimes) for at, _ in lifetimes) == 2


@pytest.mark.parametrize(("priority", "kept"), [("interactive", 0), ("nightly", 1)])
def test_a_kernel_whose_keys_are_elsewhere_is_not_left_behind_long_steps(run, priority, kept):
    build = Build([kernel(8, seconds=2)], priority=priority)
    long = Build([Step(500) for _ in range(20)], arrives=1, priority=priority)
    run([Worker(1 + kept, interactive_slots=kept), Worker(7, slowness=1.5)], build, long)
    assert build.ended < 10


def test_no_long_step_takes_the_memory_that_a_kernel_needs_for_its_link(run):
    build = Build([kernel(16, memory=1000, uses=10, key_uses=10)])
    run([Worker(4, memory=1500)], build, Build([Step(500, memory=1000)], arrives=1))
    assert build.ended < 20
