"""What the generators share."""

from pathlib import Path

import numpy as np


def write_cases(function):
    print("generating")
    for size in (4, 33):
        values = np.random.default_rng(size).normal(size=size).astype(np.float16)
        folder = Path(f"size_{size}")
        folder.mkdir(exist_ok=True)
        values.tofile(folder / "input.bin")
        function(values).tofile(folder / "golden.bin")
