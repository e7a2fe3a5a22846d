"""What the terminal, the JSON and the pages say of builds that wait, and of what has been killed."""

import re
import signal
import time

import pytest

from farm.action import Result, digest_of
from farm.services import Services
from farm.settings import Settings
from farm.store.history import History
from tests.browser import Web, browser_page, faults_of_layout, unexplained_words
from tests.faults.farm_under_test import ONE, TWO, logged
from tests.harness import wait_for
from tests.job_files import shell, write_jobs

OTHER_SOC = "ascend910b"


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page


def services_of(site):
    return Services(
        Settings(**{key: site.env.get(f"FARM_{key.upper()}") for key in ("home", "redis_url", "store")})
    )


def record_when(site, condition):
    """Of the newest build."""
    journals = services_of(site).journals
    return wait_for(lambda: [build for build in journals.recent(9)[:1] if condition(build)])[0]


def waits_for(*words):
    return lambda build: all(any(word in wait.reason for wait in build.waits) for word in words)


def unwrapped(process):
    return " ".join(process.stdout.split())


def test_a_build_says_which_worker_it_lacks_and_afterwards_how_long_it_waited(site, cv, farm, gate, page):
    cv.add_for(OTHER_SOC, "Other")
    gate.hold("a")
    socs = ("--soc", f"{cv.soc},{OTHER_SOC}")
    build, web = farm.submit(f"{TWO},Other", *socs, "--wait", "--json"), Web(site)
    unplanned = record_when(site, lambda build: build.time_split.waiting_for_worker > 0.5)
    assert not unplanned.counts and "farm worker --soc" in unplanned.waits[0].cure

    a, attached = farm.worker("a"), site.start("attach", "last")
    lacking = f"Waiting for a worker with soc {OTHER_SOC},"
    record_when(site, lambda build: build.counts.get("running") and waits_for(lacking)(build))
    (listed,) = site.farm("status", "--json").json["builds"]
    assert [wait["cause"] for wait in listed["waits"]] == ["worker"] and listed["seconds_left"] is None
    assert lacking in unwrapped(site.farm("status")) and lacking in unwrapped(site.farm("status", "last"))
    logged(build, lacking)
    logged(attached, lacking)

    farm.board.drain("a", "admin")
    record_when(site, waits_for(lacking, "a is drained by admin"))
    page.goto(f"{web.url}/builds/last")
    assert page.locator("#waits code").all_inner_texts() == [
        "farm resume a",
        f"farm worker --soc {OTHER_SOC}",
    ]
    assert "unknown" in page.inner_text("#left") and not unexplained_words(page, web)
    page.goto(web.url)
    assert lacking in page.inner_text("#running") and "drained by admin" in page.inner_text("#worker-a")
    step, of_build = page.locator("#worker-a .holder a").all()
    assert of_build.get_attribute("href") == f"/builds/{listed['build']}"
    step.click()
    page.wait_for_selector(f"h1:has(.running):has-text('{TWO}_')")

    a.kill()
    killed_at = time.time()
    wait_for(lambda: web.metrics()["farm_lost_workers"] == 1)
    metrics = web.metrics()
    assert metrics["farm_workers"] == 0 and "farm_worker_slots a" not in metrics
    assert unplanned.updated < metrics["farm_lost_worker_last_seen_timestamp_seconds a"] < killed_at
    page.goto(web.url)
    assert re.search(r"last seen \d{4}-.* UTC", page.inner_text("#lost-a"))
    assert not unexplained_words(page, web) and not faults_of_layout(page)
    before = record_when(site, lambda build: not build.counts.get("running")).time_split

    b = site.worker("b", *socs, "--slots", 1)
    split, seconds = build.wait().json["time_split"], build.json["seconds"]
    assert split["waiting_for_worker"] > before.waiting_for_worker > 0.5
    assert 0 < split.pop("short_of_slots") < split["running"]
    assert sum(split.values()) == pytest.approx(seconds, abs=0.02)
    page.goto(f"{web.url}/builds/last")
    assert f"waiting for a worker {split['waiting_for_worker']:.1f} s" in page.inner_text("#time-split")
    assert f"{split['waiting_for_worker']:.1f} s waiting for a worker" in unwrapped(
        site.farm("status", "last")
    )

    by_hour = site.farm("stats", "--json").json["waits_by_hour"]
    assert [sum(hour[key] for hour in by_hour) for key in by_hour[0]] == pytest.approx(
        [
            build.json["time_split"][part]
            for part in ("waiting_for_worker", "waiting_for_slot", "short_of_slots")
        ],
        abs=0.11,
    )

    b.signal(signal.SIGTERM)
    b.wait()
    roster = site.farm("workers", "--json").json
    assert not roster["workers"] and [lost["name"] for lost in roster["lost_workers"]] == ["a"]


