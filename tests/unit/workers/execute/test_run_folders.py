import random

import pytest

from workers.execute.sandbox import arrange


@pytest.mark.parametrize("seed", range(5))
def test_a_reused_sandbox_keeps_nothing_of_its_last_run(tmp_path, seed):
    chance, root, outside = random.Random(seed), tmp_path / "sandbox", tmp_path / "outside"
    (outside / "kept").mkdir(parents=True)
    for _ in range(10):
        paths = [chance.choices("abc", k=chance.randint(1, 3)) for _ in range(4)]
        arrange(root, {"/".join(path) for path in paths})
        wanted = {root.joinpath(*path[: depth + 1]) for path in paths for depth in range(len(path))}
        assert set(root.rglob("*")) == wanted
        assert all(path.is_dir() and not path.is_symlink() for path in wanted)
        for folder in sorted(wanted):
            if not (litter := folder / chance.choice("abc")).exists():
                litter.symlink_to(outside) if chance.random() < 0.5 else litter.touch()
    assert (outside / "kept").exists()
