"""What a local tier knows of its bucket's packs. So a build asks the bucket for nothing that it has."""

import contextlib
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel

from farm.errors import FarmError
from farm.store.backend import Label
from farm.store.store import Store


class PackNote(BaseModel):
    version: Literal[1] = 1
    # The results or tiling keys that belong in the pack, each with its `made_at`.
    members: dict[str, float] = {}
    # The files of those results that are objects of their own.
    large_files: list[str] = []
    # When the bucket with that label's id had them all, on its clock. 0 until then.
    saved_at: float = 0
    bucket: str = ""
    # The bucket's pack may have a bad key, so none of its members is kept.
    replaces: bool = False

    def covers(self, members: Mapping[str, float]) -> bool:
        return all(self.members.get(key, -1) >= made_at for key, made_at in members.items())

    def is_saved_in(self, label: Label) -> bool:
        return bool(self.saved_at) and self.bucket == label.id


def read_note(tier: Store, pack: str) -> PackNote | None:
    return tier.load_models(PackNote, "pack-notes", [pack], as_use=True)[0]


def write_note(tier: Store, pack: str, note: PackNote) -> None:
    tier.save("pack-notes", {pack: note.model_dump_json().encode()})


def is_unsaved(tier: Store, pack: str, members: Mapping[str, float] = {}) -> bool:
    """As far as the tier knows, without asking the bucket."""
    with contextlib.suppress(FarmError):
        if note := read_note(tier, pack):
            return not (note.saved_at and note.covers(members))
    return bool(members)


def note_found(
    tier: Store,
    pack: str,
    members: dict[str, float],
    large: list[str],
    written_at: float,
    label: Label | None,
) -> None:
    """Notes a pack as the bucket has it, unless more waits to be saved there."""
    if label and (not (old := read_note(tier, pack)) or old.saved_at):
        write_note(
            tier, pack, PackNote(members=members, large_files=large, saved_at=written_at, bucket=label.id)
        )


def note_keys(tier: Store, pack: str, members: Mapping[str, float], *, replaces: bool) -> None:
    """Notes the tiling keys that a kernel has left in the tier, for whoever saves its pack."""
    old = read_note(tier, pack) or PackNote()
    if replaces:
        write_note(tier, pack, PackNote(members=dict(members), replaces=True))
    elif not old.covers(members):
        write_note(tier, pack, PackNote(members=old.members | dict(members), replaces=old.replaces))
