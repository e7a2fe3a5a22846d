"""Keeps count of a worker's slots, cores, devices and memory, and says what is free."""

from typing import NamedTuple

from farm.board.messages import Claim, Offer
from farm.errors import InputError
from farm.settings import Settings
from farm.system import host


class _Share(NamedTuple):
    slots: int
    cores: int
    devices: int
    memory: int
    interactive: bool


class Capacity:
    def __init__(self, settings: Settings) -> None:
        self.cores = host.usable_cores()
        self.slots = settings.slots or self.cores
        self.interactive_slots = settings.interactive_slots
        self.devices = list(dict.fromkeys(settings.devices)) or host.ascend_devices()
        self.memory = int(settings.memory or host.usable_memory())
        self._memory_in_use = 0
        self._memory_available = host.available_memory()
        # By the number of the slot that reports show it in.
        self._shares: dict[int, _Share] = {}
        if self.interactive_slots >= self.slots:
            raise InputError(
                f"interactive_slots is {self.interactive_slots}, which leaves none of the {self.slots} "
                "slots for other builds. Lower it."
            )

    @property
    def cores_per_slot(self) -> int:
        return max(1, self.cores // self.slots)

    @property
    def busy(self) -> int:
        return min(self.slots, sum(share.slots for share in list(self._shares.values())))

    def observe(self, memory_in_use: int) -> None:
        self._memory_in_use, self._memory_available = memory_in_use, host.available_memory()

    def offer(self, worker: str) -> Offer:
        shares, free = list(self._shares.values()), self.slots - self.busy
        nightly = sum(share.slots for share in shares if not share.interactive)
        # Running steps may still grow into what was reserved for them, or may have outgrown it.
        growth = max(0, sum(share.memory for share in shares) - self._memory_in_use)
        return Offer(
            worker=worker,
            beside_slots=False,
            slot=next(number for number in range(len(shares) + 1) if number not in self._shares),
            idle=not shares,
            slots=free,
            nightly_slots=min(free, self.slots - self.interactive_slots - nightly),
            cores=self.cores - sum(share.cores for share in shares),
            devices=len(self.devices) - sum(share.devices for share in shares),
            memory=min(self.memory - self._memory_in_use, self._memory_available) - growth,
        )

    def take(self, slot: int, claim: Claim) -> None:
        needs = claim.needs
        self._shares[slot] = _Share(
            max(1, needs.cores), needs.cores, needs.devices, claim.memory, claim.interactive
        )

    def release(self, slot: int) -> None:
        del self._shares[slot]
