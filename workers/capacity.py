"""Keeps count of a worker's slots, cores, devices and memory, and says what is free."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from farm.board.messages import Kept, Needs, Offer, Room, SlotHolder, build_id
from farm.errors import InputError
from farm.settings import Settings
from farm.system import host
from workers.devices import Devices


@dataclass(eq=False)
class Share:
    """What a shard or a tiling key holds of a worker."""

    build: str
    needs: Needs
    memory: int
    interactive: bool
    # The name of the step that runs in it now, or whose tiling key does.
    step: str = ""
    is_key: bool = False
    # The rank of a shard that went before others whatever its length. Its kernels' keys then do so too.
    head_start: float = 0
    # The number that reports show it under. A kernel that waits for its keys has no slot.
    slot: int | None = None
    # What such a kernel holds: the memory of asc_opc itself.
    waiting_memory: int = 0

    @property
    def width(self) -> int:
        return 0 if self.slot is None else max(1, self.needs.cores)

    @property
    def reserved(self) -> int:
        return self.waiting_memory if self.slot is None else self.memory

    @property
    def memory_to_go_on(self) -> int:
        return max(0, self.memory - self.waiting_memory)

    def fits(self, room: Room) -> bool:
        """For one slot that the board does not hand out. `lua/claim.lua` has the whole rule."""
        slots = room.slots if self.interactive else room.nightly_slots
        return slots > 0 and (room.empty or self.memory <= room.memory)

    def for_key(self, memory: int) -> "Share":
        return Share(self.build, self.needs, memory, self.interactive, self.step, is_key=True)


class Capacity:
    """It belongs to the slot loop. Other threads read only its sizes."""

    def __init__(self, settings: Settings) -> None:
        self.cores = host.usable_cores()
        self.slots = settings.slots or self.cores
        self.interactive_slots = settings.interactive_slots
        self.devices = Devices(settings)
        self.memory = int(settings.memory or host.usable_memory())
        self.shares: list[Share] = []
        self._memory_in_use = 0
        self._memory_available = host.available_memory()
        # From the start of a key until a slot is next freed, keys may fill all slots. A wide step has to
        # wait for that key anyway, and otherwise keys would run one at a time between wide steps.
        self._is_filling_with_keys = False
        if self.interactive_slots >= self.slots:
            raise InputError(
                f"interactive_slots is {self.interactive_slots}, which leaves none of the {self.slots} "
                "slots for other builds. Lower it."
            )

    @property
    def busy(self) -> int:
        return min(self.slots, sum(share.width for share in self.shares))

    @property
    def held(self) -> dict[str, int]:
        """The slots of each build."""
        held: Counter[str] = Counter()
        for share in self.shares:
            held[share.build] += share.width
        return +held

    @property
    def holders(self) -> list[SlotHolder]:
        return sorted(
            SlotHolder(one.slot, one.width, build_id(one.build), one.step, one.is_key, one.needs.devices)
            for one in self.shares
            if one.slot is not None
        )

    def observe(self, memory_in_use: int, memory_available: int) -> None:
        self._memory_in_use, self._memory_available = memory_in_use, memory_available

    def offer(self, worker: str = "") -> Offer:
        shares = self.shares
        # Running steps may still grow into what was reserved for them, or may have outgrown it.
        growth = max(0, sum(share.reserved for share in shares) - self._memory_in_use)
        memory = min(self.memory - self._memory_in_use, self._memory_available) - growth
        offer = Offer(
            **vars(self._room(shares, memory)),
            worker=worker,
            beside_slots=False,
            slot=self._free_number(),
            devices=len(self.devices.ids) - sum(share.needs.devices for share in shares),
            held=self.held,
        )
        if (keys := [share for share in shares if share.is_key]) and not self._is_filling_with_keys:
            rest = [share for share in shares if not share.is_key]
            offer.after_keys = self._room(rest, memory + sum(key.memory for key in keys))
        return offer

    def take(self, share: Share) -> int:
        """Gives it a slot, and returns that."""
        share.slot, self._is_filling_with_keys = self._free_number(), share.is_key
        if share not in self.shares:
            self.shares.append(share)
        return share.slot

    def give_up_slot(self, share: Share, memory: int) -> None:
        share.slot, share.waiting_memory, self._is_filling_with_keys = None, memory, False

    def release(self, share: Share) -> None:
        """A share may be released twice."""
        if share in self.shares:
            self.shares.remove(share)
        self._is_filling_with_keys = False

    def _free_number(self) -> int:
        numbers = {share.slot for share in self.shares}
        return next(number for number in range(len(numbers) + 1) if number not in numbers)

    def _room(self, shares: Sequence[Share], memory: int) -> Room:
        used = sum(share.width for share in shares)
        nightly = sum(share.width for share in shares if not share.interactive)
        free = max(0, self.slots - used)
        return Room(
            idle=not used,
            empty=not shares,
            slots=free,
            nightly_slots=min(free, self.slots - self.interactive_slots - nightly),
            cores=self.cores - sum(share.needs.cores for share in shares),
            memory=memory,
            kept=list(_kept(shares)),
        )


def _kept(shares: Sequence[Share]) -> Iterator[Kept]:
    """What running keys hold is free again soon, so it need not be kept."""
    keys = [share for share in shares if share.is_key]
    for priority, interactive in enumerate((True, False)):
        if waiting := [share for share in shares if share.slot is None and share.interactive == interactive]:
            # An interactive key may hold a slot that a nightly may not use.
            frees_a_slot = any(interactive or not key.interactive for key in keys)
            memory = max(share.memory_to_go_on for share in waiting) - sum(key.memory for key in keys)
            yield Kept(priority, int(not frees_a_slot), max(0, memory))
