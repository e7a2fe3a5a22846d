"""Copies one store into another, for `farm cache copy`."""

from typing import NamedTuple

from farm.journal import BuildRecord
from farm.store.backend import UNFINISHED, Backend, Namespace
from farm.store.reader import StoreReader
from farm.store.store import Store


class Copied(NamedTuple):
    copied: int
    bytes: int
    already_there: int
    corrupt: int
    # Listed, but gone or refused when it was read.
    missed: int


def copy_store(source: Backend, target: Store, *, with_journals: bool) -> Copied:
    """Only what the target lacks, so it can go on after an interruption. The source is only read."""
    reader = StoreReader(source)
    namespaces: list[Namespace] = ["blobs", "keys", "results", "history"]
    running = set()
    if with_journals:
        namespaces += ["journals", "builds"]
        builds = reader.load_models(BuildRecord, "builds", [entry.key for entry in source.entries("builds")])
        running = {build.id for build in builds if build and build.current_state == "running"}
    # What names an entry is listed before it, and copied after it, so that it never names an absent one.
    listings = {namespace: source.entries(namespace) for namespace in reversed(namespaces)}
    copied = size = already_there = left_out = 0
    for namespace in namespaces:
        present = {entry.key for entry in target.backend.entries(namespace)}
        # The oldest first, which keeps the order in which a sweep takes them.
        entries = [
            entry
            for entry in sorted(listings[namespace], key=lambda entry: entry.used)
            if not entry.key.endswith(UNFINISHED) and entry.key.partition(".")[0] not in running
        ]
        sizes = {entry.key: entry.size for entry in entries if entry.key not in present}
        already_there += len(entries) - len(sizes)
        for key in target.copy_from(reader, namespace, list(sizes)):
            del sizes[key]
            left_out += 1
        copied, size = copied + len(sizes), size + sum(sizes.values())
    return Copied(copied, size, already_there, reader.corrupt_entries, left_out - reader.corrupt_entries)
