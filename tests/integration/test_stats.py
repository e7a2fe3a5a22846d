"""The record that each build leaves, and what `farm stats` and its page make of the records."""

import itertools
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta, timezone

import pytest

from farm.errors import InputError
from farm.services import Services
from farm.settings import Settings
from farm.stats.findings import findings_of
from farm.stats.period import Period, period_of
from farm.stats.stored import StoredUsage, save_usage
from farm.system.git import commit_of, name_and_head
from tests.browser import Web, browser_page, faults_of_layout, unexplained_words
from tests.checkouts import commit
from tests.harness import FARM, commit_all, git
from tests.job_files import shell, write_jobs
from tests.nights import SOC, night, small_tree, write_nightly
from tests.usage_records import made_up_builds

# Never change it: a later release must read what this one has stored.
VERSION_1 = (
    '{"version":1,"id":"20261230-010000-3fa9c1","command":"nightly","user":"farm","state":"built",'
    '"simulated":false,"started":1798592400.0,"seconds":90.0,"waits":{"1":[1.0,2.0,3.0]},"parts":[{"repository":'
    '"ops","soc":"ascend950","cell":"ops:ascend950","commit":"ab12","toolkit":"9.1.0-8b37","slot_seconds":40.0,'
    '"saved_seconds":20.0,"operators":[["Add",40.0,2,60.0,8,4096]]}]}\n'
)


def store_of(site, place=None):
    return Services(Settings(home=site.env["FARM_HOME"], store=place)).configured_store


def stats(site, *flags):
    return site.farm("stats", "--simulate", "--json", *flags).json


def test_builds_are_counted_by_user_repository_and_soc_after_the_cache_is_emptied(site, place):
    site.env["FARM_STORE"] = place
    demo = small_tree(site.folder / "my-clone")
    commit(demo.tree)
    git(demo.tree, "remote", "add", "origin", "https://me:secret@git.example.com/cann/ops-math.git")
    first = site.farm("submit", *demo.flags, "--json", FARM_USER="first").json
    site.farm("submit", *demo.flags, FARM_USER="second", FARM_HOME=site.folder / "other")
    steps = site.farm("status", first["build"], "--json").json["steps"]
    seconds = pytest.approx(sum(step["seconds"] for step in steps if step["kind"] == "compile"), abs=0.05)
    site.farm("cache", "gc", "--limit", "0", "--yes")
    assert not store_of(site, place).names("journals")

    found = stats(site)
    one, other = found["by_user"]
    assert (one["name"], one["slot_seconds"], one["saved_seconds"]) == ("first", seconds, 0)
    assert (other["name"], other["slot_seconds"]) == ("second", 0) and other["saved_seconds"] > 0
    assert [(use["name"], use["builds"]) for use in found["by_repository"] + found["by_soc"]] == [
        ("ops-math", 2),
        (SOC, 2),
    ]
    assert {cost["operator"] for cost in found["costs"]} == {"Add", "Relu"}
    records = store_of(site, place).load("stats", store_of(site, place).names("stats"))
    assert [json.loads(line)["parts"][0]["commit"] for line in records] == [commit_of(demo.tree)] * 2
    assert "pass --simulate" in " ".join(site.farm("stats").stdout.split())


def test_growth_names_its_commits_and_leaves_out_edits_and_parts_of_operators(site):
    demo = small_tree(site.folder / "ops")
    demo.edit("add/add.cpp", "// simulate: keys=2")
    commit(demo.tree)
    write_nightly(site.folder, {"path": "ops", "socs": [SOC], "prepare": [FARM, "prepare"]}, jobs="jobs.toml")
    write_jobs(site.folder / "jobs.toml", shell("job", "true"))
    site.farm("submit", *demo.flags, "Add", "--dtype", "float16")
    site.farm("submit", *demo.flags)
    source, old = demo.tree / "math/add/op_kernel/add.cpp", commit_of(demo.tree)
    source.write_text(source.read_text().replace("keys=2", "keys=3"))
    site.farm("submit", *demo.flags)
    assert not stats(site)["growth"]["tiling_keys"]

    commit_all(demo.tree, "Add a key")
    night(site)
    commit_all(demo.tree, "Nothing")
    before = commit_of(demo.tree)
    night(site)
    source.write_text(source.read_text().replace("keys=3", "keys=5"))
    commit_all(demo.tree, "Add two keys")
    night(site)
    found = stats(site)
    (keys,), (size,) = found["growth"]["tiling_keys"], found["growth"]["object_bytes"]
    assert (keys["operator"], keys["before"], keys["now"]) == ("Add", 12, 20) and old != before
    assert (keys["from_commit"], keys["to_commit"]) == (before, commit_of(demo.tree))
    assert size["now"] == sum(path.stat().st_size for path in demo.root.glob("*/add/*.o"))
    said = site.farm("stats", "--simulate").stdout
    assert f"{before[:12]}..{commit_of(demo.tree)[:12]}" in said and "12 to 20" in said
    assert max(map(len, said.splitlines())) <= 80
    assert {use["name"]: use["builds"] for use in found["by_soc"]} == {SOC: 6, "": 3}


