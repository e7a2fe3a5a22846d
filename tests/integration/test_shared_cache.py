"""A bucket as the store, and stores that are only read."""

import os
import re
import shutil
from pathlib import Path

import pytest
import redis

from farm.action import digest_of
from farm.services import Services
from farm.settings import Settings
from tests.bucket import PULL_REQUEST, READER
from tests.cv_tree import CvTree
from tests.harness import FARM, RedisServer, git, wait_for
from tests.job_files import shell, write_jobs
from tests.nights import write_nightly
from tests.trees import contents

KERNELS = 15


def submit(site, demo, home, *flags, **env):
    shutil.rmtree(demo.root, ignore_errors=True)
    return site.farm("submit", *demo.flags, "--json", *flags, FARM_HOME=site.folder / home, **env)


def recipe(name):
    """A script of the page on sharing, as it stands there."""
    page = (Path(__file__).parents[2] / "docs/how-to/pull-request.md").read_text()
    return re.search(rf"(?s)```bash\n(# {name}.*?)```", page)[1]


@pytest.mark.slow
def test_the_recipe_fills_a_bucket_and_a_pull_request_compiles_only_what_it_changed(site, bucket, cv):
    def run(name, home, **env):
        script = (
            recipe(name)
            .replace("s3://cache/", f"s3://{bucket.name}/")
            .replace("https://s3.example.com", bucket.endpoint)
        )
        path = f"{Path(FARM).parent}:{site.env['PATH']}"
        return site.spawn(
            ["sh", "-ec", script], cwd=cv.tree, PATH=path, FARM_HOME=site.folder / home, **env
        ).wait()

    write_nightly(cv.tree, {"path": ".", "socs": [cv.soc]})
    run("The writer", "night")
    before = bucket.listing()
    shutil.rmtree(cv.root)
    cv.forget_calls()
    git(cv.tree, "init")
    git(cv.tree, "add", ".")
    git(cv.tree, "commit", "-m", "main")
    git(cv.tree, "remote", "add", "origin", cv.tree)
    bucket.requests.clear()
    for source in cv.tree.rglob("col2im.cpp"):
        source.write_text(f"{source.read_text()}// edited\n")
    assert (
        "col2im.cpp changed"
        in site.farm("explain", "Col2im", cwd=cv.tree, FARM_CACHE_FROM=bucket.url, **READER).stdout
    )
    build = run("A reader", "developer", **READER)
    cv.check()
    assert {kernel.partition("_")[0] for kernel in cv.started()} == {"Col2im"}
    assert (
        f"Cache hits: 0 from the store, 29 from {bucket.url}." in build.stdout
        and "cache_from" not in build.output
    )
    assert not bucket.writes()
    own = {"FARM_STORE": f"s3://{bucket.name}/pr/8", "FARM_CACHE_FROM": bucket.url, **PULL_REQUEST}
    for _ in range(2):
        site.farm(
            "submit", "--ops", "ResizeLinear,Iou3D", cwd=cv.tree, FARM_HOME=site.folder / "all-hits", **own
        )
    assert not [name for name in bucket.names("packs") if name.startswith("pr/")]
    pushes = [run("A pull request", f"push-{number}", PR_NUMBER=7, **PULL_REQUEST) for number in range(2)]
    assert "(3 built)" in pushes[0].stdout and "(3 cached)" in pushes[1].stdout
    assert [line for push in pushes for line in push.output.splitlines() if bucket.name in line] == [
        f"Cache hits: {own} from the store, 0 from {bucket.url}." for own in (0, 3)
    ]
    assert {name: mark for name, mark in bucket.listing().items() if not name.startswith("pr/")} == before


