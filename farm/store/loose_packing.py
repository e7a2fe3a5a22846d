"""Sorts the loose entries of a store into the packs in which builds look for them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from farm.action import AUXILIARY_KINDS, Action, Inputs, Result
from farm.store.backend import Namespace, StoredEntry
from farm.store.history import TargetHistory
from farm.store.packs import Pack, Spool, key_members, pack_of, result_pack
from farm.store.reader import StoreReader
from farm.store.tiling_keys import read_key
from farm.system.content import Content

ENTRIES_PER_READ = 1000
PACKED_IN: dict[Namespace, Namespace] = {"results": "packs", "keys": "key-packs", "history": "history-packs"}


class LoosePacking:
    """An entry stays loose if it does not tell its pack, as the tiling keys of earlier releases do not."""

    def __init__(
        self, store: StoreReader, listings: Mapping[Namespace, Sequence[StoredEntry]], spool: Path
    ) -> None:
        self._store, self._spool = store, spool
        # The keys that need no loose copy, by namespace.
        self.packed: dict[Namespace, set[str]] = defaultdict(set)
        # What has come into the packs that were made so far.
        self._made: set[tuple[Namespace, str]] = set()
        # The keys of each pack's members, by their namespace and the pack's name.
        self._members: dict[tuple[Namespace, str], list[str]] = defaultdict(list)
        self._inputs: dict[str, str] = {}
        self._outputs: set[str] = set()
        self._sort_results([entry.key for entry in listings["results"]])
        keys, history = ([entry.key for entry in listings[namespace]] for namespace in ("keys", "history"))
        for name, key in zip(keys, map(read_key, store.contents("keys", keys)), strict=True):
            self._add("keys", name, key.facts.key_pack if key else None)
        for name, one in zip(history, store.load_models(TargetHistory, "history", history), strict=True):
            self._add("history", name, one.own_pack if one else None)

    def packs(self) -> Iterator[tuple[Namespace, str, Callable[[], Pack]]]:
        for (namespace, name), keys in self._members.items():
            yield PACKED_IN[namespace], name, partial(self._make, namespace, name, keys)

    def left_out(self) -> set[tuple[Namespace, str]]:
        """After all packs were made: the entries that had gone by then, or could no longer be read."""
        sorted_in = {(namespace, key) for (namespace, _), keys in self._members.items() for key in keys}
        return sorted_in - self._made

    def _make(self, namespace: Namespace, name: str, keys: Sequence[str]) -> Pack:
        if namespace == "results":
            pack = self._result_pack(name, keys)
        elif namespace == "keys":
            pack = key_members(self._store, keys, Spool(self._spool))
        else:
            pack = self._history_pack(keys)
        self._made.update(pack)
        return pack

    def _add(self, namespace: Namespace, key: str, pack: str | None) -> None:
        if pack:
            self._members[namespace, pack].append(key)
            self.packed[namespace].add(key)

    def _sort_results(self, keys: Sequence[str]) -> None:
        packs_with: dict[str, set[str]] = defaultdict(set)
        lists: dict[str, Action] = {}
        stay_loose: set[str] = set()
        for key, result, action in self._results(keys):
            if action is None:
                stay_loose.update(result.blobs)
                continue
            outputs = [file.digest for file in result.outputs.values()]
            # A large file stays an object of its own. So does a log, which journals name.
            contents = zip(outputs, self._store.contents("blobs", outputs), strict=True)
            self.packed["blobs"].update(digest for digest, content in contents if isinstance(content, bytes))
            stay_loose.add(result.log)
            if action.kind in AUXILIARY_KINDS:
                lists[key] = action
                continue
            self._add("results", key, pack := pack_of(action, opened_watched=result.opened_watched))
            self._inputs[pack] = action.inputs
            for digest in outputs:
                packs_with[digest].add(pack)
        self.packed["blobs"] -= stay_loose
        # A list goes with the kernels whose files it has read.
        inputs = self._store.load_models(Inputs, "blobs", [action.inputs for action in lists.values()])
        for (key, action), read in zip(lists.items(), inputs, strict=True):
            digests = [file.digest for file in read.files.values()] if read else []
            packs = set[str]().union(*(packs_with[digest] for digest in digests))
            for pack in packs or [pack_of(action, opened_watched=True)]:
                self._add("results", key, pack)

    def _results(self, keys: Sequence[str]) -> Iterator[tuple[str, Result, Action | None]]:
        for start in range(0, len(keys), ENTRIES_PER_READ):
            found = self._load_results(keys[start : start + ENTRIES_PER_READ])
            actions = self._store.load_models(Action, "blobs", [result.action for result in found.values()])
            yield from zip(found, found.values(), actions, strict=True)

    def _load_results(self, keys: Sequence[str]) -> dict[str, Result]:
        found = zip(keys, self._store.load_models(Result, "results", keys), strict=True)
        return {key: result for key, result in found if result}

    def _result_pack(self, name: str, keys: Sequence[str]) -> Pack:
        def files(digests: Sequence[str]) -> Iterator[tuple[str, Content | None]]:
            return zip(digests, self._store.contents("blobs", digests), strict=True)

        origins = filter(None, [self._inputs.get(name)])
        return result_pack(self._load_results(keys), files, origins, Spool(self._spool))[0]

    def _history_pack(self, keys: Sequence[str]) -> Pack:
        spool, found = Spool(self._spool), zip(keys, self._store.load("history", keys), strict=True)
        return {("history", key): spool.add(data) for key, data in found if data}
