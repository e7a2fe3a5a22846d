import pytest

from farm.store.history import Duration, seconds_on


@pytest.mark.parametrize(("seconds", "estimate"), [(0, 0.1), (0.04, 0.1), (0.26, 0.3), (12, 12)])
def test_work_that_is_left_is_never_estimated_at_no_time(seconds, estimate):
    assert seconds_on(8, [Duration(seconds, seconds)]) == estimate
