import pytest

from farm.errors import InputError
from tests.unit.cann_trees import SOC, SmallTree, write

FAST, EXACT = "high_performance", "high_precision"


@pytest.fixture
def tree(tmp_path):
    tree = SmallTree(tmp_path)
    tree.add("Add")
    return tree


def passes(tree):
    return [
        (kernel.name.removeprefix("Add_half_"), kernel.flags["impl_mode"])
        for kernel in tree.operator().kernels
    ]


def key_mode(tree):
    return tree.operator().kernels[0].flags.get("simplified_key_mode")


def set_default(tree, *entries):
    write(tree.defaults_file, [{"name": "Add", "compute_units": [SOC]} | entry for entry in entries])


def test_with_nothing_set_there_is_one_default_mode(tree):
    assert (passes(tree), key_mode(tree)) == ([(FAST, f"{FAST},optional")], "0")


def test_only_the_default_mode_is_optional(tree):
    write(tree.modes_file, f"AddV2=keep_fp16\nAdd={EXACT},{FAST}\nXAdd=keep_fp16")
    assert passes(tree) == [(EXACT, EXACT), (FAST, f"{FAST},optional")]


def test_a_trailing_optional_makes_every_mode_optional(tree):
    write(tree.modes_file, "Add=keep_fp16")
    tree.options(f"[Add]\nimpl_mode={FAST}, {EXACT}, optional")
    assert passes(tree) == [(FAST, f"{FAST},optional"), (EXACT, f"{EXACT},optional")]


def test_a_lone_optional_is_a_mode(tree):
    tree.options("[Add]\nimpl_mode=optional")
    assert passes(tree) == [("optional", "optional")]


def test_options_for_all_socs_count_only_if_the_socs_own_give_neither_key(tree):
    tree.options(f"[Add]\nimpl_mode={EXACT}\nsimplified_key=1", scope="ALL")
    tree.options("[Add]\nauto_sync=false")
    assert (passes(tree), key_mode(tree)) == ([(EXACT, EXACT)], "1")
    tree.options("[Add]\nsimplified_key=None")
    assert (passes(tree), key_mode(tree)) == ([(FAST, f"{FAST},optional")], None)


def test_cv_reads_no_kernel_options(tree):
    tree.options("[Add]\nsimplified_key=1")
    SmallTree(tree.root, "cv")
    assert key_mode(tree) == "0"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[Add]\ndefault = 1", "1"),
        ("[Add]\ndefault=None", None),
        (f"[Add]\n{SOC}=1", "0"),
        ("[Mul]\ndefault=1", "0"),
    ],
)
def test_the_key_ini_gives_the_key_mode(tree, text, expected):
    tree.key_ini("add", text)
    assert key_mode(tree) == expected


def test_a_key_mode_that_the_compiler_rejects_is_refused(tree):
    tree.key_ini("add", "[Add]\ndefault=2")
    with pytest.raises(InputError, match=r"add_simplified_key.ini: \[Add\] default is '2'"):
        tree.plans()


def test_the_default_mode_is_the_first_one_given_for_this_soc(tree):
    write(tree.modes_file, f"Add={FAST},{EXACT}")
    set_default(
        tree,
        {"compute_units": ["ascend910"], "impl_mode": FAST},
        {},
        {"impl_mode": EXACT},
        {"impl_mode": FAST},
    )
    assert passes(tree) == [(FAST, FAST), (EXACT, f"{EXACT},optional")]


def test_an_empty_default_mode_is_high_performance(tree):
    set_default(tree, {"impl_mode": ""}, {"impl_mode": EXACT})
    assert passes(tree) == [(FAST, f"{FAST},optional")]


def test_a_key_mode_in_the_options_hides_the_default_mode(tree):
    set_default(tree, {"impl_mode": EXACT})
    tree.options("[Add]\nsimplified_key=None")
    assert passes(tree) == [(FAST, f"{FAST},optional")]


def test_a_default_of_two_modes_gives_one_pass(tree):
    write(tree.modes_file, f"Add={FAST},{EXACT},keep_fp16")
    set_default(tree, {"impl_mode": f"{FAST},{EXACT}"})
    assert passes(tree) == [("all", f"{FAST},{EXACT},optional")]


def test_a_malformed_defaults_file_is_refused(tree):
    set_default(tree, {"compute_units": SOC})
    with pytest.raises(InputError, match=r"ascendc_config.json: \[0\].compute_units"):
        tree.plans()


def test_a_missing_modes_file_is_a_warning(tree):
    tree.modes_file.unlink()
    assert "all_ops_impl_mode.ini is missing" in tree.plans()[0].warnings[0]


def test_a_name_in_the_wrong_letter_case_is_ignored_with_a_warning(tree):
    write(tree.modes_file, f"ADD={EXACT}")
    tree.key_ini("add", "[Add]\nDefault=1")
    assert (passes(tree), key_mode(tree)) == ([(FAST, f"{FAST},optional")], "0")
    complaints = [warning.rpartition(": ")[2] for warning in tree.plans()[0].warnings]
    assert complaints == ["ADD is ignored; write it as Add.", "Default is ignored; write it as default."]
