import itertools
import json
import random
from xml.etree import ElementTree

import pytest

from farm.action import TilingKeyCounts
from farm.errors import InputError
from farm.journal import Attempt, SlotUse, WorkerSlots
from farm.report import timeline
from farm.report.analysis import cache_use, slowest
from farm.report.formatting import STATE_WORDS, describe_time
from farm.report.html import report_html
from farm.report.junit import junit_xml
from farm.report.step_logs import matching, one_named
from farm.report.trace import trace_json
from tests.journals import journal_of, large_journal

ODD = "<b>&\"'\x00\x1b[31m\udcff ]]>"


def verdicts(journal):
    cases = ElementTree.fromstring(junit_xml(journal).encode()).iter("testcase")
    return {c.get("name"): [(v.tag, v.get("message")) for v in c if v.tag != "system-out"] for c in cases}


def test_junit_passes_only_what_was_built_or_cached():
    assert verdicts(journal_of(*({"name": state, "state": state} for state in STATE_WORDS))) == {
        "built": [],
        "cached": [],
        "failed": [("failure", "failed")],
        "timed_out": [("failure", "timed out")],
        "error": [("error", "farm error")],
        "skipped": [("skipped", "skipped")],
        "not_run": [("skipped", "not run")],
        "running": [("skipped", "running")],
        "waiting": [("skipped", "waiting")],
    }


def test_junit_shows_a_list_only_if_it_failed_and_the_builds_own_error():
    lists = [{"kind": "output_json", "name": state, "state": state} for state in ("built", "failed")]
    journal = journal_of(*lists, error="Redis is unreachable.", state="error")
    assert verdicts(journal) == {
        "failed": [("failure", "failed")],
        "submit": [("error", "Redis is unreachable.")],
    }
    totals = ElementTree.fromstring(junit_xml(journal).encode()).attrib
    assert [totals[name] for name in ("tests", "failures", "errors", "skipped")] == ["2", "1", "1", "0"]


def test_any_text_stays_text_in_every_report():
    texts = dict.fromkeys(("name", "target", "scope", "message", "diagnostics", "reason", "worker"), ODD)
    steps = [texts | {"state": state, "started": 0, "seconds": 1, "log": "0"} for state in STATE_WORDS]
    journal = journal_of(*steps, title=ODD, error=ODD, warnings=[ODD], outputs=[ODD])
    journal.notes = {ODD: [ODD]}
    page = report_html(journal).encode()
    assert b"<b>&\"'" not in page and b"\x00" not in page and b"\x1b" not in page
    assert b"&lt;b&gt;&amp;" in page
    assert len(verdicts(journal)) == 2
    assert json.loads(trace_json(journal).encode())["traceEvents"]


@pytest.mark.parametrize("seconds", [0, 0.01, 50, 3e6])
def test_a_report_is_drawn_for_a_build_of_any_length(seconds):
    journal = journal_of({"started": 0, "seconds": seconds}, started=0, updated=seconds)
    assert ('id="timeline"' in report_html(journal)) == bool(seconds)


@pytest.mark.parametrize("seed", range(5))
def test_a_trace_has_a_process_per_host_and_no_overlap_in_a_slot(seed):
    chance = random.Random(seed)
    steps = [
        {"worker": chance.choice("ab"), "slot": chance.randrange(3), "started": chance.uniform(0, 90)}
        | {"seconds": chance.uniform(0, 20)}
        for _ in range(100)
    ]
    journal = journal_of(*steps, {"state": "cached", "worker": "c"}, started=0, updated=100)
    events = json.loads(trace_json(journal))["traceEvents"]
    hosts = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    runs = sorted((e["pid"], e["tid"], e["ts"], e["dur"], e["name"]) for e in events if e["ph"] == "X")
    assert sorted(hosts.values()) == ["a", "b"]
    assert {run[4]: hosts[run[0]] for run in runs} == {f"K{n}": s["worker"] for n, s in enumerate(steps)}
    assert all(a[:2] != b[:2] or a[2] + a[3] <= b[2] for a, b in itertools.pairwise(runs))


def test_merged_bars_lose_no_step_and_hide_no_failure():
    journal = large_journal()
    bars = [bar for host in timeline.Timeline(journal).hosts for row in host.rows for bar in row]
    assert len(bars) < 2 * timeline.BARS_WANTED
    assert {
        state: sum(b.count for b in bars if b.state == state) for state in journal.count()
    } == journal.count()


def test_busy_is_a_share_of_all_slots_for_as_long_as_their_workers_were_there():
    workers = {
        "a": WorkerSlots(slots=4),
        "idle": WorkerSlots(slots=4),
        "late": WorkerSlots(slots=4, absent_seconds=5),
    }
    steps = [
        {"worker": "a", "started": 0, "seconds": 3, "slots": 2},
        {"worker": "a", "slot": 2, "started": 1, "seconds": 9},
    ]
    found = timeline.Timeline(journal_of(*steps, workers=workers, started=0, updated=10))
    assert found.busy == 0.15 and [len(host.rows) for host in found.hosts] == [4, 0, 0]
    assert next(found.sentences()) == "The build waited last for soc/K1 on a, which ran alone for 7.0 s."


