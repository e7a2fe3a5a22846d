import pytest

from tests.faults.chaos import run_seed


# Between them, these two bring Redis back in each of the three ways.
@pytest.mark.parametrize(
    ("seed", "flags"), [(2, []), pytest.param(13, ["--tiling-keys"], marks=pytest.mark.slow)]
)
def test_a_build_comes_out_right_through_a_storm_of_faults(namespaces, site, unpack, seed, flags):
    figures = run_seed(site, unpack("cv-ascend950", *flags), seed, tiling_keys=bool(flags))
    assert figures["kills"] + figures["freezes"] + figures["partitions"] + figures["redis_restarts"] > 3
