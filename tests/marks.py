"""Marks the further cases of a test as slow, so that `make test` leaves them to `make test-all`."""

import pytest


def slow_cases(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def slow_except(values, *quick):
    assert set(quick) <= set(values), "a quick case was renamed or removed"
    return [*quick, *slow_cases(*(value for value in values if value not in quick))]
