"""Saves packs from a local tier in its bucket, and renews those that are in use."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from farm.action import Result
from farm.errors import FarmError
from farm.store.backend import RENEW_AFTER_SECONDS, Namespace
from farm.store.evictions import Evictions
from farm.store.pack_notes import PackNote, read_note, write_note
from farm.store.packs import (
    Files,
    Pack,
    Spool,
    file_members,
    key_members,
    merged,
    read_pack,
    result_pack,
    write_pack,
)
from farm.store.reader import LATEST_EVICTIONS, StoreReader
from farm.store.sources import Sources
from farm.store.store import Store

if TYPE_CHECKING:
    from farm.store.bucket import BucketBackend

# Renewing does not look into a pack, so it could keep one for ever that is damaged or has lost members.
READ_AGAIN_SECONDS = 12 * 86400


class Saved(NamedTuple):
    has_written: bool = False
    # The pack had been there for some days, and so have the packs of its tiling keys.
    was_old: bool = False


class BucketWriter:
    def __init__(self, bucket: "BucketBackend", spool: Path, sources: Sources) -> None:
        self.store, self.bucket, self._spool, self._sources = Store(bucket), bucket, spool, sources

    def save_results(
        self, tier: Store, name: str, results: Mapping[str, Result], files: Files, origins: Iterable[str]
    ) -> Saved:
        """`origins` are documents that explain a later miss. The results do without those that are gone."""
        members, note = {key: result.made_at for key, result in results.items()}, read_note(tier, name)
        if note and note.covers(members) and (saved := self._keep(tier, "packs", name, note)):
            return saved
        pack, large = result_pack(results, files, origins, Spool(self._spool))
        self.save_loose_files(large, files)
        saved = self.merge("packs", name, pack)
        if any(("results", key) not in pack for key in results):
            raise FarmError(f"The local tier {tier.backend.address} has lost files before they were saved.")
        if note and note.is_saved_in(self.bucket.label_for_writing()) and not note.covers(members):
            members, large = note.members | members, list({*note.large_files, *large})
        self._note_saved(tier, name, PackNote(members=members, large_files=list(large)))
        return saved

    def save_keys(self, tier: Store, name: str, *, is_old: bool = False) -> None:
        """Of a pack that this host has never had, it only knows whether it `is_old`."""
        if not (note := read_note(tier, name)):
            if is_old:
                self.bucket.renew("key-packs", name)
        elif not self._keep(tier, "key-packs", name, note):
            pack = key_members(tier, list(note.members), Spool(self._spool))
            if note.replaces:
                self.bucket.remove("key-packs", [name])
            self.merge("key-packs", name, pack)
            # A kernel may have added to it meanwhile.
            if read_note(tier, name) == note:
                self._note_saved(tier, name, PackNote(members=note.members))

    def save_files(self, name: str, digests: Sequence[str], files: Files, *, anew: bool) -> None:
        """The name decides the contents, so a pack that exists is only written `anew` on request."""
        pack, large = file_members(files(digests), Spool(self._spool))
        self.save_loose_files(large, files)
        if anew or not self.bucket.touch("packs", [name])[0]:
            write_pack(self.store, "packs", name, pack)

    def save_history(self, name: str, entries: Mapping[str, bytes]) -> None:
        spool, now = Spool(self._spool), self.bucket.clock()
        self.merge("history-packs", name, {("history", key): spool.add(entries[key], now) for key in entries})

    def save_loose_files(self, digests: Sequence[str], files: Files) -> None:
        # One that a lookup has found corrupt is written although it exists.
        corrupt = self._sources.bucket.reader.corrupt_keys if self._sources.bucket else set()
        lacking = self.store.missing(digests) | {one for one in digests if ("blobs", one) in corrupt}
        self.store.save_each("blobs", ((key, data) for key, data in files(list(lacking)) if data is not None))

    def save_evictions(self, known: Evictions, saved: Evictions) -> None:
        """`saved` are those that the bucket is known to have. Touching keeps them from aging."""
        if known.times and not (
            saved.includes(known) and self.bucket.touch("evictions", [LATEST_EVICTIONS])[0]
        ):
            self.store.add_evictions(known)

    def merge(self, namespace: Namespace, name: str, new: Pack) -> Saved:
        """Two writers at once may lose each other's members, which are then misses."""
        first = self.bucket.read_dated(namespace, name) if new else None
        old = read_pack(StoreReader(self.bucket), namespace, name, first, self._spool)
        was_old = bool(old and self._is_old(old.written_at))
        if both := merged(old.members if old else {}, new):
            write_pack(self.store, namespace, name, both)
        elif was_old:
            self.bucket.renew(namespace, name)
        return Saved(bool(both), was_old)

    def _keep(self, tier: Store, namespace: Namespace, name: str, note: PackNote) -> Saved | None:
        """None if the bucket does not have the pack as the note has it."""
        if note.source in (source.address for source in self._sources.all):
            return Saved()
        if not note.is_saved_in(self.bucket.label_for_writing()):
            return None
        if self.bucket.clock() - note.read_at > READ_AGAIN_SECONDS:
            return None
        if not self._is_old(note.saved_at):
            return Saved()
        if not self.bucket.renew(namespace, name) or self.store.missing(note.large_files):
            return None
        self._note_saved(tier, name, note)
        return Saved(was_old=True)

    def _is_old(self, written_at: float) -> bool:
        return self.bucket.clock() - written_at > RENEW_AFTER_SECONDS

    def _note_saved(self, tier: Store, name: str, note: PackNote) -> None:
        saved = {"bucket": self.bucket.label_for_writing().id, "saved_at": self.bucket.clock()}
        saved |= {"read_at": note.read_at or self.bucket.clock()}
        write_note(tier, name, note.model_copy(update=saved))
