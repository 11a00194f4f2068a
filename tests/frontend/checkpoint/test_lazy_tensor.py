"""Rearranging a lazy tensor gives the weight that rearranging a real one would."""

import numpy as np
import pytest
import torch
from meshwright.base.weights import Dense
from meshwright.frontend.checkpoint.lazy_tensor import LazyTensor

REARRANGEMENTS = {
    "stack": lambda x: torch.stack([x, x.transpose(0, 0)], -1),
    "cat": lambda x: torch.cat([x[:, 1:], x], -2),
    "chunk": lambda x: torch.chunk(x, 4, 1)[-1].contiguous(),
    "split": lambda x: x.split([1, 5], 1)[1],
    "unbind": lambda x: x.unbind(2)[3],
    "select": lambda x: x[-1, :, 1],
    "stride": lambda x: x[..., 1::2],
    "rotary": lambda x: x.view(2, 3, 2, -1).transpose(1, 2).reshape(12, 4),
    "permute": lambda x: x.permute(-1, 0, 1).flatten(1).t(),
    "squeeze": lambda x: x[:1].unsqueeze(-1).squeeze(0).squeeze(),
    "cast": lambda x: x.to(torch.float16).clone(),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_views(name):
    array = np.arange(48, dtype=np.float32).reshape(2, 6, 4)
    weight = REARRANGEMENTS[name](LazyTensor(Dense.of(array))).weight
    expected = REARRANGEMENTS[name](torch.tensor(array)).numpy()
    np.testing.assert_array_equal(weight.array(), expected, strict=True)


def test_arithmetic_is_refused():
    with pytest.raises(NotImplementedError, match="computes new values"):
        LazyTensor(Dense.of(np.ones(3, np.float32))) * 2
