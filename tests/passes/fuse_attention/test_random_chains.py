"""Random scales, masks and broadcasts between the two products keep their results when fused."""

import pytest
from support.attention import attention, feeds_for
from support.compiling import compile_model
from support.random_attention import random_attention


@pytest.mark.parametrize("seed", range(40))
def test_random_attention(seed, tmp_path):
    compiled = compile_model(random_attention(seed), tmp_path, "fuse-gqa")
    attention(compiled)
    compiled.check(feeds_for(compiled, B=3, S=4, T=3, seed=seed))
