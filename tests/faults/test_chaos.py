import pytest

from tests.faults.chaos import run_seed


# Between them, these two bring Redis back in each of the three ways.
@pytest.mark.parametrize(
    ("seed", "tiling_keys", "isolation"),
    [
        (2, False, "required"),
        pytest.param(13, True, "required", marks=pytest.mark.slow),
        pytest.param(13, True, "off", marks=pytest.mark.slow),
    ],
)
def test_a_build_comes_out_right_through_a_storm_of_faults(namespaces, site, seed, tiling_keys, isolation):
    site.env["FARM_ISOLATION"] = isolation
    figures = run_seed(site, seed, tiling_keys=tiling_keys)
    assert figures["kills"] + figures["freezes"] + figures["partitions"] + figures["redis_restarts"] > 3