def test_a_step_does_not_run_alone_while_it_waits_or_while_its_worker_is_lost():
    attempts = [
        Attempt(worker="a", fault="killed", message="", started=0, seconds=2),
        Attempt(worker="a", fault="lost", message="", started=2, seconds=10),
    ]
    step = {"worker": "b", "started": 38, "seconds": 3, "attempts": attempts}
    assert timeline.Timeline(journal_of(step, started=0, updated=41)).last_wait.seconds_alone == 5


def kernel_with(*keys, **fields):
    """Each key is its worker, slot, start, end, outcome and number. asc_opc runs on a."""
    end = max(key[3] for key in keys)
    uses = [SlotUse("a", 0, 0, 1, 0), *(SlotUse(*key[:4], 1, *key[4:]) for key in keys)]
    uses += [SlotUse("a", 0, end, end + 1, 0)] * (fields.get("state", "built") == "built")
    kernel = {"name": "K", "worker": "a", "started": 0, "seconds": 1, "slot_uses": uses, **fields}
    workers = dict.fromkeys("ab", WorkerSlots(slots=2))
    state = "running" if fields.get("state") == "running" else "built"
    return journal_of(kernel, workers=workers, started=0, updated=10, state=state)


def endings(journal):
    return [bar.state for host in timeline.Timeline(journal).hosts for row in host.rows for bar in row]


def test_keys_that_still_run_count_as_busy_and_move_the_meter():
    keys = [("a", 0, 1, 5, "built", "1"), ("a", 0, 5, 5, "running", "2"), ("b", 0, 1, 1, "running", "3")]
    journal = kernel_with(*keys, state="running", tiling_keys=TilingKeyCounts(total=4, built={"a": 1}))
    assert timeline.Timeline(journal).busy == (10 + 9) / 40
    assert journal.running_done() == 0.25
    (step,) = journal.work
    assert describe_time(step, 10) == "10.0 s elapsed, 19.0 s of slot time"
    step.cut_off(8)
    assert (step.seconds, [use.outcome for use in step.slot_uses]) == (
        15,
        ["", "built", "stopped", "stopped"],
    )


def test_each_key_is_drawn_as_it_ended():
    outcomes = ["built", "killed", "built", "stopped", "timed_out", "failed"]
    keys = [("b", 0, 1 + n / 1000, 1.001 + n / 1000, outcome, str(n)) for n, outcome in enumerate(outcomes)]
    assert endings(kernel_with(*keys, state="failed")) == ["failed", *outcomes]


def test_the_build_has_waited_last_for_a_slow_key_on_the_host_where_that_ran():
    quick = [("a", 0, n, n + 1, "built", str(n)) for n in range(1, 4)]
    journal = kernel_with(*quick, ("b", 0, 1, 9, "stopped", "7"), ("a", 0, 8, 9, "built", "7"))
    sentence = next(timeline.Timeline(journal).sentences())
    assert "tiling key 7 of" in sentence and sentence.endswith("K on b, which ran alone for 5.0 s.")
    assert timeline.Timeline(kernel_with(*quick)).last_wait[1:3] == ("a", "")


def test_cached_steps_count_as_time_saved_and_not_as_slow():
    journal = journal_of(
        {"target": "Hit", "state": "cached", "seconds": 99},
        {"target": "Quick", "seconds": 3, "reason": "not built before"},
        *[{"target": "Slow", "seconds": 2, "reason": "a.h changed"}] * 2,
    )
    assert [(cost.target, cost.seconds) for cost in slowest(journal)] == [("Slow", 4), ("Quick", 3)]
    assert cache_use(journal) == (
        1,
        99,
        [("a.h changed", [], 2, ["Slow"], 2), ("not built before", [], 1, ["Quick"], 1)],
    )


def test_steps_are_found_by_operator_name_scope_or_glob():
    journal = journal_of(
        {"target": "MatMul", "name": "MatMul_a", "scope": "one"},
        {"target": "MatMul", "name": "MatMul_a", "scope": "two"},
        {"target": "job[1]", "name": "job[1]"},
    )
    expected = {"matmul": [0, 1], "mat_mul": [0, 1], "*_A": [0, 1], "two/*": [1], "job[1]": [2], "Mat": []}
    assert {word: [step.number for step in matching(journal, word)] for word in expected} == expected
    assert one_named(journal, "two/MatMul_a").number == 1
    with pytest.raises(InputError, match="one/MatMul_a or two/MatMul_a"):
        one_named(journal, "MatMul_a")
    with pytest.raises(InputError, match="Did you mean"):
        one_named(journal, "MatMull_a")


def test_of_a_kernel_compiled_several_times_the_last_failure_is_meant():
    journal = journal_of(*({"name": "K", "state": state} for state in ("failed", "failed", "built")))
    assert one_named(journal, "soc/K").number == 1
