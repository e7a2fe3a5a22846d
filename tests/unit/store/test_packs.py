import random

import pytest

from farm.action import File, Result, digest_of
from farm.store.directory import DirectoryBackend
from farm.store.packs import Spool, each_pack, merged, result_pack, results_in, write_pack
from farm.store.reader import StoreReader
from farm.store.store import Store
from farm.store.unpacking import unpack_results
from farm.system.content import SMALL_BYTES, whole


def read_back(store, folder):
    ((_, pack),) = each_pack(StoreReader(store.backend), "packs", ["name"], folder)
    return pack and {name: (one.made_at, whole(one.content())) for name, one in pack.items()}


@pytest.mark.parametrize("seed", range(12))
def test_a_pack_comes_back_whole_or_not_at_all(tmp_path, seed):
    chance, store, spool = random.Random(seed), Store(DirectoryBackend(tmp_path)), Spool(tmp_path)
    sizes = chance.choices([0, 1, 100, 400_000, SMALL_BYTES, SMALL_BYTES + 1], [3, 3, 9, 2, 1, 1], k=1 + seed)
    members = {("keys", f"{n:02}"): (chance.random(), chance.randbytes(size)) for n, size in enumerate(sizes)}
    write_pack(store, "packs", "name", {name: spool.add(data, at) for name, (at, data) in members.items()})
    assert read_back(store, tmp_path) == members
    file = tmp_path / "v1/packs/na/name"
    packed = file.read_bytes()
    for place in (len(packed) - 1, *chance.sample(range(len(packed)), 4)):
        for damaged in (packed[:place], packed[:place] + bytes([packed[place] ^ 0x41]) + packed[place + 1 :]):
            file.write_bytes(damaged)
            assert read_back(store, tmp_path) in (None, members)


@pytest.mark.parametrize("copy", [True, False], ids=["a build", "explain"])
def test_a_result_whose_file_is_damaged_in_its_pack_is_a_miss(tmp_path, copy):
    spool, store, log = Spool(tmp_path), Store(DirectoryBackend(tmp_path)), digest_of(b"log")
    result = Result(action=log, outputs={}, log=log, worker="a", seconds=1, memory=1, opened_watched=False)
    pack = {("results", "key"): spool.add(result.encode()), ("blobs", log): spool.add(b"log")}
    assert unpack_results(pack, store, store, copy=copy).results.keys() == {"key"}
    pack["blobs", log] = spool.add(b"bad")
    assert not unpack_results(pack, store, store, copy=copy).results


@pytest.mark.parametrize(
    "text",
    [
        b'{"version":2,"members":[]}\n',
        b'{"version":1,"members":[["marks","ab",0,1]]}\nx',
        b'{"version":1,"members":[["keys","../ab",0,1]]}\nx',
        b'{"version":1,"members":[["keys","ab",0,2]]}\nx',
        b'{"version":1,"members":[["keys","ab",0,0]]}\nx',
    ],
)
def test_a_pack_of_another_shape_is_a_miss_and_one_of_version_1_is_read(tmp_path, text):
    store = Store(DirectoryBackend(tmp_path))
    store.save("packs", {"name": text})
    assert read_back(store, tmp_path) is None
    store.save("packs", {"name": b'{"version":1,"members":[["keys","ab",1.5,1],["blobs","cd",0,2]]}\nxyz'})
    assert read_back(store, tmp_path) == {("keys", "ab"): (1.5, b"x"), ("blobs", "cd"): (0, b"yz")}


@pytest.mark.parametrize("seed", range(20))
def test_merging_keeps_the_latest_results_with_their_files_and_no_others(tmp_path, seed):
    chance, spool, pack, latest = random.Random(seed), Spool(tmp_path), {}, {}
    files = {digest_of(data): data for data in (b"%d" % number for number in range(8))}
    for made_at in chance.sample(range(100), 6):
        results = {}
        for key in chance.sample(["aa", "bb", "cc", "dd"], 2):
            action, log, output = chance.choices(list(files), k=3)
            figures = {"opened_watched": True, "worker": "a", "seconds": 1, "memory": 1, "made_at": made_at}
            results[key] = Result(action=action, log=log, outputs={"o": File(digest=output)}, **figures)
            latest[key] = max(latest.get(key, results[key]), results[key], key=lambda one: one.made_at)
        new, _ = result_pack(results, lambda digests: ((one, files[one]) for one in digests), [], spool)
        pack = merged(pack, new) or pack
        assert results_in(pack) == latest
        needed = {digest for one in latest.values() for digest in (one.action, *one.blobs)}
        assert {key for namespace, key in pack if namespace == "blobs"} == needed
