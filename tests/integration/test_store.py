"""The contract that all three back ends keep."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from farm.action import Action, File, Result, digest_of
from farm.errors import FarmError
from farm.journal import BuildRecord, Journal
from farm.services import Services
from farm.settings import Settings
from farm.store import pins, sweeping
from farm.store.backend import CHUNK_BYTES, UNFINISHED
from farm.store.copying import Copied, StoreCopy
from farm.store.directory import DirectoryBackend
from farm.store.evictions import Evictions
from farm.store.journals import save_ended
from farm.store.pins import Pin
from farm.store.reader import MissingBlob, Query, StoreReader
from farm.store.redis import RedisBackend
from farm.store.store import Store
from farm.store.tiling_keys import CompiledKey, KeyFacts, find_keys, save_keys
from farm.system.content import SMALL_BYTES, LargeContent, pieces_of, whole
from farm.system.redis_client import RedisClient
from tests.harness import wait_for

FACTS = KeyFacts(log="a\nwarning", seconds=1, memory=2)


@pytest.fixture
def services(site, place, monkeypatch):
    monkeypatch.setattr(pins, "UNHEARD_SECONDS", 0)
    return Services(Settings(store=place, home=site.folder / "home", redis_grace=5))


@pytest.fixture
def store(services):
    return services.configured_store


@pytest.fixture
def sweep(services):
    return lambda limit: sweeping.sweep(services.configured_store, services.records, lambda _: limit)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def let_the_clock_move(store):
    """A file system's moves in steps of a few milliseconds, and a bucket's in seconds."""
    due = store.backend.now() + (2 if "s3:" in store.backend.address else 0.01)
    wait_for(lambda: store.backend.now() >= due)


def action_with(library):
    return Action(
        kind="compile", name="K", args=("asc_opc",), inputs=digest_of(b""), watched={"lib.so": library}
    )


def save_result(store, action, *, opened=True):
    log, output = store.put(b"log", noise(100))
    figures = {"worker": "a", "seconds": 1, "memory": 1}
    result = Result(
        action=action.key, outputs={"K.o": File(digest=output)}, log=log, opened_watched=opened, **figures
    )
    store.put_results([(action, result)])
    return result


def pin_of(services, *digests):
    pin = Pin(services.records, "running")
    pin.renew()
    pin.add(digests)
    pin.save()
    return pin


def test_blobs_of_any_size_come_back_in_pieces(store):
    sizes = (0, 1, SMALL_BYTES, SMALL_BYTES + 1, CHUNK_BYTES - 30, CHUNK_BYTES, 11 * CHUNK_BYTES + 5)
    blobs = [*map(noise, sizes), bytes(20 * CHUNK_BYTES)]
    digests = store.put(*blobs)
    assert list(store.get_blobs(digests)) == blobs
    assert max(len(piece) for blob in store.blobs(digests) for piece in pieces_of(blob)) <= CHUNK_BYTES
    assert store.missing([*digests, digest_of(b"absent")]) == {digest_of(b"absent")}
    assert StoreReader(store.backend).missing([*digests, digest_of(b"absent")]) == {digest_of(b"absent")}


@pytest.mark.parametrize("chunks", [1, 5])
def test_a_value_may_end_exactly_where_a_chunk_or_a_part_does(store, chunks):
    written = [noise(CHUNK_BYTES, number) for number in range(chunks)]
    assert store.backend.write_chunks("blobs", "key", written)
    assert b"".join(
        [*store.backend.read("blobs", ["key"]), *store.backend.read_rest("blobs", "key")]
    ) == b"".join(written)


@pytest.mark.parametrize("size", [1000, 3 * CHUNK_BYTES])
@pytest.mark.parametrize("damage", ["bytes", "contents", "truncated", "empty"])
def test_a_damaged_blob_is_detected_and_dropped(store, damage, size):
    (digest,) = store.put(noise(size))
    if damage == "contents":
        store.save("blobs", {digest: noise(size, 1)})
    else:
        (packed,) = store.backend.read("blobs", [digest])
        store.backend.remove("blobs", [digest])
        damaged = {"bytes": packed[:500] + b"x" * 500, "truncated": packed[:500], "empty": b""}[damage]
        store.backend.write("blobs", {digest: damaged})
    assert StoreReader(store.backend).unreadable([digest]) == {digest} and not store.missing([digest])
    with pytest.raises(MissingBlob):
        store.get(digest)
    assert store.missing([digest]) == {digest}


def test_a_write_whose_source_fails_leaves_nothing(store):
    def pieces():
        yield noise(7 * CHUNK_BYTES)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.save("blobs", {"key": LargeContent(8 * CHUNK_BYTES, pieces)})
    assert store.backend.entries("blobs") == []


def test_a_stalled_write_is_listed_and_swept_and_then_starts_again(store, sweep, monkeypatch):
    data, swept = noise(12 * CHUNK_BYTES), []

    def pieces():
        yield data[: 7 * CHUNK_BYTES]
        if not swept:
            (entry,) = store.backend.entries("blobs")
            assert entry.key.endswith(UNFINISHED) and entry.size >= 5 * CHUNK_BYTES
            assert sweep(1 << 40).removed == 0
            monkeypatch.setattr(sweeping, "UNFINISHED_SECONDS", -5)
            swept.append(sweep(1 << 40))
            assert swept[0].freed == entry.size and not store.backend.entries("blobs")
        yield data[7 * CHUNK_BYTES :]

    store.save("blobs", {digest_of(data): LargeContent(len(data), pieces)})
    assert swept and store.get(digest_of(data)) == data and len(store.backend.entries("blobs")) == 1


def test_a_listing_has_every_entry_once(store):
    digests = store.put(*(b"%d" % number for number in range(120)))
    assert sorted(entry.key for entry in store.backend.entries("blobs")) == sorted(digests)


@pytest.mark.parametrize("opened", [True, False])
def test_a_result_holds_for_another_library_only_if_it_never_opened_its_own(store, opened):
    action, other = action_with(digest_of(b"one")), action_with(digest_of(b"two"))
    result = save_result(store, action, opened=opened)
    assert store.look_up([Query.of(action), Query.of(other)]) == [result, None if opened else result]


def test_a_result_that_lost_a_file_is_a_miss(store):
    result = save_result(store, action := action_with(digest_of(b"one")))
    store.backend.remove("blobs", [result.outputs["K.o"].digest])
    assert store.look_up([Query.of(action)]) == [None]


@pytest.fixture
def marks_each_use(monkeypatch):
    monkeypatch.setattr("farm.store.bucket.RENEW_AFTER_SECONDS", -1)


def test_a_sweep_removes_the_least_recently_used(store, sweep, marks_each_use):
    digests = []
    for seed in range(3):
        digests += store.put(noise(10_000, seed))
        let_the_clock_move(store)
    store.missing(digests[:1])
    let_the_clock_move(store)
    assert sweep(50_000).removed == 0
    assert sweep(25_000).removed == 1
    assert store.missing(digests) == {digests[1]}


@pytest.mark.parametrize("size", [10_000, 3 * CHUNK_BYTES])
def test_a_sweep_removes_tiling_keys_before_anything_else(site, store, sweep, size):
    older = store.put(noise(10_000, 1))
    let_the_clock_move(store)
    save_keys(store, {"op-1": CompiledKey(FACTS, data := b"\n" + noise(size))})
    absent, key = find_keys(store, ["op-0", "op-1"], site.folder)
    let_the_clock_move(store)
    assert sweep(15_000).removed == 1
    assert absent is None and key.facts == FACTS and whole(key.object) == whole(key.object) == data
    assert list(find_keys(store, ["op-1"], site.folder)) == [None] and not store.missing(older)


def test_a_running_builds_tiling_keys_go_last_but_they_go(services, store, sweep):
    older = store.put(noise(10_000, 1))
    let_the_clock_move(store)
    let_the_clock_move(store)
    pin_of(services, *(needed := [digest_of(noise(10_000, 2))]))
    let_the_clock_move(store)
    store.put(noise(10_000, 2))
    save_keys(store, {"op-1": CompiledKey(FACTS, noise(10_000, 3))})
    assert sweep(25_000).removed == 1 and store.missing(older)
    assert sweep(1).removed == 1 and not store.missing(needed)


def test_a_tiling_key_of_version_1_is_read_and_a_later_one_is_a_miss(site, store):
    entry = b'{"version":%d,"log":"","seconds":1.5,"memory":7}\nobject'
    store.save("keys", {"op-1": entry % 1, "op-2": entry % 2})
    assert [key and key.object for key in find_keys(store, ["op-1", "op-2"], site.folder)] == [
        b"object",
        None,
    ]


def test_a_sweep_spares_what_a_running_build_has_listed_or_may_not_have_heard_of(services, store, sweep):
    pin = pin_of(services)
    others, listed = store.put(noise(100, 1), noise(100, 2))
    let_the_clock_move(store)
    let_the_clock_move(store)
    pin.add([listed])
    pin.save()
    let_the_clock_move(store)
    (unheard,) = store.put(noise(100, 3))
    sweep(0)
    assert store.missing([others, listed, unheard]) == {others}
    pin.release()
    let_the_clock_move(store)
    sweep(0)
    assert not store.backend.entries("blobs") and not services.records.backend.entries("marks")


def test_a_hit_keeps_what_would_explain_the_next_miss(store, marks_each_use):
    action = action_with(digest_of(b"one"))
    origins = store.put(action.encode(), b"")
    save_result(store, action)
    let_the_clock_move(store)
    before = {entry.key: entry.used for entry in store.backend.entries("blobs")}
    assert store.look_up([Query.of(action)]) != [None] and origins == [action.key, action.inputs]
    assert all(entry.used > before[entry.key] for entry in store.backend.entries("blobs"))


def test_a_copy_has_all_that_is_sound_and_can_be_repeated(site, store):
    def copy(source, target):
        return StoreCopy(source.backend, target, site.folder).run()

    source = Store(DirectoryBackend(site.folder / "source"))
    result = save_result(source, action := action_with(digest_of(b"one")))
    large, *spoiled = source.put(noise(6 * CHUNK_BYTES), noise(10), noise(2 * CHUNK_BYTES))
    source.save("blobs", {spoiled[0]: b"other", spoiled[1]: noise(2 * CHUNK_BYTES, 1)})
    first = copy(source, store)
    assert (first.copied, first.already_there, first.corrupt) == (4, 0, 2) and not source.missing(spoiled)
    assert copy(source, store) == Copied(0, 0, 4, 2, 0)
    back = Store(DirectoryBackend(site.folder / "back"))
    assert copy(store, back).copied == 4
    assert back.look_up([Query.of(action)]) == [result] and back.get(large) == noise(6 * CHUNK_BYTES)


def test_a_place_with_no_store_is_told_from_one(services, place, store):
    backend = services.backend_at(place, only_reads=True)
    with pytest.raises(FarmError, match="There is no store in"):
        backend.check_exists()
    store.put(b"")
    backend.check_exists()


def test_writers_at_once_lose_none_of_each_others_evictions(services, place, store):
    def evict(number):
        Store(services.backend_at(place)).add_evictions(Evictions({f"subject-{number}": number + 1}))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(evict, range(8)))
    assert store.evictions().times == {f"subject-{number}": number + 1 for number in range(8)}
    store.backend.write("evictions", {"latest": b"damaged"})
    with pytest.raises(FarmError, match="is damaged"):
        StoreReader(store.backend).evictions()
    store.add_evictions(Evictions())
    assert len(store.evictions().times) == 8 and len(store.names("evictions")) == 2


def test_a_refusal_to_delete_is_not_taken_for_an_absent_object(site, bucket):
    store = Services(Settings(store=bucket.url, home=site.folder / "home")).configured_store
    digests = store.put(b"")
    bucket.failure, bucket.failure_code, bucket.fails = (
        403,
        "AccessDenied",
        lambda method, name: method == "DELETE",
    )
    with pytest.raises(FarmError, match="refused delete_object"):
        store.backend.remove("blobs", digests)


def test_a_list_of_builds_shows_this_hosts_while_its_bucket_fails(site, bucket):
    services = Services(Settings(store=bucket.url, home=site.folder / "home"), only_reads=True)
    for store, name in {
        services.records: "20270101-000000-aa",
        services.configured_store: "20270101-000000-bb",
    }.items():
        figures = dict.fromkeys(["command", "title", "owner", "priority"], "") | {"started": 0, "updated": 0}
        save_ended(store, Journal(BuildRecord(id=name, state="built", **figures)))
    assert len(services.journals.recent(5)) == 2
    bucket.failure, bucket.failure_code = 403, "AllAccessDisabled"
    assert [build.id for build in services.journals.recent(5)] == ["20270101-000000-aa"]


def test_no_redis_value_is_larger_than_a_chunk_and_an_unfinished_one_expires(site):
    server, lives = site.redis(), []

    def chunks():
        yield noise(CHUNK_BYTES)
        lives.extend(map(server.client.ttl, server.client.keys("farm:store:*blobs:*")))
        yield noise(10)

    backend = RedisBackend(RedisClient(server.url, retry_seconds=5))
    Store(backend).put(noise(3 * CHUNK_BYTES))
    (key,) = server.client.keys("farm:store:*blobs:*")
    assert max(map(len, server.client.hvals(key))) == CHUNK_BYTES and server.client.delete(key)
    assert backend.write_chunks("blobs", "key", chunks())
    assert 0 < lives[0] <= 60 and server.client.ttl("farm:store:v1:blobs:key") == -1


def test_a_redis_that_is_too_full_to_write_to_can_be_swept(site):
    server = site.redis()
    store = Store(RedisBackend(RedisClient(server.url, retry_seconds=0)))
    digests = store.put(noise(100))
    server.client.config_set("maxmemory", 1)
    with pytest.raises(FarmError):
        store.put(b"more")
    assert sweeping.sweep(store, store, lambda _: 0).removed == 1
    assert store.backend.has("blobs", digests) == [False]
