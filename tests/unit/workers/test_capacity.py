import pytest

from farm.board.messages import Kept, Needs
from farm.errors import InputError
from farm.settings import Settings
from workers.capacity import Capacity, Share


def take(capacity, memory=0, interactive=True, build="one", **needs):
    capacity.take(share := Share(build, Needs(kind="job", **needs), memory, interactive))
    return share


def test_a_freed_slot_number_is_used_again():
    capacity = Capacity(Settings(slots=3))
    assert capacity.offer().idle
    first, second = take(capacity), take(capacity)
    assert (first.slot, second.slot) == (0, 1)
    capacity.release(first)
    offer = capacity.offer()
    assert (offer.slot, offer.slots, offer.idle) == (0, 2, False)


def test_a_step_counts_for_its_reservation_or_its_real_size_whichever_is_more():
    capacity = Capacity(Settings(memory=1000))
    take(capacity, memory=400)
    for in_use, free in [(0, 600), (300, 600), (900, 100)]:
        capacity.observe(in_use, 10**9)
        assert capacity.offer().memory == free


def test_only_nightly_steps_use_up_the_nightly_slots():
    capacity = Capacity(Settings(slots=4, interactive_slots=2))
    take(capacity)
    assert capacity.offer().nightly_slots == 2
    take(capacity, interactive=False)
    take(capacity, interactive=False)
    assert (capacity.offer().nightly_slots, capacity.offer().slots) == (0, 1)


def test_a_job_takes_a_slot_for_each_of_its_cores():
    capacity = Capacity(Settings(slots=4, devices=["0", "1"]))
    take(capacity, cores=2, devices=1)
    take(capacity, build="two")
    offer = capacity.offer()
    assert (offer.slots, offer.cores, offer.devices) == (1, capacity.cores - 2, 1)
    assert offer.held == {"one": 2, "two": 1}


def test_a_kernel_that_waits_for_its_keys_holds_only_the_memory_of_its_front_end():
    capacity = Capacity(Settings(slots=1, memory=1000))
    capacity.give_up_slot(take(capacity, memory=400), 100)
    offer = capacity.offer()
    assert (offer.slots, offer.idle, offer.empty, offer.memory, offer.held) == (1, True, False, 900, {})


def test_what_a_waiting_kernel_needs_is_kept_unless_a_key_will_soon_free_it():
    capacity = Capacity(Settings(slots=2))
    capacity.give_up_slot(kernel := take(capacity, memory=400, interactive=False), 100)
    assert capacity.offer().kept == [Kept(priority=1, slots=1, memory=300)]
    capacity.take(kernel.for_key(250))
    assert capacity.offer().kept == [Kept(priority=1, slots=0, memory=50)]


def test_keeping_every_slot_for_interactive_builds_is_refused():
    with pytest.raises(InputError, match="leaves none of the 2 slots"):
        Capacity(Settings(slots=2, interactive_slots=2))
