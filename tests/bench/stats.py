"""How quickly statistics come for a made-up year of 200 builds a day: `python -m tests.bench.stats`."""

import tempfile
import time
from pathlib import Path

from farm.services import Services
from farm.settings import Settings
from farm.stats.stored import StoredUsage, save_usage
from tests.bench.web import measure
from tests.browser import Web
from tests.harness import Site
from tests.usage_records import made_up_builds


def timed(call):
    start = time.perf_counter()
    call()
    return f"{time.perf_counter() - start:.2f} s"


def rows(site):
    store = Services(Settings(home=site.env["FARM_HOME"])).tier
    stored, builds = StoredUsage(store, simulated=False), list(made_up_builds(365, 200, operators=400))
    for build in builds[:-400]:
        save_usage(store, build)
    stored.pack()
    for build in builds[-400:]:
        save_usage(store, build)
    yield "Packing yesterday", timed(stored.pack)
    yield "With nothing to pack", timed(stored.pack)
    yield "In the store", f"{sum(entry.size for entry in store.backend.entries('stats')) / 1e6:.0f} MB"
    web = Web(site)
    for days in (30, 365):
        yield f"`farm stats --days {days}`", timed(lambda: site.farm("stats", "--days", days))  # noqa: B023
        yield f"The page for {days} days, first view", measure(web, f"/stats?days={days}", repeats=1)
        yield f"The page for {days} days, again", measure(web, f"/stats?days={days}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        site = Site(Path(folder))
        try:
            for row in rows(site):
                print("| {} | {} |".format(*row), flush=True)
        finally:
            site.close()
