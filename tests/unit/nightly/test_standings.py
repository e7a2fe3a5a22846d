from farm.journal import StepRecord
from farm.nightly.standings import Results, Slower, compare, results_of


class Nights:
    def __init__(self):
        self.since, self.results = None, Results()

    def next(self, unlisted=(), **kernels):
        """Each kernel is a state, or the seconds that it took to build. Returns what changed."""
        steps = [
            StepRecord(number=0, kind="compile", name=name, target="Op", scope="t:s", **outcome(value))
            for name, value in kernels.items()
        ]
        tonight = results_of(steps, self.results, unlisted)
        changes = compare(self.since, self.results, tonight, Slower(ratio=1.5, seconds=30))
        self.since, self.results = "earlier", Results.model_validate_json(tonight.model_dump_json())
        return {kind: [one.key.name for one in found] for kind, found in changes.found.items() if found}


def outcome(value):
    return {"state": value} if isinstance(value, str) else {"state": "built", "seconds": value}


def test_each_kind_of_change_is_reported_once():
    nights = Nights()
    assert nights.next(a=1, b="failed", c=1, d="failed") == {}
    tonight = {"a": "timed_out", "b": "cached", "d": "failed", "e": 1, "f": "failed"}
    changes = {"newly_failing": ["a", "f"], "fixed": ["b"], "added": ["e", "f"], "removed": ["c"]}
    assert nights.next(**tonight) == changes
    assert nights.next(**tonight) == {}


def test_much_slower_needs_both_the_ratio_and_the_seconds():
    nights = Nights()
    nights.next(small=1, large=600, both=60)
    assert nights.next(small=20, large=700, both=95) == {"slower": ["both"]}


def test_what_was_not_tried_keeps_its_standing():
    nights = Nights()
    nights.next(a="failed", b=1, c="failed")
    assert nights.next(a="not_run", b="skipped", c="not_run") == {}
    assert nights.next(unlisted=["t:s"]) == {}
    assert nights.next(a="failed", c=1, d=1) == {"fixed": ["c"], "added": ["d"], "removed": ["b"]}


def test_a_scope_that_was_never_listed_is_no_mass_addition():
    nights = Nights()
    nights.next(unlisted=["t:s"])
    nights.next(unlisted=["t:s"])
    assert nights.next(a=1, b="failed") == {"newly_failing": ["b"]}
    assert nights.next(a=1, b="failed", c=1) == {"added": ["c"]}
