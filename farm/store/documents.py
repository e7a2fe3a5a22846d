"""Finds history, actions and lists of inputs in all caches. They order a build, and explain its misses."""

from collections.abc import Callable, Mapping

from farm.store.backend import Namespace
from farm.store.caches import Caches
from farm.store.packs import Pack
from farm.store.reader import Model, StoreReader
from farm.store.sources import PACKS_AT_ONCE, Source
from farm.store.store import Store
from farm.store.unpacking import unpack_all_but_outputs, unpack_history
from farm.system.threads import in_parallel

_PACKS: dict[Namespace, tuple[Namespace, Callable[[Pack, Store], None]]] = {
    "history": ("history-packs", unpack_history),
    "blobs": ("packs", unpack_all_but_outputs),
}


class Documents:
    def __init__(self, caches: Caches) -> None:
        self._caches = caches
        # By source. No pack is fetched twice.
        self._asked: set[tuple[str, str]] = set()

    def load(self, model: type[Model], namespace: Namespace, packs: Mapping[str, str]) -> dict[str, Model]:
        """`packs` has each key, with the name of the pack that may have it, or else an empty one."""
        own, (pack_namespace, unpack) = self._caches.own, _PACKS[namespace]
        found: dict[str, Model] = {}
        left = dict(packs)

        def look_in(reader: StoreReader) -> None:
            for key, value in zip(
                keys := list(left), reader.load_models(model, namespace, keys), strict=True
            ):
                if value is not None:
                    found[key] = value
                    del left[key]

        def ask(source: Source) -> None:
            def fetch(name: str) -> None:
                self._asked.add((source.address, name))
                if pack := source.pack(pack_namespace, name, self._caches.spool):
                    unpack(pack.members, own)

            if source.has_packs:
                names = {name for name in left.values() if name and (source.address, name) not in self._asked}
                if list(in_parallel(fetch, names, PACKS_AT_ONCE)):
                    look_in(own)
            if source.has_loose(namespace):
                look_in(source.reader)

        with self._caches.sources.tolerating("Earlier builds could not be looked up"):
            look_in(own)
        self._caches.sources.ask(ask, while_any=left)
        return found
