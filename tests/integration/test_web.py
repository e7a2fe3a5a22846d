import signal

from tests.browser import Web, browser_page
from tests.harness import wait_for
from tests.journals import journal_of, journals_of, large_journal

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script> & <b>bold</b>"


def test_the_report_is_one_file_that_shows_a_compilers_markup_as_text(site, demo):
    site.farm("submit", *demo.flags, "--ops", "Add,Relu")
    demo.edit("relu/relu.cpp", f"#error {MARKUP}")
    site.farm("submit", *demo.flags, "--ops", "Add,Relu", "-k", "--report", "report.html", code=1)
    with browser_page() as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address := (site.folder / "report.html").as_uri())
        assert fetched == [address]
        assert page.locator("h2").first.inner_text().startswith("Failures")
        assert MARKUP in page.inner_text("#failures pre") and not page.locator("img, script, pre b").count()
        assert "farm repro" in page.inner_text("#failures") and "SIMULATED" in page.inner_text("#simulated")
        assert "4 of 6" in page.inner_text(
            "#cache"
        ) and "activation/relu/op_kernel/relu.cpp changed" in page.inner_text("#cache")
        assert page.locator("#timeline .bar.failed").count() == 2
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.emulate_media(color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_pages_follow_a_build_and_outlast_redis(site, demo):
    redis, web = site.redis(), Web(site)
    assert web.url.startswith("http://127.0.0.1:")
    demo.edit("relu/relu.cpp", f"#error {MARKUP}")
    with browser_page() as page:
        page.goto(web.url)
        build = site.start("submit", *demo.flags, "--ops", "Add,Relu", "-k", "--wait")
        page.wait_for_selector("#queues")
        wait_for(lambda: web.metrics()["farm_waiting_shards"] == 6)
        page.click("#running a")
        page.wait_for_selector("h1 .running")
        site.worker("alpha", "--simulate", "--soc", "ascend910b")
        build.wait(1)
        page.wait_for_selector("h1 .failed")
        assert (
            MARKUP in page.inner_text("#failures pre") and not page.locator("main :is(img, script)").count()
        )
        page.click("#totals .failed a")
        page.wait_for_selector("#steps")
        assert page.locator("#steps .badge").all_inner_texts() == ["failed"] * 2
        page.click("#steps a")
        page.wait_for_selector("#log")
        assert MARKUP in page.inner_text("#log pre") and not page.locator("main :is(img, script)").count()
        page.click("#log a")
        page.wait_for_url("**/log")
        assert MARKUP in page.inner_text("body") and page.evaluate("document.contentType") == "text/plain"
        expected = {"farm_up": 1, "farm_worker_paused alpha": 0, "farm_last_build_success submit": 0}
        assert expected.items() <= web.metrics().items()

        page.goto(web.url)
        assert "alpha" in page.inner_text("#workers") and "2 failed" in page.inner_text("#past")
        redis.stop()
        page.wait_for_selector("#stale:has-text('unreachable')")
        assert " UTC. " in page.inner_text("#stale")
        assert "Gave up" not in web.get("/builds/last", 503)
        assert web.metrics() == {"farm_up": 0}
        redis.start()
        page.wait_for_selector("#stale", state="hidden")


def test_a_large_build_comes_in_pages(site):
    journals_of(site).conclude(large_journal())
    web = Web(site)
    assert len(web.get("/builds/last")) < 1 << 20
    first = web.get("/builds/last/steps")
    assert first.count("<tr id") == 200 and "1 to 200 of 20,000" in first
    longest = max(large_journal().work, key=lambda step: step.seconds).name
    assert longest in web.get("/builds/last/steps?order=time").split("<tr id")[1]
    assert "19,601 to 19,800 of 19,800" in web.get("/builds/last/steps?state=built&page=999")
    assert web.get("/builds/last/steps?target=Op7").count("<tr id") == 20
    assert "removed from the store" in web.get("/builds/last/steps/0/log", 404)


def test_an_old_running_build_stays_in_view_and_a_silent_one_is_abandoned(site):
    for number in range(30):
        journals_of(site).conclude(journal_of({}, id=f"20260102-000000-{number:06x}"))
    journals_of(site).append(journal_of(state="running", title="the-long-one").build, [], [])
    journals_of(site).append(journal_of(id="20260103-000000-0", state="running", updated=1).build, [], [])
    states = [build["state"] for build in site.farm("status", "--json", "--limit", 2).json["builds"]]
    assert sorted(states) == ["abandoned", "built", "running"]
    assert "the-long-one" in Web(site).get("/")


def test_the_server_refuses_plainly_and_stops_on_a_signal(site):
    journals_of(site).conclude(journal_of({}))
    web = Web(site)
    web.get("/", 405, method="POST")
    web.get("/", 403, headers={"Host": "elsewhere.test"})
    web.get("/?page=x", 400)
    web.get("/builds/last/steps/9/log", 404)
    assert "No build &#39;&lt;i&gt;&#39;" in web.get("/builds/%3Ci%3E", 404)
    assert "in use" in site.farm("web", "--port", web.url.rpartition(":")[2], code=2).stderr
    web.process.signal(signal.SIGTERM)
    web.process.wait(0)
