"""A bad tiling key: who is known to have made it, and how it leaves the cache."""

import json
import signal

import pytest

from farm.store.redis import RedisBackend
from farm.store.store import Store
from tests.faults.cluster import covering
from tests.faults.tiling_keys.key_farm import LINEAR, OTHER, PLAIN, counts, fault, keys, submit
from tests.harness import FARM, wait_for
from tests.marks import slow_cases

WRONG = 'set -- "$@" -DWRONG'
# The made-up linker refuses such an object.
DAMAGED = '$compiler "$@"; while [ "$1" != -o ]; do shift; done; echo DAMAGED >> "$2"; exit'
# It makes each object half a megabyte larger, of which the kernel keeps nothing.
LARGE = DAMAGED.replace("echo DAMAGED", "(echo PADDING; head -c 500000 /dev/urandom)")


def stored_keys(site):
    return site.farm("cache", "stats", "--json").json["tiling_keys"]


@pytest.fixture
def built_with_keys_of_b(farm, key_gate, start_on_a):
    """The kernel runs on a. Three of its keys run on b, whose bisheng first runs the spoiler."""

    def build(spoiler):
        key_gate.spoil("b", spoiler)
        key_gate.hold("a")
        running, a, b = start_on_a()
        wait_for(lambda: len(farm.keys("store:v1:keys:*")) == 3)
        key_gate.release()
        return running.wait(), a, b

    return build


def test_verify_avoids_and_evict_finds_a_host_whose_keys_came_from_the_cache(site, farm, cv, key_gate):
    key_gate.spoil("sick", WRONG)
    sick = farm.worker("sick")
    farm.submit(LINEAR).wait()
    site.farm("drain", "sick")
    farm.worker("a")
    farm.submit(OTHER).wait()
    cv.relink()
    assert farm.submit(LINEAR, "--json").wait().json["tiling_keys"]["cached"] == 12

    site.farm("resume", "sick")
    wait_for(lambda: farm.paused("sick") == "")
    farm.worker("c")
    verified = site.farm("verify", "--tree", cv.tree, "--ops", LINEAR, "--json", code=1).json
    assert verified["tiling_keys"]["built"] == {"c": 12}
    assert "on a, sick then, and on c now" in verified["failures"][0]["message"]

    sick.signal(signal.SIGTERM)
    sick.wait()
    assert (
        "names the worker 'sik'. It names a, sick." in site.farm("cache", "evict", "--worker", "sik").stderr
    )
    assert site.farm("cache", "evict", "--worker", "sick", "--json").json["tiling_keys"] == 12
    build = farm.submit(f"{LINEAR},{OTHER}", "--json")
    farm.finish(build, LINEAR)
    assert build.json["counts"]["built"] == 3 and build.json["counts"]["cached"] == 1


def test_if_every_worker_has_had_a_part_verify_compiles_on_two(site, cv, built_with_keys_of_b):
    built_with_keys_of_b(WRONG)
    verified = site.farm("verify", "--tree", cv.tree, "--ops", PLAIN, "--json", code=1).json
    assert verified["tiling_keys"]["built"] == {"a": 4, "b": 4}


def test_evict_takes_keys_that_name_no_worker_as_well(site, farm):
    store = Store(RedisBackend(farm.board.client))
    facts = {"version": 1, "log": "", "seconds": 1, "memory": 1}
    entries = {"old": facts, "sound": facts | {"worker": "a"}, "bad": facts | {"worker": "b"}}
    store.save("keys", {name: json.dumps(one).encode() + b"\nobject" for name, one in entries.items()})
    assert "0 tiling keys" in site.farm("cache", "evict", "--worker", "misspelled").stdout
    assert "2 tiling keys. That includes 1 for which" in site.farm("cache", "evict", "--worker", "b").stdout
    assert [entry.key for entry in store.backend.entries("keys")] == ["sound"]