def test_wrap_says_which_worker_it_lacks(site, cv, farm):
    cv.write_commands()
    wrapped = site.start("wrap", "--wait", "--", "bash", cv.root / "opc_cmd/opc_cmd.sh")
    logged(wrapped, "farm: Waiting for a worker with")
    wrapped.signal(signal.SIGTERM)
    wrapped.wait(None)


def test_a_build_names_who_holds_the_slots_and_blames_no_worker_for_what_it_did_not_run(
    site, cv, farm, gate, page
):
    history, digest = History(services_of(site).caches), digest_of(b"")
    past = Result(action=digest, outputs={}, log=digest, worker="a", seconds=1, memory=1, opened_watched=True)
    history.note(cv.soc, ONE, "any", past.model_copy(update={"seconds": 1000}))
    history.note(cv.soc, TWO, "any", past)
    history.save_later()()
    gate.hold("a")
    worker, web = farm.worker("a"), Web(site)
    rival = farm.submit(ONE, "--output", "other", FARM_USER="alice")
    first = record_when(site, lambda build: build.counts.get("running") and build.seconds_left)
    build = farm.submit(TWO, "--keep-going", FARM_WORKER_GRACE=1)
    waiting = record_when(site, lambda build: build.waits)
    assert (waiting.waits[0].cause, waiting.waits[0].builds) == ("slot", [first.id])
    assert 900 < waiting.seconds_left < 1003 and waiting.time_split.waiting_for_slot > 0.5
    logged(build, f"Other builds hold 1 of 1 slot: {first.id} of alice@")
    page.goto(f"{web.url}/builds/{waiting.id}")
    page.click("#waits a")
    page.wait_for_url(f"**/{first.id}")
    assert not page.locator("#waits").count()

    rival.signal(signal.SIGINT)
    record_when(site, lambda build: build.counts.get("running") and not build.waits)
    worker.kill()
    (heading,) = [line for line in build.wait(3).stdout.splitlines() if line.startswith("FARM ERROR")]
    assert heading.endswith(f"({cv.soc})") and "waiting for a slot" in build.stdout
    page.goto(f"{web.url}/builds/{waiting.id}")
    assert page.inner_text(".failure > summary").strip().endswith("2 kernels")
    assert page.inner_text(".failure").count("ran on a") == 1


def test_a_compile_that_two_builds_share_has_its_slot_counted_once(site, cv, farm, gate):
    gate.hold("a")
    farm.worker("a")
    builds, ids = [], []
    for user in ("first", "second"):
        builds.append(farm.submit(ONE, "--output", user, FARM_USER=user))
        ids.append(record_when(site, lambda b: b.id not in ids and b.counts.get("running")).id)
    gate.release("a")
    for build in builds:
        build.wait()
    first, second = site.farm("stats", "--json").json["by_user"]
    assert first["name"] == "first" and second["slot_seconds"] == 0
    assert (
        second["saved_seconds"] == pytest.approx(first["slot_seconds"], abs=0.1) and first["slot_seconds"] > 0
    )


def test_a_job_that_has_a_slot_but_no_memory_says_so(site):
    site.env |= {"FARM_LEASE": "2", "FARM_MEMORY": "100MiB"}
    script = 'until [ -e "$1/go" ]; do sleep 0.05; done'
    jobs = (shell(name, script, site.folder, memory="60MiB") for name in ("one", "two"))
    build = site.start("run", write_jobs(site.folder / "jobs/jobs.toml", *jobs), "-j", 2)
    logged(build, "Waiting for memory. A step needs about 60.0 MiB, and local has a free slot")
    (site.folder / "go").touch()
    build.wait()


