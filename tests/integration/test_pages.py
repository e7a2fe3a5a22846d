"""What the pages say of slow, stopped and silent builds, and how they behave in a browser."""

import json
import signal
import time

import pytest

from farm.journal import Attempt, TimeSplit, Wait, WorkerSlots
from farm.system.removal import remove_tree
from tests.browser import Web, browser_page, faults_of_layout, unexplained_words
from tests.harness import wait_for
from tests.job_files import shell, write_jobs
from tests.journals import journal_of, journals_of
from tests.nights import commit, night, small_tree, write_nightly

HOST = "ascend-build-01.lab.example.com"
LONG_NAME = "ResizeBilinearV2Grad_d23cef93fff814791ef8041ed2fc7e93_high_performance"


@pytest.fixture(scope="module")
def browser():
    with browser_page() as page:
        yield page


@pytest.fixture
def page(browser):
    browser.set_viewport_size({"width": 1280, "height": 800})
    yield browser
    browser.goto("about:blank")


def save_running(site, journal, **changes):
    for name, value in {"state": "running", "updated": time.time(), **changes}.items():
        setattr(journal.build, name, value)
    journal.build.counts = journal.count()
    journals_of(site).append(journal.build, journal.steps.values(), [])


def test_every_attempt_and_every_slot_is_drawn_and_counted(site, cv, page):
    site.redis()
    for name in ("a", "b"):
        site.worker(name, "--soc", cv.soc, "--slots", 4)
    site.worker("of-another-soc", "--soc", "ascend910b")
    cv.control({"match": "^Iou3D", "do": "kill", "times": 2, "seconds": 4})
    build = site.farm("submit", "--tree", cv.tree, "Iou3D", "DIoUGrad", "--json", "--trace", "trace.json")
    assert build.json["retried"] == 1 and "2 earlier attempts took" in build.stderr
    events = json.loads((site.folder / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["fault"] for event in events if event.get("cat") == "attempt"] == ["killed"] * 2
    status = site.farm("status", "mine", "--json").json
    used = sum(event["dur"] for event in events if event["ph"] == "X") / 1e6
    assert status["busy"] == pytest.approx(used / (8 * status["seconds"]), abs=0.005)
    assert status["waited_for"]["name"].startswith("Iou3D")

    page.goto(f"{Web(site).url}/builds/last")
    assert page.locator("#timeline .bar.retried").count() == 2
    assert page.locator("#timeline .host b").all_inner_texts() == ["a", "b"]
    assert page.locator("#slowest td a").first.inner_text() == "Iou3D"
    assert page.inner_text("#retried").count("died of signal 9") == 2
    for sentence in page.locator(".finding").all_inner_texts():
        assert sentence in " ".join(site.farm("status", "mine").stdout.split())
    assert f"its 8 slots {status['busy']:.0%} busy" in page.inner_text("#timeline")


def test_a_log_grows_on_its_page_and_a_cancelled_step_keeps_it(site, page):
    script = 'echo first; until [ -e "$1/go" ]; do sleep 0.05; done; echo second; sleep 500'
    build = site.start("run", write_jobs(site.folder / "jobs/jobs.toml", shell("hangs", script, site.folder)))
    web = Web(site)
    wait_for(lambda: "hangs" in site.farm("status", "last", code=None).stdout)
    page.goto(f"{web.url}/builds/last")
    page.click("#running a")
    page.wait_for_selector("#log pre:has-text('first')")
    (site.folder / "go").touch()
    page.wait_for_selector("#log pre:has-text('second')")
    site.farm("cancel", "last")
    build.wait(130)
    page.goto(f"{web.url}/builds/last")
    assert "hangs: stopped" in page.text_content("#timeline .bar.stopped")
    page.click("#stopped a")
    assert page.inner_text("#log pre").split() == ["first", "second"]


def test_a_page_stays_with_its_build_through_silence_and_to_its_end(site, page):
    journal = journal_of(
        *[{"state": "running", "started": time.time() - 95, "worker": "w"}] * 8, {"state": "waiting"}
    )
    save_running(site, journal, updated=time.time() - 20)
    web = Web(site)
    page.goto(f"{web.url}/builds/last")
    assert "not current" in page.inner_text("#silent")
    save_running(site, journal, updated=time.time() - 70)
    page.wait_for_selector("h1 .abandoned")
    assert not page.locator("main .running").count() and page.locator("#stopped tr").count() == 8
    assert "9 not run" in web.get("/") and "8 running" not in site.farm("status").stdout
    assert {step["state"] for step in site.farm("status", "last", "--json").json["steps"]} == {"not_run"}
    journals_of(site).conclude(journal_of({}, id="20990101-000000-0", started=time.time()))
    save_running(site, journal)
    page.wait_for_selector("#running")
    journals_of(site).conclude(journal_of({"state": "failed"}, state="failed"))
    page.wait_for_selector("main:not([data-live])")
    assert page.inner_text("h1 .badge") == "failed"


@pytest.mark.slow
def test_a_refresh_keeps_the_readers_place_and_a_stalled_server_shows(site, page):
    failed = {"state": "failed", "message": "no", "action": "0" * 64}
    journal = journal_of({"state": "running", "started": time.time(), "worker": "w"}, {}, failed)
    save_running(site, journal)
    web = Web(site)
    page.goto(f"{web.url}/builds/last")
    page.add_style_tag(content="#running table { min-width: 3000px }")
    page.click(".repro code")
    page.evaluate("document.querySelector('#running .card').scrollLeft = 500")
    journal.steps[1].state, journal.steps[1].message = "failed", "an earlier step"
    save_running(site, journal, warnings=["a new section"])
    page.wait_for_selector("#warnings")
    assert page.evaluate("getSelection().toString()").startswith("farm repro")
    assert page.evaluate("document.querySelector('#running .card').scrollLeft") == 500
    page.focus("#running a")
    save_running(site, journal, warnings=[])
    page.wait_for_selector("#warnings", state="detached")
    assert page.evaluate("document.activeElement.textContent") == "K0"

    page.goto(f"{web.url}/builds/last/steps")
    page.fill("input", "not sent")
    journal.steps[0].state = "failed"
    save_running(site, journal)
    page.wait_for_selector("#steps .running", state="detached")
    assert page.input_value("input") == "not sent" and page.evaluate("document.activeElement.name") == "name"
    assert page.locator("#steps .code").all_inner_texts() == ["K0", "K1", "K2"]
    web.process.signal(signal.SIGSTOP)
    page.wait_for_selector("#stale:has-text('not current')")
    web.process.signal(signal.SIGCONT)
    page.wait_for_selector("#stale", state="hidden")


def test_like_failures_share_a_card_and_all_that_is_cut_short_opens(site, demo, page):
    site.farm("submit", *demo.flags, "Add")
    for number in range(7):
        (demo.tree / f"math/add/op_kernel/h{number}.h").touch()
        demo.edit("add/add.cpp", f'#include "h{number}.h"')
    site.farm("submit", *demo.flags, "--prepare", "Add", "--report", "real.html")
    page.goto((site.folder / "real.html").as_uri())
    assert "math/add/op_kernel/add.cpp changed" in page.inner_text("#cache")
    assert "h6.h" not in page.inner_text("#cache")
    page.click("#cache summary:has-text('and 4 more')")
    assert "math/add/op_kernel/h6.h added" in page.inner_text("#cache")

    def failure(number):
        text = f"K{number}_kernel.cpp:1:1: error: no"
        return {
            "name": f"K{number}",
            "state": "failed",
            "message": text,
            "diagnostics": text,
            "action": "0" * 64,
        }

    edited = [{"target": f"Op{n}", "reason": f"op{n}.cpp changed", "seconds": 1} for n in range(13)]
    journals_of(site).conclude(
        journal_of(*map(failure, range(4)), *edited, id="20990101-000000-0", started=4e9)
    )
    page.goto(f"{Web(site).url}/builds/20990101")
    assert page.locator(".failure[open]").count() == page.locator(".failure").count() == 1
    assert [command.split()[3] for command in page.locator(".repro code").all_inner_texts()] == ["soc/K0"]
    for summary in page.locator("summary.rest").all():
        summary.click()
    assert all(f"op{n}.cpp changed" in page.inner_text("#cache") for n in range(13))
    assert page.locator("#slowest td a:visible").count() == 13


def test_any_part_of_a_name_is_found_and_back_leaves_no_false_filter(site, page):
    kernels = [
        {"target": op, "name": f"{op}_1"} for op in ("ResizeBilinearV2", "ResizeLinear", "ResizeLinearGrad")
    ]
    lists = [{"kind": "output_json", "target": "ResizeBilinearV2", "name": "resize_bilinear_v2.json"}]
    journals_of(site).conclude(journal_of(*kernels, *lists))
    page.goto(f"{Web(site).url}/builds/last/steps")
    for part, names in {"resize_bilinear": [0], "ResizeLinear": [1, 2], "*Lin*grad": [2]}.items():
        page.fill("input", part)
        with page.expect_navigation():
            page.click("button")
        assert page.locator("#steps .code").all_inner_texts() == [kernels[at]["name"] for at in names]
        assert page.inner_text("#found").startswith(f"{len(names)} of 3 steps ({len(names)} built)")
        page.go_back()
        assert page.input_value("input") == "" and page.locator("#steps .code").count() == 3
    assert "ResizeBilinearV2_1" in site.farm("logs", "last", "resize_bilinear").stdout


def test_filters_add_up_and_keep_the_order(site, page):
    usual = {"scope": "ascend910b", "worker": "w", "started": time.time() - 50}
    stopped = {"state": "not_run", "stopped": True}
    steps = [
        {"target": "Add", "name": "Add_quick", "seconds": 1},
        {"target": "Add", "name": "Add_slow", "seconds": 9},
        {"target": "Add", "name": "Add_stopped", "seconds": 2, **stopped},
        {"target": "Add", "name": "Add_unstarted", "state": "not_run"},
        {"target": "AddN", "name": "AddN_1", "seconds": 1},
        {"target": "GatherNd", "name": "GatherNd_1", "seconds": 1, **stopped},
    ]
    journals_of(site).conclude(journal_of(*(usual | step for step in steps)))
    page.goto(f"{Web(site).url}/builds/last")
    with page.expect_navigation():
        page.click("#slowest a:text-is('Add')")

    def found(**choices):
        for name, value in choices.items():
            (page.select_option if name == "state" else page.fill)(f"form [name={name}]", value)
        with page.expect_navigation():
            page.click("button")
        return page.locator("#steps .code").all_inner_texts()

    assert found(state="built") == ["Add_slow", "Add_quick"]
    assert found(name="quick") == ["Add_quick"]
    assert found(name="", state="stopped") == ["Add_stopped"]
    page.uncheck("[name=target]")
    assert found() == ["Add_stopped", "GatherNd_1"]
    assert found(name="nd", state="") == ["GatherNd_1"]
    assert len(found(name="ascend910b")) == len(steps)


def test_a_nightlys_page_has_its_changes_and_links_that_outlast_the_store(site, page):
    demo = small_tree(site.folder / "demo")
    write_nightly(site.folder, {"path": demo.tree, "socs": ["ascend910b"]})
    commit(demo.tree, "First")
    green, green_run = night(site)
    demo.edit("add/add.cpp", "#error no")
    commit(demo.tree, "Make <b>Add</b> faster")
    red, red_run = night(site, code=1)
    web = Web(site)
    page.goto(f"{web.url}/builds/last")
    notes = page.inner_text("#notes")
    assert "Newly failing" in notes and "Make <b>Add</b> faster (t), which can have broken Add" in notes

    site.farm("cache", "gc", "--limit", 0)
    remove_tree(site.folder / "home/store/v1/builds")
    web = Web(site)
    web.get("/builds/last", 404)
    for name in (red["build"], red_run.name):
        page.goto(f"{web.url}/builds/{name}")
        page.click("#notes li a:has-text('Add_')")
        assert "error: no" in page.inner_text("#log pre") and "as plain text" in page.inner_text("#log")
    assert "error: no" in site.farm("logs", red["build"]).stdout
    page.go_back()
    page.click(f"#notes h3 a:text('{green_run.name}')")
    page.wait_for_url(f"**/{green['build']}")
    assert page.inner_text("h1 .badge") == "succeeded"

    page.goto((red_run / "report.html").as_uri())
    page.click("#notes li a:has-text('Add_')")
    assert page.inner_text(":target").startswith("Add_")
    page.click("#notes h3 a")
    page.wait_for_url((green_run / "report.html").as_uri())


def test_an_empty_or_wrong_page_gives_the_next_step(site, page):
    web = Web(site)
    page.goto(web.url)
    assert "farm submit" in page.inner_text("#past")
    with page.expect_navigation():
        page.click("#past a")
    assert "farm demo" in page.inner_text("main")
    journals_of(site).conclude(journal_of({}))
    for path, words in {
        "/nothing": "no page at /nothing",
        "/builds/x": "No build",
        "/builds/last/steps/9": "no step 9",
    }.items():
        assert page.goto(web.url + path).status == 404 and words in page.inner_text("#problem")
        with page.expect_navigation() as navigation:
            page.click("main a")
        assert navigation.value.status == 200
    assert page.locator("#steps .code").count() == 1


def test_every_page_can_be_read_on_a_phone_and_has_enough_contrast(site, page):
    now = time.time()
    site.redis()
    site.worker(HOST, "--simulate", "--soc", "ascend910b")
    site.env["FARM_STORE"] = str(site.folder / "home/store")
    attempt = Attempt(worker=HOST, fault="killed", message="died", seconds=9, slot=7, started=now - 99)
    text = f"/a/very/long/path/{LONG_NAME}/{LONG_NAME}.cpp:1:1: error: no"
    usual = {
        "name": LONG_NAME,
        "target": "ResizeBilinearV2Grad",
        "worker": HOST,
        "started": now - 90,
        "seconds": 50,
    }
    usual |= {"message": text, "diagnostics": text, "reason": text, "action": "0" * 64, "attempts": [attempt]}
    states = ["failed", "built", "cached", "error", "skipped", "running", "waiting"]
    steps = [usual | {"state": state, "slot": slot} for slot, state in enumerate(states)]
    journal = journal_of(
        *steps, usual | {"state": "not_run", "stopped": True, "slot": 7}, title=LONG_NAME, simulated=True
    )
    save_running(
        site,
        journal,
        workers={HOST: WorkerSlots(slots=8)},
        seconds_left=5,
        overdue=1,
        warnings=[f"Run `{text} <b>`."],
        time_split=TimeSplit(
            preparing=9, waiting_for_worker=20, waiting_for_slot=1, running=70, short_of_slots=5
        ),
        waits=[Wait(cause="worker", reason=text, cure="Run `farm worker`.", details=text)],
    )
    web = Web(site)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            for path in ("/", "/help", "/x", "/builds/last/steps/0", "/builds/last/steps", "/builds/last"):
                page.goto(web.url + path)
                assert faults_of_layout(page) == [], (scheme, width, path)
                assert not unexplained_words(page, web)
    assert page.inner_text("#warnings code") == f"{text} <b>"
    colours = page.eval_on_selector_all(
        "#totals .dot", "all => all.map(one => getComputedStyle(one).backgroundColor)"
    )
    assert len(set(colours)) == len(set(states)) + 2
    assert page.locator(".slots").bounding_box()["width"] > 300
    page.click(".bar.failed")
    page.mouse.move(0, 0)
    name = page.locator(".bar.failed span")
    assert LONG_NAME in name.inner_text() and name.bounding_box()["width"] == 390
