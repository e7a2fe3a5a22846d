"""What a local tier knows of its bucket's packs. So a build asks the bucket for nothing that it has."""

import contextlib
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel

from farm.errors import FarmError
from farm.store.backend import BucketLabel
from farm.store.sources import Source
from farm.store.store import Store
from farm.system.files import SETTLED_SECONDS


class PackNote(BaseModel):
    version: Literal[1] = 1
    # The results or tiling keys that belong in the pack, each with its `made_at`.
    members: dict[str, float] = {}
    # The files of those results that are objects of their own.
    large_files: list[str] = []
    # When the bucket with that label's id had them all, on its clock. 0 until then.
    saved_at: float = 0
    bucket: str = ""
    # When this host last saw what the pack holds, on the same clock.
    read_at: float = 0
    # The address of the bucket of `cache_from` that has them, so that the build's own bucket need not.
    source: str = ""
    # The bucket's pack may have a bad key, so none of its members is kept.
    replaces: bool = False

    def covers(self, members: Mapping[str, float]) -> bool:
        return all(self.members.get(key, -1) >= made_at for key, made_at in members.items())

    @property
    def waits(self) -> bool:
        return not (self.saved_at or self.source)

    def is_saved_in(self, label: BucketLabel) -> bool:
        return bool(self.saved_at) and self.bucket == label.id


def read_note(tier: Store, pack: str) -> PackNote | None:
    return tier.load_models(PackNote, "pack-notes", [pack], as_use=True)[0]


def write_note(tier: Store, pack: str, note: PackNote) -> None:
    tier.save("pack-notes", {pack: note.model_dump_json().encode()})


def is_unsaved(tier: Store, pack: str, members: Mapping[str, float] = {}) -> bool:
    """As far as the tier knows, without asking the bucket."""
    with contextlib.suppress(FarmError):
        if note := read_note(tier, pack):
            return note.waits or not note.covers(members)
    return bool(members)


def waiting_key_packs(tier: Store, noted_since: float) -> list[str]:
    """Only a note of tiling keys is written before its pack is saved."""
    names = [
        one.key for one in tier.backend.entries("pack-notes") if one.used >= noted_since - SETTLED_SECONDS
    ]
    notes = zip(names, tier.load_models(PackNote, "pack-notes", names), strict=True)
    return [name for name, note in notes if note and note.waits]


def note_found(tier: Store, source: Source, pack: str, found: PackNote, written_at: float) -> None:
    """Notes a pack as a bucket has it, unless more waits to be saved."""
    if source.label and not ((old := read_note(tier, pack)) and old.waits):
        own = {"saved_at": written_at, "bucket": source.label.id, "read_at": source.backend.bucket.clock()}
        write_note(tier, pack, found.model_copy(update=own if source.is_own else {"source": source.address}))


def note_keys(tier: Store, pack: str, members: Mapping[str, float], *, replaces: bool) -> None:
    """Notes the tiling keys that a kernel has left in the tier, for whoever saves its pack."""
    old = read_note(tier, pack) or PackNote()
    if replaces:
        write_note(tier, pack, PackNote(members=dict(members), replaces=True))
    elif not old.covers(members):
        write_note(tier, pack, PackNote(members=old.members | dict(members), replaces=old.replaces))
