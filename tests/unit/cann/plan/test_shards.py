import math
import random

import pytest

from farm.cann.plan.plan import Kernel, split


@pytest.mark.parametrize("seed", range(40))
def test_each_mode_is_cut_in_order_into_equal_runs(seed):
    rng = random.Random(seed)
    count, threads = rng.randint(1, 40), rng.choice([None, *range(1, 12)])
    kernels = [Kernel(f"k{n}", mode, {}, "") for mode in "abc" for n in range(count)]
    shards = split(kernels, threads)
    assert [kernel for shard in shards for kernel in shard] == kernels
    size = math.ceil(count / (threads or count))
    assert [len(shard) for shard in shards] == 3 * (
        [size] * (count // size) + [count % size] * bool(count % size)
    )
