import pytest

from farm.cann.compiler.toolkit import named_by

TOOLKIT = "9.1.0-8b37a73f083c9138+5d41402a"
OTHERS = ["9.10.0-aaaa73f083c9138a", "8.0.RC1-bbbb73f083c9138a"]


@pytest.mark.parametrize("wanted", ["9.1.0", "9.1", TOOLKIT, TOOLKIT[:-9], "9.1.0-8b37", "8b37a7"])
def test_a_toolkit_is_named_by_version_id_or_fingerprint(wanted):
    assert named_by(wanted, [TOOLKIT, *OTHERS]) == [TOOLKIT]


@pytest.mark.parametrize("wanted", ["8", "8b3", "9.1.", "9.1.1", "9.2.0-8b37", f"{TOOLKIT[:-8]}ffff"])
def test_no_other_text_names_it(wanted):
    assert not named_by(wanted, [TOOLKIT])


def test_a_whole_version_goes_before_longer_ones():
    beta = "9.1.0.beta1-cccc73f083c9138a"
    assert named_by("9.1.0", [beta, TOOLKIT]) == [TOOLKIT]
    assert named_by("9.1", [beta, TOOLKIT]) == [beta, TOOLKIT]