def test_a_farm_keeps_files_in_the_bucket_and_journals_in_redis_and_shows_no_secret(site, bucket, demo):
    server = site.redis()
    site.env |= {
        "FARM_STORE": bucket.url,
        "FARM_LOG_LEVEL": "debug",
        "FARM_PASS_ENV": "AWS_SECRET_ACCESS_KEY",
    }
    worker = site.worker("a", "--simulate", "--soc", "ascend910b")
    outputs = [submit(site, demo, "one"), again := submit(site, demo, "two")]
    assert again.json["counts"]["cached"] == KERNELS
    assert {key.split(b":")[3] for key in server.client.keys("farm:store:*")} == {b"builds", b"journals"}
    jobs = write_jobs(site.folder / "jobs/jobs.toml", shell("show", "env"))
    write_nightly(site.folder, {"path": demo.tree, "socs": ["ascend910b"], "package": ["env"]}, jobs=[jobs])
    outputs += [
        site.farm("nightly", "nightly.toml", "--simulate", "--report", "report.html"),
        site.farm("logs", "last", "show"),
    ]
    assert "TMPDIR=" in outputs[-1].stdout
    bucket.failure = 403
    outputs.append(site.farm("cache", "stats", code=3, FARM_BUCKET_GRACE=1))
    files = [path for path in (site.folder / "archive").rglob("*") if path.is_file()]
    texts = [
        *(one.output for one in [*outputs, worker]),
        *(path.read_text(errors="replace") for path in files),
    ]
    assert any("AWS_ENDPOINT_URL" in text for text in texts)
    assert not [text for text in texts if "xyzzy" in text or "plugh" in text]
    assert "succeeded" in site.farm("status", "last").stdout


def test_what_the_buckets_own_rule_removed_is_a_miss(site, bucket, demo):
    site.env["FARM_STORE"] = bucket.url
    submit(site, demo, "one")
    before = contents(demo.root)
    for name in list(bucket.listing())[::3]:
        bucket.call("delete_object", Key=name)
    assert 0 < submit(site, demo, "two").json["counts"]["built"] <= KERNELS and contents(demo.root) == before


def test_an_old_object_that_is_used_is_made_new(site, bucket):
    store = Services(Settings(store=bucket.url)).configured_store
    digests = store.put(b"contents")
    bucket.requests.clear()
    assert not store.missing(digests) and not bucket.writes()
    bucket.ahead = 4 * 86400
    assert not store.missing(digests) and bucket.writes() == 1 and store.get(digests[0]) == b"contents"


def test_a_build_outlasts_an_outage_of_its_bucket(site, bucket, demo):
    demo.edit("add/add.cpp", "// simulate: seconds=1")
    site.env["FARM_STORE"] = bucket.url
    bucket.requests.clear()
    build = site.start("submit", *demo.flags, "--ops", "Add", FARM_LOG_LEVEL="warning")
    wait_for(bucket.writes)
    bucket.failure = 503
    wait_for(lambda: "bucket_away" in build.stderr)
    bucket.failure = None
    assert "NOT SAVED" not in build.wait().stdout
    assert submit(site, demo, "other", "--ops", "Add").json["counts"]["built"] == 0


@pytest.mark.parametrize(
    ("env", "code", "words"),
    [
        (READER, 0, "Name one that you may only read in cache_from"),
        ({"AWS_ACCESS_KEY_ID": ""}, 0, "There are no credentials"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, 0, "is unreachable"),
        ({"FARM_STORE": "s3://absent/farm"}, 0, "(NoSuchBucket). Check its name"),
        ({"FARM_STORE": "s3://key:xyzzy@cache/farm"}, 2, "is not a valid bucket URL"),
        ({"FARM_STORE": "s3://cache/farm?profile=absent"}, 0, "(absent) could not be found"),
    ],
)
def test_a_bucket_that_cannot_be_used_gets_its_fix(site, bucket, demo, env, code, words):
    build = site.farm("submit", *demo.flags, "--ops", "Relu", code=code, **{"FARM_STORE": bucket.url, **env})
    assert words in build.stderr and "xyzzy" not in build.output
    assert code or "the results of Relu" in build.stdout


