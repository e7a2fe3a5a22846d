import pytest

from farm.cann.compiler.outputs import built_files, kernel_problem
from tests.unit.cann_trees import write, write_kernel


def test_a_sound_kernel_has_two_files_or_four(tmp_path):
    for stem, count in (("K", 2), ("K_deterministic", 4)):
        write_kernel(tmp_path, stem, {})
        assert (kernel_problem(tmp_path, "K"), len(built_files(tmp_path, "K"))) == (None, count)


@pytest.mark.parametrize("stem", ["K", "K_deterministic"])
@pytest.mark.parametrize(
    ("suffix", "content", "complaint"),
    [
        (".json", None, "is missing"),
        (".o", None, "is missing"),
        (".o", "cut short", "does not match the sha256"),
        (".json", "{", "is not valid JSON"),
        (".json", [], "has no supportInfo"),
        (".json", {"supportInfo": {}, "binFileName": "Other"}, "describes another kernel"),
    ],
)
def test_damage_to_either_pair_is_found(tmp_path, stem, suffix, content, complaint):
    write_kernel(tmp_path, "K", {})
    write_kernel(tmp_path, "K_deterministic", {})
    (tmp_path / (stem + suffix)).unlink()
    if content is not None:
        write(tmp_path / (stem + suffix), content)
    assert kernel_problem(tmp_path, "K").startswith(f"{stem}{suffix} {complaint}")
