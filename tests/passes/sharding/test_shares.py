"""Parts that are unequal by request."""

from itertools import product

import pytest
from meshwright.api import Generator, load
from meshwright.base.shares import apportion
from support import checkpoints


@pytest.mark.parametrize("shares", [(1, 1, 1), (5, 1, 1), (0.01, 1, 2.5), (3, 2, 2)])
@pytest.mark.parametrize("count", [3, 4, 8, 13])
def test_no_other_parts_load_the_heaviest_less(count, shares):
    def load_of(parts):
        return max(part / share for part, share in zip(parts, shares, strict=True))

    parts = apportion(count, shares)
    every = (each for each in product(range(1, count), repeat=3) if sum(each) == count)
    assert sum(parts) == count and min(parts) >= 1
    assert load_of(parts) == min(map(load_of, every))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return folder, checkpoints.save("experts", folder)


@pytest.mark.parametrize(
    "pipeline",
    [
        "tp-shard{shares=1,2}",
        "ep-shard{over=tp shares=1,3},tp-shard{shares=1,3}",
        "pp-shard{shares=1,3}",
    ],
)
def test_unequal_ranks_generate_the_same_tokens(checkpoint, tmp_path, pipeline):
    folder, reference = checkpoint
    model = load(folder)
    model.run(pipeline)
    plan = model.save(tmp_path / "m.onnx", flush=False)
    small, large = (path.stat().st_size for path in sorted(tmp_path.glob("*.data")))
    assert large > 1.8 * small
    with Generator(plan, threads=1) as generator:
        [row] = generator.generate([5, 9, 2], max_new_tokens=4)
    assert row.tokens == checkpoints.greedy(reference, [5, 9, 2], 4)[0]
