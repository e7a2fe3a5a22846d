import pytest

from farm.cann.compiler.debug_flags import debug_flags, keeps_dumps
from farm.errors import InputError


def flags(**given):
    switches = dict.fromkeys(("sanitizer", "oom", "debug", "dump_cce"), False)
    return debug_flags(**switches | {"op_debug_config": (), "kernel_template_input": None} | given)


def test_options_are_translated_and_joined_once_each():
    assert flags() == {}
    assert flags(
        oom=True, debug=True, op_debug_config=["oom, dump_bin", "debug"], kernel_template_input="a=1;b=2"
    ) == {
        "op_debug_config": "oom,ccec_O0,ccec_g,dump_bin",
        "kernel-template-input": "a=1;b=2",
    }


def test_an_unknown_option_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean sanitizer"):
        flags(op_debug_config=["sanitiser"])


def test_dumps_and_debug_levels_keep_scratch_files():
    cases = [flags(dump_cce=True), {"op_debug_level": "1"}, flags(debug=True), {"op_debug_level": "0"}]
    assert list(map(keeps_dumps, cases)) == [True, True, False, False]
