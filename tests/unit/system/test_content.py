import itertools
import random

import pytest

from farm.cann.inputs.tiling_library import _libraries_named
from farm.system.content import LargeContent, as_file, file_content, split_first_line, whole, with_first_line


def cut_at_random(data, chance):
    cuts = [0, *sorted(chance.choices(range(len(data) + 1), k=chance.randint(0, 9))), len(data)]
    return LargeContent(len(data), lambda: (data[a:b] for a, b in itertools.pairwise(cuts)))


@pytest.mark.parametrize("seed", range(30))
def test_where_the_pieces_end_makes_no_difference(seed):
    chance = random.Random(seed)
    data = b"".join(chance.choices([b"\0", b"\n", b"lib", b"a", b".so\0", b".so.1", b".so"], k=40))
    assert _libraries_named(cut_at_random(data, chance)) == _libraries_named(data)
    assert as_file(cut_at_random(data, chance).pieces()).read() == data
    line, rest = split_first_line(cut_at_random(whole(with_first_line(b"first", data)), chance))
    assert (line, rest.size, whole(rest)) == (b"first", len(data), data)


def test_a_file_that_shrinks_while_it_is_read_is_an_error(tmp_path):
    (path := tmp_path / "large").write_bytes(bytes(3 << 20))
    content = file_content(path)
    path.write_bytes(bytes(2 << 20))
    with pytest.raises(OSError, match="became shorter"):
        whole(content)
