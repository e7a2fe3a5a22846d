import pytest

from farm.board.messages import Claim, Needs
from farm.errors import InputError
from farm.settings import Settings
from workers.capacity import Capacity


def take(capacity, memory=0, interactive=True, **needs):
    slot = capacity.offer("a").slot
    capacity.take(
        slot,
        Claim(token="", needs=Needs(kind="job", **needs), memory=memory, interactive=interactive, leases=[]),
    )
    return slot


def test_a_freed_slot_number_is_used_again():
    capacity = Capacity(Settings(slots=3))
    assert capacity.offer("a").idle
    assert [take(capacity), take(capacity)] == [0, 1]
    capacity.release(0)
    offer = capacity.offer("a")
    assert (offer.slot, offer.slots, offer.idle) == (0, 2, False)


def test_a_step_counts_for_its_reservation_or_its_real_size_whichever_is_more():
    capacity = Capacity(Settings(memory=1000))
    take(capacity, memory=400)
    for in_use, free in [(0, 600), (300, 600), (900, 100)]:
        capacity.observe(in_use)
        assert capacity.offer("a").memory == free


def test_only_nightly_steps_use_up_the_nightly_slots():
    capacity = Capacity(Settings(slots=4, interactive_slots=2))
    take(capacity)
    assert capacity.offer("a").nightly_slots == 2
    take(capacity, interactive=False)
    take(capacity, interactive=False)
    assert (capacity.offer("a").nightly_slots, capacity.offer("a").slots) == (0, 1)


def test_a_job_takes_a_slot_for_each_of_its_cores():
    capacity = Capacity(Settings(slots=4, devices=["0", "1"]))
    take(capacity, cores=2, devices=1)
    offer = capacity.offer("a")
    assert (offer.slots, offer.cores, offer.devices) == (2, capacity.cores - 2, 1)


@pytest.mark.parametrize("slots", [1, 2, 3, 64])
def test_tiling_key_parallelism_adds_no_oversubscription(slots):
    capacity = Capacity(Settings(slots=slots))
    assert slots <= slots * capacity.cores_per_slot <= max(slots, capacity.cores)


def test_keeping_every_slot_for_interactive_builds_is_refused():
    with pytest.raises(InputError, match="leaves none of the 2 slots"):
        Capacity(Settings(slots=2, interactive_slots=2))
