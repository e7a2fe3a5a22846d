"""A page in headless Chromium, and a `farm web` for it to look at."""

import contextlib
import re
import shutil
import urllib.error
import urllib.request
from pathlib import Path

from playwright.sync_api import sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import PATIENCE, unavailable, wait_for

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextlib.contextmanager
def browser_page():
    """A script's error, or a dialog, fails the test."""
    if not (chromium := shutil.which("chromium")):
        unavailable("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page, surprises = browser.new_page(), []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("dialog", lambda dialog: (surprises.append(dialog.message), dialog.dismiss()))
        yield page
        browser.close()
        assert not surprises


def faults_of_layout(page):
    return page.evaluate(Path(__file__).with_name("layout_faults.js").read_text().strip().removesuffix(";"))


def unexplained_words(page, web):
    """The page's states and figures that the help lacks, and its literal backticks."""
    explained = web.get("/help").lower()
    words = page.locator(".badge, dt, .key .dim").all_text_contents()
    unknown = [
        word for text in words for word in re.findall(r"\w+", text) if word.removesuffix("s") not in explained
    ]
    return unknown + re.findall("`.*", page.inner_text("main"))


class Web:
    def __init__(self, site):
        self.process = process = site.start("web", "--port", 0)
        wait_for(lambda: "\n" in process.stdout or not process.is_running)
        assert process.is_running, process.output
        self.url = re.search(r"(http://\S+)/", process.stdout)[1]

    def metrics(self):
        """By name and the values of the labels, as in "farm_worker_slots a"."""
        samples = (
            s for family in text_string_to_metric_families(self.get("/metrics")) for s in family.samples
        )
        return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}

    def get(self, path, status=200, **request):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = direct.open(urllib.request.Request(self.url + path, **request), timeout=PATIENCE)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            text = response.read().decode()
        assert response.status == status, text[-2000:]
        return text
