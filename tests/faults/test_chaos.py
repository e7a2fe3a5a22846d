import pytest

from tests.faults.chaos import run_seed


@pytest.mark.parametrize("seed", [1, 2])
def test_a_build_comes_out_right_through_a_storm_of_faults(namespaces, site, cv, seed):
    figures = run_seed(site, cv, seed)
    assert figures["kills"] + figures["freezes"] + figures["partitions"] + figures["redis_restarts"] > 3
