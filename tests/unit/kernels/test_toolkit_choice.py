import pytest

from farm.kernels.toolkit_choice import _names

TOOLKIT = "9.1.0-8b37a73f083c9138"


@pytest.mark.parametrize("wanted", ["9.1.0", TOOLKIT, "9.1.0-8b37", "8b37a7"])
def test_a_toolkit_is_named_by_version_id_or_fingerprint(wanted):
    assert _names(wanted, TOOLKIT)


@pytest.mark.parametrize("wanted", ["8", "9.1", "9.1.0-", "9.2.0-8b37"])
def test_no_other_text_names_it(wanted):
    assert not _names(wanted, TOOLKIT)
