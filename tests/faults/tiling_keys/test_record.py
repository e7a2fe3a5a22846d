"""What users see of tiling keys, compared with the compiler's own log of its calls."""

import random
import signal
from collections import Counter

import pytest

from farm.report.analysis import cache_use
from farm.report.timeline import Timeline
from farm.store.journals import Journals
from farm.store.redis import RedisBackend
from farm.store.store import Store
from tests.faults.tiling_keys.key_farm import PLAIN, fault, keys
from tests.harness import find_process, wait_for
from tests.marks import slow_cases

KEYS = 14
START_SECONDS = 1
ENDINGS = ["passes", "worker is lost", "is cancelled", "a key fails", "a key hangs", "helper is lost"]
# By what the compiler was about to do when it last wrote to its log.
OUTCOMES = {None: "built", "kill": "killed", "fail": "failed"}


def last_journal(farm):
    journals = Journals(Store(RedisBackend(farm.board.client)))
    return journals.read(journals.find("last"))


def key_spans(journal):
    tracks = Timeline(journal).tracks.values()
    return [span for slots in tracks for spans in slots.values() for span in spans if span.use.key]


def logged_calls(cv):
    """The worker, key, outcome and seconds of each. One that was stopped has only the first two."""
    endings = {event["process"]: event for event in cv.events("key ending")}
    for start in cv.events("key"):
        end = endings.get(start["process"])
        figures = (OUTCOMES[end["do"]], end["time"] - start["time"]) if end else (None, 0)
        yield start["worker"], str(start["key"]), *figures


def only_the_hung_key_is_left(farm, cv):
    (step,) = last_journal(farm).work
    uses = Counter(use.outcome for use in step.slot_uses if use.key)
    is_saved = len(farm.keys("store:v1:keys:*")) == KEYS - 1
    # A key that hangs on a helper is started again, and only then does nothing change any more.
    hangs_at_home = any(use.outcome == "running" and use.worker == "a" for use in step.slot_uses)
    is_all_told = uses.total() >= len(cv.keys()) and uses["running"] == len(cv.events("child"))
    return is_saved and hangs_at_home and is_all_told and uses["built"] == KEYS - 1


@pytest.mark.parametrize("seed", [*range(2), *slow_cases(*range(2, 18))])
def test_the_timeline_busy_share_and_counts_agree_with_the_compilers_log(site, farm, cv, start_on_a, seed):
    chance, ending = random.Random(seed), ENDINGS[seed % len(ENDINGS)]
    odd, slow, *killed = chance.sample(range(KEYS), 4)
    faults = [fault(slow, None, seconds=1.5), *(fault(key, "kill", times=1) for key in killed)]
    if ending != "passes":
        faults += [fault(odd, "fail" if ending == "a key fails" else "hang", say="the odd key's last words")]
    cv.control(keys(KEYS), *faults, seconds=chance.uniform(0.1, 0.4))
    build, a, b = start_on_a("--timeout", 10 if ending == "a key hangs" else 600, slots=chance.randint(2, 3))
    if ending in ("worker is lost", "is cancelled", "helper is lost"):
        wait_for(lambda: only_the_hung_key_is_left(farm, cv))
        wait_for(lambda: "last words" in site.farm("logs", "last", PLAIN).stdout)
        cv.control(keys(KEYS))
    if ending == "is cancelled":
        build.signal(signal.SIGINT)
    elif ending == "worker is lost":
        a.kill()
    elif ending == "helper is lost":
        b.kill()
        find_process([one for one in cv.events("key") if one["key"] == odd][-1]["process"]).kill()
    build.wait({"is cancelled": 130, "a key fails": 1, "a key hangs": 1}.get(ending, 0))

    journal, calls = last_journal(farm), list(logged_calls(cv))
    spans, counts = key_spans(journal), build.json["tiling_keys"]
    drawn = Counter((span.use.worker, span.use.key, span.ending) for span in spans)
    logged = Counter(call[:3] for call in calls)
    # Every call is drawn. A key may be stopped before it logs its start, or after it logs its end.
    assert not Counter(call[:2] for call in calls) - Counter(one[:2] for one in drawn.elements())
    assert {ending for _, _, ending in drawn - logged} <= {"stopped", "timed_out", "killed"}
    built = [span for span in spans if span.ending == "built"]
    assert len({span.use.key for span in built}) == len(built) == KEYS - counts["left"]
    assert (Counter(span.use.worker for span in built), counts["cached"]) == (counts["built"], 0)
    assert not cache_use(journal).seconds_saved
    for span in built:
        shortest = min(call[3] for call in calls if call[:3] == (span.use.worker, span.use.key, "built"))
        assert span.use.end - span.use.start > shortest - 0.01
    if ending in ("passes", "worker is lost"):
        assert {span.use.key for span in spans if span.ending == "killed"} == set(map(str, killed))
    assert {span.use.key for span in spans if span.ending in ("failed", "timed_out")} <= {str(odd)}

    (step,), timeline = journal.work, Timeline(journal)
    uses = [use for run in (*step.attempts, step) for use in run.slot_uses]
    for host in timeline.hosts:
        # Only keys that have logged their end have a known time. Starting each takes a little more.
        known = [call[3] for call in calls if call[0] == host.host and call[2]]
        own = [use for use in uses if use.worker == host.host]
        others = sum(use.end - use.start for use in own if use.outcome not in ("built", "failed"))
        assert 0.9 * sum(known) <= host.busy <= sum(known) + START_SECONDS * len(known) + others + 0.01
    busy = sum(host.busy for host in timeline.hosts) / sum(host.offered for host in timeline.hosts)
    assert site.farm("status", "last", "--json").json["busy"] == pytest.approx(busy, abs=0.001)
    assert ("last words" in site.farm("logs", "last", PLAIN).stdout) == (ending != "passes")


def test_while_keys_run_every_view_shows_them(site, farm, cv, start_on_a):
    cv.control(keys(6), *(fault(key, "hang", say=f"key {key} speaks") for key in range(1, 5)))
    start_on_a(slots=2)
    wait_for(lambda: len(cv.events("child")) == 4)
    wait_for(lambda: site.farm("logs", "last", PLAIN).stdout.count(" speaks") == 4)
    (step,) = wait_for(lambda: [one for one in last_journal(farm).work if one.slots_in_use == 4])
    wait_for(lambda: last_journal(farm).build.running_done == 0.333)
    wait_for(lambda: site.farm("status", "last", "--json").json["busy"] > 0.5)
    assert [(one.busy, one.running) for one in farm.board.workers()] == [(2, [step.name])] * 2


def test_a_kernel_has_its_elapsed_time_and_its_slot_time(site, cv):
    cv.control(seconds=1)
    site.farm("submit", "--tree", cv.tree, "--ops", PLAIN, "-j", 4)
    status = site.farm("status", "last", "--json").json
    (step,) = [step for step in status["steps"] if step["kind"] == "compile"]
    assert 1 < step["elapsed_seconds"] < status["seconds"] and step["seconds"] > max(
        4, step["elapsed_seconds"]
    )
