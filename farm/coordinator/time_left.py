"""When a build will end, given its own work and that of the builds which want the same slots.

It follows the order of `board/lua/claim.lua`: a running step keeps its slot, a higher priority goes first,
users share equally and so do the builds of one user, and of equals the earlier build goes first.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, get_args

from farm.board.messages import Demand, Needs, WorkerInfo, WorkLeft
from farm.coordinator.graph import Step
from farm.coordinator.placement import Placement
from farm.settings import Priority
from farm.store.history import Duration, seconds_on

# The slots that a build may use, by worker.
Pool = Mapping[str, int]
_UNKNOWN = Duration(math.inf, math.inf)


class _Rival(NamedTuple):
    """A build or a user that shares the slots, with the slot time of its work."""

    queued: float
    running: float
    is_earlier: bool


def work_left(steps: Iterable[Step], left: Mapping[Step, Duration]) -> list[WorkLeft]:
    """A step that is not in `left` may take any time."""
    # Most steps share one Needs object, whose id is much cheaper than its hash.
    groups: dict[int, list[Step]] = defaultdict(list)
    for step in steps:
        groups[id(step.needs)].append(step)
    found: dict[Needs, WorkLeft] = {}
    for group in (group for group in groups.values() if not group[0].needs.is_auxiliary):
        work = found.setdefault(group[0].needs, WorkLeft(needs=group[0].needs))
        queued = 0.0
        for step in group:
            record, seconds = step.record, left.get(step, _UNKNOWN).work
            if record.state == "running" and not record.tiling_keys:
                work.running.setdefault(record.worker, []).extend([round(seconds, 1)] * record.slots)
            else:
                queued += seconds * max(1, work.needs.cores)
        work.queued = round(work.queued + queued, 3)
    return list(found.values())


def seconds_left(
    left: Mapping[Step, Duration],
    own: Demand,
    others: Sequence[Demand],
    placement: Placement,
    *,
    lacks_room: bool = False,
) -> float | None:
    """Until the build ends. None if some work has no worker, or waits for work that may take any time."""
    if not left:
        return None
    running = [step.record for step in left if step.record.state == "running"]
    works = work_left(left, left)
    pools = {
        needs: {worker.name: worker.slots_for(own.priority) for worker in placement.suitable(needs)}
        for needs in {work.needs for work in (*works, *(work for other in others for work in other.work))}
    }
    if not all(pools[work.needs] for work in works if work.queued):
        return None
    longest = max((one.wall for step, one in left.items() if step.record.state != "running"), default=0)
    if own.priority == "nightly":
        others = list(_beyond_reserved_slots(others, placement.workers))
    in_pools = _end_in_each_pool(own.model_copy(update={"work": works}), others, pools, longest)
    end = max(0.1, *(duration.wall for duration in left.values()), *in_pools)
    # Keys that wait also show that the build gets no more slots than it has.
    slots = sum(record.slots_in_use for record in running)
    if slots and (lacks_room or any(record.has_waiting_keys for record in running)):
        end = max(end, seconds_on(slots, list(left.values())))
    return round(end, 1) if math.isfinite(end) else None


def _beyond_reserved_slots(others: Iterable[Demand], workers: Iterable[WorkerInfo]) -> Iterator[Demand]:
    """Steps that run in the slots which are kept for interactive builds take nothing from a night."""
    reserved = Counter({worker.name: worker.interactive_slots for worker in workers})
    for other in others:
        works = []
        for work in other.work:
            running = {}
            for name, times in work.running.items():
                taken = min(len(times), reserved[name]) if other.priority == "interactive" else 0
                reserved[name] -= taken
                running[name] = sorted(times, reverse=True)[taken:]
            works.append(work.model_copy(update={"running": running}))
        yield other.model_copy(update={"work": works})


def _end_in_each_pool(
    own: Demand, others: Sequence[Demand], pools: Mapping[Needs, Pool], longest: float
) -> Iterator[float]:
    """One SOC may have few slots, however many the others have. `longest` is of the steps that wait."""
    queued = [work for work in own.work if work.queued]
    distinct_pools = {frozenset(pools[work.needs]): pools[work.needs] for work in queued}
    all_slots = {name: slots for pool in distinct_pools.values() for name, slots in pool.items()}
    for pool in (distinct_pools | {frozenset(all_slots): all_slots}).values() if all_slots else ():
        free_at = _free_at(pool, [own, *others])
        seconds = sum(work.queued for work in queued if pools[work.needs].keys() <= pool.keys())
        yield _time_to_do(seconds + _work_ahead(seconds, own, others, pool, pools), free_at)
        yield free_at[0] + (longest if pool == all_slots else 0)


def _free_at(pool: Pool, demands: Iterable[Demand]) -> list[float]:
    """When each slot will be free, the earliest first."""
    times = {name: [0.0] * slots for name, slots in pool.items()}
    for work in (work for demand in demands for work in demand.work):
        for name in work.running.keys() & times.keys():
            times[name] += work.running[name]
    return sorted(time for name, slots in pool.items() for time in sorted(times[name])[-slots:])


def _time_to_do(seconds: float, free_at: Sequence[float]) -> float:
    """Each slot joins in when it is free."""
    return min((seconds + delays) / slots for slots, delays in enumerate(accumulate(free_at), 1))


def _work_ahead(
    seconds: float, own: Demand, others: Sequence[Demand], pool: Pool, pools: Mapping[Needs, Pool]
) -> float:
    """The queued slot time of other builds that the pool will have done before so many seconds of ours."""
    shares = {
        needs: sum(slots for name, slots in theirs.items() if name in pool) / (sum(theirs.values()) or 1)
        for needs, theirs in pools.items()
    }
    ahead, by_user, rank = 0.0, defaultdict(list), get_args(Priority).index
    for other in others:
        queued = sum(work.queued * shares[work.needs] for work in other.work if shares[work.needs])
        if rank(other.priority) < rank(own.priority):
            ahead += queued
        elif other.priority == own.priority and queued:
            running = sum(
                sum(work.running[name]) for work in other.work for name in work.running if name in pool
            )
            by_user[other.user].append(_Rival(queued, running, other.opened < own.opened))
    siblings, slots = by_user.pop(own.user, []), sum(pool.values())
    of_siblings = _done_meanwhile(seconds, siblings, max(1, slots // (len(by_user) + 1)))
    users = [
        _Rival(
            sum(b.queued for b in builds), sum(b.running for b in builds), any(b.is_earlier for b in builds)
        )
        for builds in by_user.values()
    ]
    return ahead + of_siblings + _done_meanwhile(seconds + of_siblings, users, slots)


def _done_meanwhile(seconds: float, rivals: Collection[_Rival], slots: int) -> float:
    """Each rival gets as much as we do. But while each slot has an earlier rival, we get nothing."""
    in_turn = sorted(rivals, key=lambda rival: (not rival.is_earlier, rival.queued))
    first = max(0, sum(rival.is_earlier for rival in rivals) - slots + 1)
    shared = (min(one.queued, seconds - one.running) for one in in_turn[first:] if one.running < seconds)
    return sum(rival.queued for rival in in_turn[:first]) + sum(shared)
