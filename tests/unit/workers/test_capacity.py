import pytest

from farm.board.messages import Needs
from farm.errors import InputError
from farm.settings import Settings
from workers.capacity import Capacity, Share


def take(capacity, memory=0, interactive=True, **needs):
    return capacity.take(Share(capacity.offer("a").slot, Needs(kind="job", **needs), memory, interactive))


def test_a_freed_slot_number_is_used_again():
    capacity = Capacity(Settings(slots=3))
    assert capacity.offer("a").idle
    first, second = take(capacity), take(capacity)
    assert (first.slot, second.slot) == (0, 1)
    capacity.release(first)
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


def test_a_kernel_that_waits_for_its_keys_holds_only_the_memory_of_its_front_end():
    capacity = Capacity(Settings(slots=1, memory=1000))
    take(capacity, memory=400).give_up_slot(100)
    offer = capacity.offer("a")
    assert (offer.slots, offer.idle, offer.memory, capacity.busy) == (1, True, 900, 0)
    assert not capacity.return_slot(offer)


def test_a_nightly_kernel_does_not_come_back_into_a_slot_that_is_kept_for_interactive_builds():
    capacity = Capacity(Settings(slots=2, interactive_slots=1))
    kernel = take(capacity, interactive=False)
    kernel.give_up_slot(0)
    other, kernel.wants_slot = take(capacity, interactive=False), True
    assert not capacity.return_slot(capacity.offer())
    capacity.release(other)
    assert capacity.return_slot(capacity.offer())
    assert capacity.busy == 1


def test_keeping_every_slot_for_interactive_builds_is_refused():
    with pytest.raises(InputError, match="leaves none of the 2 slots"):
        Capacity(Settings(slots=2, interactive_slots=2))
