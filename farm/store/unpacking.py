"""Takes results and tiling keys out of a pack, checks them, and puts them in a store as loose entries."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from farm.action import Result
from farm.store.backend import Namespace
from farm.store.packs import Pack, results_in, small_files_in
from farm.store.reader import StoreReader
from farm.store.store import Store
from farm.store.tiling_keys import made_at_of


class Unpacked(NamedTuple):
    # Those that have all their files, by their keys.
    results: dict[str, Result]
    large_files: list[str]


def unpack_results(pack: Pack, source: StoreReader, target: Store, *, copy: bool = True) -> Unpacked:
    """Without `copy`, it only checks the small files and looks for the large ones."""
    results, sound = results_in(pack), set[str]()
    wanted = dict.fromkeys(blob for result in results.values() for blob in result.blobs)
    large = [digest for digest in wanted if ("blobs", digest) not in pack]
    files = small_files_in(pack, wanted, sound)
    if copy:
        target.save_each("blobs", files)
        lost = target.copy_from(source, "blobs", list(target.missing(large)))
    else:
        deque(files, maxlen=0)
        lost = source.missing(large)
    damaged = wanted.keys() - sound - set(large)
    source.corrupt_keys.update(("blobs", digest) for digest in damaged)
    lost |= damaged
    whole = {key: result for key, result in results.items() if lost.isdisjoint(result.blobs)}
    if copy:
        own = zip(whole, target.load_models(Result, "results", list(whole)), strict=True)
        later = {key: one.made_at for key, one in own if one and not target.missing(one.blobs)}
        _save_unless_later(pack, target, "results", whole, later)
    return Unpacked(whole, large)


def unpack_keys(pack: Pack, target: Store) -> dict[str, float]:
    """Returns the `made_at` of each."""
    members = {key: member.made_at for (namespace, key), member in pack.items() if namespace == "keys"}
    _save_unless_later(pack, target, "keys", members, made_at_of(target, "keys", list(members)))
    return members


def unpack_all_but_outputs(pack: Pack, target: Store) -> None:
    results = results_in(pack).values()
    outputs = {file.digest for one in results for file in one.outputs.values()} - {one.log for one in results}
    digests = [key for namespace, key in pack if namespace == "blobs" and key not in outputs]
    target.save_each("blobs", small_files_in(pack, digests, set()))


def unpack_history(pack: Pack, target: Store) -> None:
    names = [key for namespace, key in pack if namespace == "history"]
    lacking = [name for name, has in zip(names, target.backend.has("history", names), strict=True) if not has]
    _save_unless_later(pack, target, "history", lacking, {})


def _save_unless_later(
    pack: Pack, target: Store, namespace: Namespace, keys: Iterable[str], own: Mapping[str, float]
) -> None:
    """A later entry may be the one that has replaced the pack's."""
    members = ((key, pack[namespace, key]) for key in keys)
    target.save_each(
        namespace, ((key, one.content()) for key, one in members if own.get(key, -1) < one.made_at)
    )
