import random

import pytest

from farm.cann.parsing import read_ini
from farm.errors import InputError
from tests.unit.cann_trees import write

COMMENTS = ["", "; 默认 [Other] default=1", "# default=xx", " ;"]


@pytest.mark.parametrize("seed", range(30))
def test_spacing_comments_and_line_endings_change_nothing(tmp_path, seed):
    rng = random.Random(seed)
    sections = {
        f"Op{n}": {f"key.{k}": f"a,{rng.random()}" for k in range(rng.randrange(4))} for n in range(4)
    }

    def gap():
        return rng.choice(["", " ", "\t", "   "])

    lines = []
    for name, values in sections.items():
        lines += [
            f"[{gap()}{name}{gap()}]",
            "",
            *(f"{key}{gap()}={gap()}{value}" for key, value in values.items()),
        ]
    text = rng.choice(["\n", "\r\n"]).join(gap() + line + gap() + rng.choice(COMMENTS) for line in lines)
    warnings = []
    assert (
        read_ini(write(tmp_path / "a.ini", text.encode(rng.choice(["utf-8", "utf-8-sig", "gbk"]))), warnings)
        == sections
    )
    assert warnings == []


def test_the_last_repeat_wins(tmp_path):
    path = write(tmp_path / "a.ini", "top=1\n[A]\nx=1\ny=1\n[B]\n[A]\nx=2")
    assert read_ini(path, []) == {"": {"top": "1"}, "A": {"x": "2", "y": "1"}, "B": {}}


def test_a_line_that_sets_nothing_is_a_warning(tmp_path):
    warnings = []
    read_ini(write(tmp_path / "a.ini", "[A]\ndefault: 1"), warnings)
    assert "a.ini:2: 'default: 1' is ignored" in warnings[0]


def test_utf16_is_refused(tmp_path):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_ini(write(tmp_path / "a.ini", "[A]\nx=1".encode("utf-16")), [])