def test_the_cache_commands_and_doctor_work_on_a_bucket_and_touch_nothing_else_in_it(site, bucket, demo):
    foreign = ["farm/v1/blobs/notes.txt", "farm2/v1/blobs/ab/abc"]
    for name in foreign:
        bucket.call("put_object", Key=name, Body=b"somebody else's")
    submit(site, demo, "home")
    assert (
        site.farm("cache", "copy", site.folder / "home/store", bucket.url, "--json").json["copied"] > KERNELS
    )
    site.env["FARM_STORE"] = bucket.url
    assert submit(site, demo, "other").json["counts"]["cached"] == KERNELS
    stats = site.farm("cache", "stats", "--json").json
    assert stats["store"] == bucket.url and (stats["packs"], stats["results"], stats["builds"]) == (6, 0, 2)
    assert site.farm("cache", "evict", "Add", *demo.flags, "--json").json["removed"] > 0
    doctor = site.farm(
        "doctor", "--simulate", FARM_CACHE_FROM=f"{site.folder}/home/store,{bucket.url}-typo"
    ).stdout
    assert (
        f"removed a file in {bucket.url}" in doctor
        and "home/store can be read" in doctor
        and "There is no store" in doctor
    )
    assert (
        0
        < site.farm("cache", "gc", "--limit", stats["bytes"] // 2, "--json").json["remaining"]
        < stats["bytes"] // 2
    )
    site.farm("cache", "evict", "--all")
    left = {name.split("/")[2] for name in bucket.listing().keys() - set(foreign)}
    assert set(foreign) < set(bucket.listing())
    assert left <= {"farm-store", "history-packs", "evictions", "builds", "journals", "stats"}


@pytest.mark.slow
def test_a_bucket_is_swept_only_to_its_own_limit(site, bucket, demo):
    site.env |= {"FARM_STORE": bucket.url, "FARM_STORE_LIMIT": "1"}
    submit(site, demo, "home", "--ops", "Add")
    before = bucket.listing().keys()
    submit(site, demo, "home", "--ops", "Relu")
    assert site.farm("cache", "gc", "--json").json["removed"] == 0 and bucket.listing().keys() > before
    submit(site, demo, "home", "--ops", "Gelu", FARM_BUCKET_LIMIT=1)
    assert not bucket.listing().keys() > before
    submit(site, demo, "home", "--ops", "MatMul")
    site.farm("cache", "limit", 1)
    assert site.farm("cache", "gc", "--json").json["removed"] > 0


def test_a_named_profile_has_its_own_endpoint_and_a_readers_typo_gets_its_fix(site, bucket):
    Services(Settings(store=bucket.url)).configured_store.put(b"")
    profile = f"[profile far]\nendpoint_url={bucket.endpoint}\naws_access_key_id=a\naws_secret_access_key=b"
    (config := site.folder / "aws").write_text(profile)
    sources = f"{bucket.url}?profile=far,{bucket.url}-typo?profile=far"
    env = {"AWS_CONFIG_FILE": config, "AWS_ENDPOINT_URL": "http://127.0.0.1:1", "FARM_CACHE_FROM": sources}
    said = site.farm("doctor", "--simulate", **env).stdout
    assert f"{bucket.url} can be read" in said and "-typo, or no right to read it" in said


def test_a_store_that_is_only_read_gives_its_hits_and_stays_as_it_was(request, site, place, demo):
    submit(site, demo, "writer", FARM_STORE=place if "s3:" not in place else "")
    if "s3:" in place:
        # Loose entries, as a folder that some other program has uploaded has them.
        server = request.getfixturevalue("bucket")
        for name, data in contents(site.folder / "writer/store").items():
            server.call("put_object", Key=f"farm/{name}", Body=data)
    built, backend = contents(demo.root), Services(Settings(store=place)).configured_store.backend
    # Two kernels lose their objects: one is gone, and the other is replaced.
    store = Services(Settings(store=place)).configured_store
    gone, replaced = [
        digest_of(data) for name, data in built.items() if name.endswith(".o") and "Add_" in name
    ][:2]
    backend.remove("blobs", [gone])
    store.save("blobs", {replaced: b"poison"})
    before = [sorted(backend.entries(namespace)) for namespace in ("blobs", "results", "history", "builds")]
    env = {"FARM_CACHE_FROM": place, "AWS_ACCESS_KEY_ID": ""}
    if place.startswith("redis"):
        rules = ["on", "nopass", "~farm:*", "+@read"]
        redis.Redis.from_url(place).execute_command("ACL", "SETUSER", "reader", *rules)
        env["FARM_CACHE_FROM"] = place.replace("//", "//reader:xyzzy@")
    first = submit(site, demo, "reader", **env)
    assert list(first.json["cache_from"].values()) == [KERNELS - 2] and contents(demo.root) == built
    assert "has corrupt entries" in first.json["warnings"][0] and "xyzzy" not in first.output
    again = submit(site, demo, "reader", **env).json
    assert again["counts"]["cached"] == KERNELS and list(again["cache_from"].values()) == [0]
    assert [
        sorted(backend.entries(namespace)) for namespace in ("blobs", "results", "history", "builds")
    ] == before


def test_stores_that_hang_trickle_or_are_absent_cost_a_warning_each(site, bucket, demo):
    submit(site, demo, "writer")
    site.farm("cache", "copy", site.folder / "writer/store", bucket.url)
    # Reading a pipe hangs, as a dead NFS server would.
    hanging = shutil.copytree(site.folder / "writer/store", site.folder / "hanging")
    for path in list(hanging.glob("v1/*/*/*")):
        path.unlink()
        os.mkfifo(path)
    bucket.delay = 3.75
    bad = [
        str(hanging),
        bucket.url,
        "redis://127.0.0.1:1/0",
        str(site.folder / "absent"),
    ]
    sources = ",".join([*bad, good := str(site.folder / "writer/store")])
    build = submit(site, demo, "reader", FARM_CACHE_FROM=sources, FARM_CACHE_FROM_TIMEOUT=5).json
    assert build["cache_from"] == dict.fromkeys(bad, 0) | {good: KERNELS}
    assert sorted(text.split()[1] for text in build["warnings"]) == sorted(bad)
    assert sum("too slow" in text for text in build["warnings"]) == 2


def test_tiling_keys_and_fingerprinted_jobs_come_from_a_store_that_is_only_read(site):
    cv = CvTree(site.folder / "cv", tiling_keys=True).source(site)
    cv.control({"match": ".", "keys": 2})
    build = ["submit", "--tree", cv.tree, "--ops", "ResizeLinear", "--json"]
    jobs = write_jobs(
        site.folder / "jobs/jobs.toml", shell("check", "true", cache=True, fingerprint=["uname"])
    )
    site.farm(*build)
    site.farm("run", jobs)
    cv.relink()
    site.env |= {"FARM_HOME": str(site.folder / "reader"), "FARM_CACHE_FROM": str(site.folder / "home/store")}
    summary = site.farm(*build).json
    assert (
        summary["counts"]["built"] == 3
        and summary["tiling_keys"]["cached"] == summary["tiling_keys"]["total"]
    )
    cv.check("--ops", "ResizeLinear")
    assert list(site.farm("run", jobs, "--json").json["cache_from"].values()) == [1]


def test_the_s3_client_is_imported_only_for_a_bucket(site, demo):
    assert "botocore" not in site.farm("submit", *demo.flags, PYTHONPROFILEIMPORTTIME=1).stderr


def test_a_comma_in_a_password_does_not_split_cache_from():
    places = Settings(cache_from="redis://a:1, redis://:xyzzy,plugh@b/0,/c@d").cache_from_places
    assert places == ["redis://a:1", "redis://:xyzzy,plugh@b/0", "/c@d"]


def test_a_copy_whose_source_empties_meanwhile_fails(site, bucket):
    source = Services(Settings(store=(server := RedisServer(site)).url)).store
    source.put(*(os.urandom(500_000) for _ in range(20)))
    bucket.on_request = lambda method, name: method == "PUT" and server.client.flushall()
    assert re.search(r"But \d+ more left", site.farm("cache", "copy", server.url, bucket.url, code=3).stderr)


def test_a_copy_fails_if_results_vanish_between_being_sorted_and_being_packed(site, demo, bucket):
    site.farm("submit", *demo.flags, "Relu")
    results = list((store := site.folder / "home/store").glob("v1/results/*/*"))

    def remove_results(method, name):
        for path in results if method == "PUT" and "/blobs/" in name else ():
            path.unlink(missing_ok=True)

    bucket.on_request = remove_results
    assert f"But {len(results)} more left" in site.farm("cache", "copy", store, bucket.url, code=3).stderr


def test_outputs_that_a_sweep_takes_during_their_upload_are_sent_again_without_another_run(site, bucket):
    script = f"echo ran >> {site.folder}/runs; for n in 1 2; do head -c 1100000 /dev/urandom > $n; done"
    jobs = write_jobs(site.folder / "jobs/jobs.toml", shell("make", script, outputs=["?"]))
    bucket.delay, sent = 0.4, []

    def sweep_the_first(method, name, size):
        if method == "PUT" and size > 1_000_000 and not sent:
            sent.append(name)
            bucket.call("delete_object", Key=name)

    bucket.on_answer = sweep_the_first
    site.env["FARM_STORE"] = bucket.url
    site.redis()
    site.worker("a")
    site.farm("run", jobs)
    assert sent and (site.folder / "runs").read_text() == "ran\n"