@pytest.mark.parametrize("seed", range(3))
def test_any_period_adds_up_to_its_builds_however_they_were_packed(site, seed):
    chance, store = random.Random(seed), store_of(site)
    builds, stored = list(made_up_builds(75, 3, operators=3, seed=seed)), StoredUsage(store, simulated=False)
    # Some come late, as a long night does, and some twice, as after `farm cache copy`.
    arriving = [*builds, *chance.sample(builds, 20)]
    arriving.sort(key=lambda one: one.started + chance.choice([0, 0, 0, 86400 * 20]))
    with ThreadPoolExecutor(3) as others:
        packing = []
        for build in arriving:
            save_usage(store, build)
            if chance.random() < 0.05:
                packing += [others.submit(stored.pack, chance.choice([0, 0.02, 9])) for _ in range(2)]
        for one in packing:
            one.result()

    today = datetime.now(timezone.utc).date()
    for number in range(6):
        if number == 3:
            stored.pack()
            assert len([name for name in store.names("stats") if "sum" not in name]) <= 74 + 3
        first, last = sorted(today - timedelta(chance.randrange(-2, 80)) for _ in range(2))
        own = [one for one in builds if first <= date(*time.gmtime(one.started)[:3]) <= last]
        found = findings_of(stored, Period(first, last))
        assert {use.name: use.builds for use in found.by["user"]} == Counter(one.user for one in own)
        parts = [part for one in own for part in one.parts]
        assert found.total.saved_seconds == pytest.approx(sum(part.saved_seconds for part in parts))
        assert sum(cost.slot_seconds for cost in found.costs) == pytest.approx(found.total.slot_seconds)
        assert sum(map(sum, found.waits)) == sum(sum(waits) for one in own for waits in one.waits.values())
        for growth in (one for one in found.growth["object_bytes"] if one.cell):
            nights = [
                (row.object_bytes, part.commit)
                for part in parts
                for row in part.operators
                if (part.cell, row.name) == (growth.cell, growth.operator)
            ]
            (_, old), (_, new) = max(
                reversed([*itertools.pairwise(nights)]), key=lambda two: two[1][0] - two[0][0]
            )
            assert growth[4:8] == (nights[0][0], nights[-1][0], old, new)


def test_a_record_of_version_1_opens_and_one_of_a_later_release_survives_packing(site):
    store, later = store_of(site), b'{"version":2,"id":"20261230-020000-000000","new":1}\n'
    store.save("stats", {"20261230-010000-3fa9c1": VERSION_1.encode(), "20261230-020000-000000": later})
    StoredUsage(store, simulated=False).pack()
    found = site.farm("stats", "--json", "--from", "2026-12-30", "--to", "2026-12-30").json
    assert list(found["total"].values()) == ["all", 1, 40, 20, 3]
    assert found["waits_by_hour"][1] == {"for_worker": 1, "for_slot": 2, "short_of_slots": 3}
    (pack,) = (name for name in store.names("stats") if "pack" in name)
    assert store.load("stats", [pack]) == [VERSION_1.encode() + later]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("2027-02-30", None, None), "is no date"),
        ((None, None, "0"), "is no number of days"),
        ((None, None, "²"), "is no number of days"),
        (("2027-01-01", None, "7"), "either"),
        (("2027-01-02", "2027-01-01", None), "after its end"),
    ],
)
def test_a_wrong_period_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        period_of(*words)


@pytest.mark.parametrize(
    "url", ["git@host:ops.git", "https://u:secret@host/a/ops/", "/srv/ops/.git", "ssh://h/ops.git?t=1"]
)
def test_clones_of_one_repository_have_one_name(tmp_path, url):
    commit(tmp_path)
    git(tmp_path, "remote", "add", "origin", url)
    assert name_and_head(tmp_path) == ("ops", commit_of(tmp_path))


def test_the_page_draws_any_period_at_any_width(site):
    web, store = Web(site), store_of(site)
    assert "No real build" in web.get("/stats") and "is no date" in web.get("/stats?from=soon", 400)
    for build in made_up_builds(70, 4, operators=12):
        save_usage(store, build.model_copy(update={"user": "<b>me</b>"}) if build.user == "ci" else build)
    with browser_page() as page:
        page.goto(f"{web.url}/stats")
        assert page.inner_text("#totals dd") == "120" and page.locator("#time .column").count() == 30
        assert "<b>me</b>" in page.inner_text("#by-user") and "More hosts would help" in page.inner_text(
            "#waits"
        )
        page.click("#hours .column >> nth=10")
        assert page.locator("#hours .column span:visible").inner_text().startswith("10:00 to 11:00 UTC: ")
        page.click("text=Year")
        assert page.inner_text("#totals dd") == "280" and page.locator("#time .column").count() == 53
        assert ".." in page.inner_text("#grown-object_bytes .rise")
        assert not unexplained_words(page, web)
        for width, scheme in itertools.product((1280, 360), ("light", "dark")):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            assert not faults_of_layout(page)
        page.fill("[name=from]", str(datetime.now(timezone.utc).date() - timedelta(3)))
        page.click("button")
        page.wait_for_url("**from=*")
        assert page.locator("#time .column").count() in (4, 5)
