"""The contract that both back ends keep."""

import random
import time

import pytest

from farm.action import Action, File, Result, digest_of
from farm.errors import FarmError
from farm.store.directory import DirectoryBackend
from farm.store.eviction import Pin, sweep
from farm.store.redis import CHUNK_BYTES, RedisBackend
from farm.store.store import MissingBlob, Store
from farm.store.tiling_keys import CompiledKey, KeyFacts, find_keys, save_key
from farm.system.redis_client import RedisClient


@pytest.fixture(params=["directory", "redis"])
def store(request, site):
    if request.param == "directory":
        return Store(DirectoryBackend(site.folder / "store"))
    return Store(RedisBackend(RedisClient(site.redis().url, retry_seconds=5)))


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def let_the_clock_move():
    # A file system's clock moves in steps of a few milliseconds.
    time.sleep(0.03)


def action_with(library):
    return Action(
        kind="compile", name="K", args=("asc_opc",), inputs=digest_of(b""), watched={"lib.so": library}
    )


def result_of(store, action, *, opened):
    log, output = store.put(b"log", noise(100))
    figures = {"worker": "a", "seconds": 1, "memory": 1}
    return Result(
        action=action.key, outputs={"K.o": File(digest=output)}, log=log, opened_watched=opened, **figures
    )


def test_blobs_of_any_size_come_back(store):
    blobs = [noise(size) for size in (0, 1, CHUNK_BYTES - 30, CHUNK_BYTES, 3 * CHUNK_BYTES + 5)]
    digests = store.put(*blobs)
    assert list(store.get_blobs(digests)) == blobs
    assert store.missing([*digests, digest_of(b"absent")]) == {digest_of(b"absent")}


@pytest.mark.parametrize("damage", ["bytes", "contents", "truncated"])
def test_a_damaged_blob_is_detected_and_dropped(store, damage):
    (digest,) = store.put(noise(1000))
    if damage == "contents":
        store.save("blobs", {digest: b"other contents"})
    else:
        (packed,) = store.backend.read("blobs", [digest])
        store.backend.write("blobs", {digest: packed[:500] + (b"x" * 500 if damage == "bytes" else b"")})
    with pytest.raises(MissingBlob):
        store.get(digest)
    assert store.missing([digest]) == {digest}


@pytest.mark.parametrize("opened", [True, False])
def test_a_result_holds_for_another_library_only_if_it_never_opened_its_own(store, opened):
    action, other = action_with(digest_of(b"one")), action_with(digest_of(b"two"))
    result = result_of(store, action, opened=opened)
    store.put_result(action, result)
    assert store.look_up([action, other]) == [result, None if opened else result]


def test_a_result_that_lost_a_file_is_a_miss(store):
    action = action_with(digest_of(b"one"))
    store.put_result(action, result := result_of(store, action, opened=True))
    store.backend.remove("blobs", [result.outputs["K.o"].digest])
    assert store.look_up([action]) == [None]


def test_a_sweep_removes_the_least_recently_used(store):
    digests = []
    for seed in range(4):
        digests += store.put(noise(10_000, seed))
        let_the_clock_move()
    store.missing(digests[:1])
    let_the_clock_move()
    assert sweep(store, 50_000).removed == 0
    assert sweep(store, 25_000).removed == 2
    assert store.missing(digests) == set(digests[1:3])


def test_a_sweep_removes_tiling_keys_before_anything_else(store):
    older = store.put(noise(10_000, 1))
    let_the_clock_move()
    key = CompiledKey(KeyFacts(log="a\nwarning", seconds=1, memory=2), b"\n" + noise(10_000, 2))
    save_key(store, "op-1", key)
    assert dict(find_keys(store, ["op-0", "op-1"])) == {"op-1": key}
    let_the_clock_move()
    assert sweep(store, 15_000).removed == 1
    assert not store.missing(older) and not dict(find_keys(store, ["op-1"]))


def test_a_running_builds_tiling_keys_go_last_but_they_go(store):
    older = store.put(noise(10_000, 1))
    let_the_clock_move()
    Pin(store, "running")
    needed = store.put(noise(10_000, 2))
    save_key(store, "op-1", CompiledKey(KeyFacts(log="", seconds=1, memory=2), noise(10_000, 3)))
    assert sweep(store, 25_000).removed == 1 and store.missing(older)
    assert sweep(store, 1).removed == 1 and not store.missing(needed)


def test_a_tiling_key_of_version_1_is_read_and_a_later_one_is_a_miss(store):
    entry = b'{"version":%d,"log":"","seconds":1.5,"memory":7}\nobject'
    store.save("keys", {"op-1": entry % 1, "op-2": entry % 2})
    assert [(name, key.object) for name, key in find_keys(store, ["op-1", "op-2"])] == [("op-1", b"object")]


def test_a_sweep_spares_what_a_running_build_has_used(store):
    unused, needed = store.put(noise(100, 1), noise(100, 2))
    let_the_clock_move()
    pin = Pin(store, "build")
    store.missing([needed])
    let_the_clock_move()
    sweep(store, 0)
    assert store.backend.read("blobs", [unused, needed]).count(None) == 1
    pin.release()
    sweep(store, 0)
    assert store.missing([unused, needed]) == {unused, needed}


def test_no_redis_value_is_larger_than_a_chunk(site):
    server = site.redis()
    Store(RedisBackend(RedisClient(server.url, retry_seconds=5))).put(noise(3 * CHUNK_BYTES))
    (key,) = server.client.keys("farm:store:*blobs[:.]*")
    assert max(map(len, server.client.hvals(key))) == CHUNK_BYTES


def test_a_hit_keeps_what_would_explain_the_next_miss(store):
    action = action_with(digest_of(b"one"))
    origins = store.put(action.encode(), b"")
    store.put_result(action, result_of(store, action, opened=True))
    let_the_clock_move()
    Pin(store, "build")
    assert store.look_up([action]) != [None]
    sweep(store, 0)
    assert origins == [action.key, action.inputs] and not store.missing(origins)


def test_a_redis_that_is_too_full_to_write_to_can_be_swept(site):
    server = site.redis()
    store = Store(RedisBackend(RedisClient(server.url, retry_seconds=0)))
    digests = store.put(noise(100))
    server.client.config_set("maxmemory", 1)
    with pytest.raises(FarmError):
        store.put(b"more")
    assert sweep(store, 0).removed == 1
    assert store.backend.read("blobs", digests) == [None]
