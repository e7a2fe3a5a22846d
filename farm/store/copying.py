"""Copies one store into another, for `farm cache copy`. A bucket gets packs, and others loose entries."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from farm.journal import BuildRecord
from farm.store.backend import UNFINISHED, Backend, Namespace, StoredEntry
from farm.store.bucket_writer import BucketWriter
from farm.store.loose_packing import LoosePacking
from farm.store.packs import PACK_NAMESPACES, PACKED_NAMESPACES, Pack, each_pack, small_files_in
from farm.store.reader import StoreReader
from farm.store.store import Store
from farm.store.tiling_keys import made_at_of
from farm.store.unpacking import unpack_history, unpack_keys, unpack_results
from farm.store.upload_queue import UPLOADS_AT_ONCE
from farm.system.threads import in_parallel

# What names an entry is listed before it, and copied after it, so that it never names an absent one.
_LOOSE: tuple[Namespace, ...] = ("blobs", "keys", "results", "history", "journals", "builds", "stats")


@dataclass
class Copied:
    copied: int = 0
    bytes: int = 0
    already_there: int = 0
    corrupt: int = 0
    # Listed, but gone or refused when it was read.
    missed: int = 0


class StoreCopy:
    """Only what the target lacks, so it can go on after an interruption. The source is only read."""

    def __init__(self, source: Backend, target: Store | BucketWriter, spool: Path) -> None:
        self._source, self._reader, self._spool = source, StoreReader(source), spool
        self._writer = target if isinstance(target, BucketWriter) else None
        self._target = target.store if isinstance(target, BucketWriter) else target
        self._done = Copied()

    def run(self) -> Copied:
        # First, so that an interrupted copy leaves no evicted entry in use.
        self._target.add_evictions(self._reader.evictions())
        packs = {namespace: self._listing(namespace) for namespace in PACK_NAMESPACES}
        loose = {namespace: self._listing(namespace) for namespace in reversed(_LOOSE)}
        left_out = self._of_running_builds(loose)
        packing = self._writer and LoosePacking(self._reader, loose, self._spool)
        for namespace in _LOOSE:
            skipped = left_out | (packing.packed[namespace] if packing else set())
            self._copy_loose(namespace, [entry for entry in loose[namespace] if entry.key not in skipped])
        if packing:
            self._merge(packing.packs())
            for namespace, key in packing.left_out():
                self._note_unread(namespace, key)
        for namespace, entries in packs.items():
            self._copy_packs(namespace, [entry.key for entry in entries])
        self._done.corrupt = len(self._reader.corrupt_keys)
        return self._done

    def _listing(self, namespace: Namespace) -> list[StoredEntry]:
        """The oldest first, which keeps the order in which a sweep takes them."""
        entries = (entry for entry in self._source.entries(namespace) if not entry.key.endswith(UNFINISHED))
        return sorted(entries, key=lambda entry: entry.used)

    def _of_running_builds(self, loose: dict[Namespace, list[StoredEntry]]) -> set[str]:
        builds = self._reader.load_models(BuildRecord, "builds", [entry.key for entry in loose["builds"]])
        running = {build.id for build in builds if build and build.current_state == "running"}
        return running | {entry.key for entry in loose["journals"] if entry.key.partition(".")[0] in running}

    def _copy_loose(self, namespace: Namespace, entries: Sequence[StoredEntry]) -> None:
        present = set(self._target.names(namespace)) & {entry.key for entry in entries}
        present -= self._replaced(namespace, present)
        sizes = {entry.key: entry.size for entry in entries if entry.key not in present}
        if self._writer and sizes and namespace in PACKED_NAMESPACES:
            self._writer.bucket.set_loose_entries(has_some=True)
        for key in self._target.copy_from(self._reader, namespace, list(sizes)):
            del sizes[key]
            self._note_unread(namespace, key)
        self._done.already_there += len(present)
        self._done.copied += len(sizes)
        self._done.bytes += sum(sizes.values())

    def _replaced(self, namespace: Namespace, keys: set[str]) -> set[str]:
        """Those that the source has made again since. That follows only an eviction."""
        if namespace not in ("keys", "results") or not (evictions := self._target.evictions()).times:
            return set()
        suspects = [key for key in keys if namespace == "results" or evictions.may_void_key(key)]
        ours, theirs = (made_at_of(store, namespace, suspects) for store in (self._target, self._reader))
        return {key for key, made_at in theirs.items() if made_at > ours.get(key, -1)}

    def _copy_packs(self, namespace: Namespace, names: Sequence[str]) -> None:
        def readable() -> Iterable[tuple[str, Pack]]:
            for name, pack in each_pack(self._reader, namespace, names, self._spool):
                if pack is None:
                    self._note_unread(namespace, name)
                else:
                    yield name, pack

        if self._writer:
            self._merge((namespace, name, partial(dict, pack)) for name, pack in readable())
            return
        for _, pack in readable():
            self._count(pack, is_new=self._unpack(pack))

    def _merge(self, packs: Iterable[tuple[Namespace, str, Callable[[], Pack]]]) -> None:
        def merge(one: tuple[Namespace, str, Callable[[], Pack]]) -> tuple[Pack, bool]:
            assert self._writer
            namespace, name, make = one
            return (pack := make()), self._writer.merge(namespace, name, pack).has_written

        for pack, is_new in in_parallel(merge, packs, UPLOADS_AT_ONCE):
            self._count(pack, is_new=is_new)

    def _unpack(self, pack: Pack) -> bool:
        """Says whether the target lacked any of it."""
        target, is_new = self._target, False
        for namespace in {namespace for namespace, _ in pack}:
            own = {key: member.made_at for (its, key), member in pack.items() if its == namespace}
            if namespace in ("keys", "results"):
                there = made_at_of(target, namespace, list(own))
                is_new |= any(made_at > there.get(key, -1) for key, made_at in own.items())
            else:
                is_new |= not all(target.backend.has(namespace, list(own)))
        if is_new:
            lacking = target.missing(key for namespace, key in pack if namespace == "blobs")
            target.save_each("blobs", small_files_in(pack, lacking, set()))
            unpack_results(pack, self._reader, target)
            unpack_keys(pack, target)
            unpack_history(pack, target)
        return is_new

    def _count(self, pack: Pack, *, is_new: bool) -> None:
        if is_new:
            self._done.copied += len(pack)
            self._done.bytes += sum(member.size for member in pack.values())
        else:
            self._done.already_there += len(pack)

    def _note_unread(self, namespace: Namespace, key: str) -> None:
        self._done.missed += (namespace, key) not in self._reader.corrupt_keys
