"""Looks for results in the nearest store, and then in the build's bucket and in those of `cache_from`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from farm.action import AUXILIARY_KINDS, Result
from farm.store.known_evictions import KnownEvictions
from farm.store.pack_notes import PackNote, note_found
from farm.store.packs import FoundPack, pack_of
from farm.store.reader import Query, StoreReader, first_whole
from farm.store.sources import PACKS_AT_ONCE, Source, Sources
from farm.store.store import Store
from farm.store.unpacking import unpack_results
from farm.system.threads import in_parallel


class Hit(NamedTuple):
    result: Result
    # Its name among the results.
    key: str
    # The address of a store of `cache_from`, or nothing for the farm's own.
    source: str


class Caches:
    def __init__(self, own: Store, spool: Path, sources: Sequence[Source] = ()) -> None:
        """Large packs of the `sources` lie in the folder `spool` while they are read."""
        self.own, self.sources, self.spool = own, Sources(sources), spool
        self.evictions = KnownEvictions(own, self.sources)
        self.has_copied = False
        # The results that have come in a pack before they were asked for, with their sources.
        self._sources_of: dict[str, str] = {}

    def look_up(
        self, queries: Sequence[Query], *, copy: bool = True, likely_opened: Sequence[bool] = ()
    ) -> list[Hit | None]:
        """With `copy`, a hit comes into the nearest store with its files, each of them checked.

        `likely_opened` says for each whether it had opened a watched file last time, so which pack to try.
        """
        hits: list[Hit | None] = [None] * len(queries)
        left, opened = dict(enumerate(queries)), likely_opened or [True] * len(queries)

        def note(results: Iterable[Result | None], source: Source | None) -> None:
            for (number, query), result in zip(list(left.items()), results, strict=True):
                if result:
                    unpacked_from = self._sources_of.pop(key := query.keys.of(result), "")
                    hits[number] = Hit(result, key, source.name_in_hits if source else unpacked_from)
                    del left[number]

        def ask(source: Source, *, is_first_round: bool) -> None:
            """In the first round, a bucket is asked only for the packs that are likely."""
            if source.has_packs:
                # A list comes with its kernels.
                wanted = (
                    (n, one.action) for n, one in left.items() if one.action.kind not in AUXILIARY_KINDS
                )
                names = {pack_of(action, opened_watched=opened[n] == is_first_round) for n, action in wanted}
                found = self._from_packs(source, names - asked[source], copy=copy)
                note([next(iter(query.among(found)), None) for query in left.values()], source)
                asked[source] |= names
            if left and source.has_loose("results") and is_first_round != source.has_packs:
                find = self._copy if copy else StoreReader.look_up
                note(find(source.reader, list(left.values())), source)

        with self.sources.tolerating("Results could not be looked up"):
            note(self.own.look_up(queries), None)
        asked: dict[Source, set[str]] = defaultdict(set)
        for is_first_round in (True, False):
            self.sources.ask(partial(ask, is_first_round=is_first_round), while_any=left)
        return hits

    def _from_packs(self, source: Source, names: Iterable[str], *, copy: bool) -> dict[str, Result]:
        def fetch(name: str) -> tuple[str, FoundPack | None]:
            return name, source.pack("packs", name, self.spool)

        results: dict[str, Result] = {}
        # One thread unpacks, since several would only take turns at each system call.
        for name, found in in_parallel(fetch, filter(source.may_have_pack, names), PACKS_AT_ONCE):
            if not found:
                continue
            own, large = unpack_results(found.members, source.reader, self.own, copy=copy)
            if copy and self.sources.bucket:
                note = PackNote(members={key: one.made_at for key, one in own.items()}, large_files=large)
                note_found(self.own, source, name, note, found.written_at)
            if copy and not source.is_own:
                self._sources_of |= dict.fromkeys(own, source.address)
            self.has_copied |= copy
            results |= own
        return results

    def _copy(self, source: StoreReader, queries: Sequence[Query]) -> list[Result | None]:
        candidates = source.results(queries)
        lacking = self.own.missing(blob for results in candidates for one in results for blob in one.blobs)
        results = first_whole(candidates, self.own.copy_from(source, "blobs", list(lacking)))
        found = {query.keys.of(one): one.encode() for query, one in zip(queries, results, strict=True) if one}
        self.own.save("results", found)
        self.has_copied |= bool(found)
        return results
