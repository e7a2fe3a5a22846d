"""Keeps count of a worker's slots, cores, devices and memory, and says what is free."""

import threading
from dataclasses import dataclass, field

from farm.board.messages import Needs, Offer
from farm.errors import InputError
from farm.settings import Settings
from farm.system import host


@dataclass(eq=False)
class Share:
    """What a shard or a tiling key holds of a worker."""

    # The number that reports show it under.
    slot: int
    needs: Needs
    memory: int
    interactive: bool
    # While a kernel waits for its keys, it has no slot, and only the memory of asc_opc itself.
    has_slot: threading.Event = field(default_factory=threading.Event)
    waiting_memory: int = 0
    wants_slot: bool = False

    def give_up_slot(self, memory: int) -> None:
        self.waiting_memory, self.wants_slot = memory, False
        self.has_slot.clear()


class Capacity:
    """Any thread may free a slot, but only one may fill them."""

    def __init__(self, settings: Settings) -> None:
        self.cores = host.usable_cores()
        self.slots = settings.slots or self.cores
        self.interactive_slots = settings.interactive_slots
        self.devices = list(dict.fromkeys(settings.devices)) or host.ascend_devices()
        self.memory = int(settings.memory or host.usable_memory())
        self._memory_in_use = 0
        self._memory_available = host.available_memory()
        # Oldest first.
        self._shares: list[Share] = []
        if self.interactive_slots >= self.slots:
            raise InputError(
                f"interactive_slots is {self.interactive_slots}, which leaves none of the {self.slots} "
                "slots for other builds. Lower it."
            )

    @property
    def busy(self) -> int:
        return min(self.slots, _slots_of([share for share in self._shares[:] if share.has_slot.is_set()]))

    def observe(self, memory_in_use: int) -> None:
        self._memory_in_use, self._memory_available = memory_in_use, host.available_memory()

    def offer(self, worker: str = "") -> Offer:
        shares = self._shares[:]
        running = [share for share in shares if share.has_slot.is_set()]
        free, numbers = max(0, self.slots - _slots_of(running)), {share.slot for share in running}
        nightly = _slots_of([share for share in running if not share.interactive])
        reserved = sum(share.memory if share.has_slot.is_set() else share.waiting_memory for share in shares)
        # Running steps may still grow into what was reserved for them, or may have outgrown it.
        growth = max(0, reserved - self._memory_in_use)
        return Offer(
            worker=worker,
            beside_slots=False,
            slot=next(number for number in range(len(running) + 1) if number not in numbers),
            idle=not running,
            slots=free,
            nightly_slots=min(free, self.slots - self.interactive_slots - nightly),
            keeps_a_slot=any(share.interactive and not share.has_slot.is_set() for share in shares),
            cores=self.cores - sum(share.needs.cores for share in running),
            devices=len(self.devices) - sum(share.needs.devices for share in running),
            memory=min(self.memory - self._memory_in_use, self._memory_available) - growth,
        )

    def take(self, share: Share) -> Share:
        share.has_slot.set()
        self._shares.append(share)
        return share

    def wait_for_slot(self, share: Share) -> Share:
        share.wants_slot = True
        self._shares.append(share)
        share.has_slot.wait()
        return share

    def release(self, share: Share) -> None:
        self._shares.remove(share)

    def return_slot(self, offer: Offer) -> bool:
        """Gives the offer's slot to a share that waits for one, such as a kernel whose keys are done."""
        for share in self._shares[:]:
            is_waiting = share.wants_slot and not share.has_slot.is_set()
            if is_waiting and (offer.slots if share.interactive else offer.nightly_slots) > 0:
                share.slot = offer.slot
                share.has_slot.set()
                return True
        return False


def _slots_of(shares: list[Share]) -> int:
    return sum(max(1, share.needs.cores) for share in shares)