@pytest.mark.parametrize("how", ["serial", "fails"])
def test_no_cache_takes_a_kernels_old_keys_with_its_result(site, cv, gate, key_gate, how):
    key_gate.spoil("local", WRONG)
    submit(site, cv, LINEAR)
    key_gate.spoil("local", "")
    gate.spoil("local", "exit 1" if how == "fails" else "")
    mode, code = ("farm", 1) if how == "fails" else ("serial", 0)
    submit(site, cv, LINEAR, "--no-cache", "--keep-going", code=code, FARM_TILING_KEYS=mode)
    gate.spoil("local", "")
    cv.relink()
    assert submit(site, cv, LINEAR)["tiling_keys"]["cached"] == 0
    cv.check("--ops", LINEAR)


@pytest.mark.parametrize("ending", ["exit 1", "kill -SEGV $$", *slow_cases("sleep 600")])
def test_keys_are_not_kept_if_the_compiler_fails_after_them(site, cv, gate, ending):
    gate.spoil("local", f'$compiler "$@"; {ending}')
    submit(site, cv, PLAIN, "--timeout", 10, code=3 if "kill" in ending else 1)
    assert cv.keys() and not stored_keys(site)


def test_trial_compiles_are_not_kept_if_a_key_fails_after_them(site, cv):
    cv.control(keys(2), {"match": ".", "trial": True}, fault(1, "fail"))
    submit(site, cv, PLAIN, "-j", 1, code=1)
    assert (len(cv.keys()), stored_keys(site)) == (4, 1)


def test_a_kernel_whose_linker_refuses_anothers_keys_uses_its_own_and_that_host_is_quarantined(
    farm, cv, built_with_keys_of_b
):
    build, _, _ = built_with_keys_of_b(DAMAGED)
    assert counts(farm, build)["built"] == {"a": 4}
    assert "tried again with tiling keys of this worker alone" in build.stderr
    assert "not with the tiling keys that were compiled here" in wait_for(lambda: farm.paused("b"))
    assert not farm.paused("a")


@pytest.mark.parametrize("place", ["the store", *slow_cases("cache_from")])
def test_a_cached_key_that_the_linker_refuses_is_compiled_again(site, cv, gate, key_gate, place):
    other = site.folder / "other"
    # This asc_opc is killed after its keys, so they stay.
    gate.spoil("local", '$compiler "$@"; kill -9 $$')
    key_gate.spoil("local", DAMAGED)
    submit(site, cv, PLAIN, code=3, **({"FARM_STORE": other} if place == "cache_from" else {}))
    gate.spoil("local", ""), key_gate.spoil("local", "")
    found = submit(site, cv, PLAIN, **({"FARM_CACHE_FROM": other} if place == "cache_from" else {}))
    assert (found["tiling_keys"]["built"], found["tiling_keys"]["repeated"]) == ({"local": 4}, 4)
    cv.check("--ops", PLAIN)


def test_a_kernel_that_also_fails_with_its_own_keys_fails_after_one_more_run(site, cv, gate):
    submit(site, cv, LINEAR)
    cv.relink()
    cv.forget_calls()
    gate.spoil("local", '$compiler "$@"; exit 1')
    submit(site, cv, LINEAR, "--keep-going", code=1)
    assert (len(cv.started()), len(cv.keys()), stored_keys(site)) == (6, 12, 0)


def test_keys_that_outgrow_redis_give_way(site, farm, cv, key_gate, start_on_a):
    cv.control(keys(60))
    key_gate.spoil("a", LARGE), key_gate.spoil("b", LARGE)
    farm.redis.client.config_set("maxmemory", farm.redis.client.info("memory")["used_memory"] + 15_000_000)
    build, _, _ = start_on_a(FARM_REDIS_GRACE=5)
    assert sum(counts(farm, build)["built"].values()) == 60
    assert 0 < stored_keys(site) < 30


def test_keys_that_outgrow_the_stores_disk_give_way(namespaces, site, cv, key_gate):
    cv.control(keys(30))
    key_gate.spoil("local", LARGE)
    store = site.folder / "small"
    command = [FARM, "submit", "--tree", cv.tree, "--ops", LINEAR, "-j", 3]
    site.spawn(["unshare", "--mount", *covering([store], "size=6m"), *command], FARM_STORE=store).wait()
    cv.check("--ops", LINEAR)
