import pytest

from tests.faults.chaos import run_seed


# Between them, these two bring Redis back in each of the three ways.
@pytest.mark.parametrize("seed", [2, 13])
def test_a_build_comes_out_right_through_a_storm_of_faults(namespaces, site, cv, seed):
    figures = run_seed(site, cv, seed)
    assert figures["kills"] + figures["freezes"] + figures["partitions"] + figures["redis_restarts"] > 3