def test_a_night_does_not_blame_the_build_in_a_reserved_slot_and_says_when_redis_is_away(site):
    site.env |= {"FARM_LEASE": "4", "FARM_STORE": str(site.folder / "store")}
    redis = site.redis()
    site.worker("a", "--slots", 2, FARM_INTERACTIVE_SLOTS=1)
    ids = []
    for name, priority in [("mine", "interactive"), ("first", "nightly"), ("second", "nightly")]:
        jobs = write_jobs(site.folder / name / "jobs.toml", shell(name, f"sleep 500 # {name}"))
        site.start("run", jobs, FARM_PRIORITY=priority)
        record = record_when(site, lambda b: b.id not in ids and (b.waits or b.counts.get("running")))
        ids.append(record.id)
    assert [wait.builds for wait in record.waits] == [[ids[1]]]
    redis.stop()
    assert record_when(site, waits_for("Waiting for Redis")).seconds_left is None


@pytest.mark.slow
def test_builds_of_very_short_steps_do_not_blame_a_healthy_worker(site):
    site.redis()
    site.worker("a", "--slots", 1)
    builds = []
    for user in ("first", "second", "third"):
        jobs = (shell(f"{user}{number}", f"true {number}") for number in range(600))
        builds.append(site.start("run", write_jobs(site.folder / user / "jobs.toml", *jobs), FARM_USER=user))
    assert not any("Read that worker" in build.wait().stderr for build in builds)


@pytest.mark.parametrize("has_farm", [True, False], ids=["farm", "embedded"])
def test_the_log_so_far_stays_when_its_submitter_is_killed(site, page, has_farm):
    site.env["FARM_LEASE"] = "2"
    redis = has_farm and site.redis()
    if redis:
        site.worker("a", "--slots", 2)
    # On a farm, this job ends before the board has noticed that nobody will note its log.
    ends = shell("ends", 'echo so far; until [ -e "$1/go" ]; do sleep 0.05; done', site.folder)
    jobs = write_jobs(site.folder / "jobs/jobs.toml", shell("hangs", "echo so far; sleep 500"), ends)
    build, web = site.start("run", jobs, *([] if redis else ["-j", 2])), Web(site)
    record = record_when(site, lambda build: build.counts.get("running") == 2)
    pages = [f"/builds/{record.id}/steps/{number}" for number in (0, 1)]
    wait_for(lambda: all("so far" in web.get(path) for path in pages))
    seen_at = time.time()
    record_when(site, lambda build: build.updated > seen_at + 0.4)
    build.kill()
    (site.folder / "go").touch()
    wait_for(lambda: not (redis.client.keys("farm:board:*:ticket:*") if redis else site.leftovers()[1:]))
    for path in pages:
        page.goto(web.url + path)
        assert page.inner_text("#log pre").strip() == "so far"
    record.updated -= 100
    services_of(site).journals.append(record, [], [])
    assert re.findall(r"stopped on .*\n(.*)", site.farm("logs", "last").stdout) == ["so far"] * 2


def test_a_miss_is_explained_by_my_last_build_or_says_whose_it_compares_with(site, demo, farm, page):
    site.worker("a", "--simulate", "--soc", OTHER_SOC)
    site.farm("submit", *demo.flags, "Relu", FARM_USER="alice")
    site.farm("submit", *demo.flags, "Relu", "--op-debug-config", "ccec_g", FARM_USER="bob")
    web = Web(site)
    page.goto(f"{web.url}/builds/last")
    assert "(compared with a build of alice)" in page.inner_text("#cache")
    demo.edit("relu/relu.cpp", "// Alice's edit")
    site.farm("submit", *demo.flags, "Relu", FARM_USER="alice")
    page.goto(f"{web.url}/builds/last")
    assert page.inner_text("#cache td").splitlines()[0] == "activation/relu/op_kernel/relu.cpp changed"
