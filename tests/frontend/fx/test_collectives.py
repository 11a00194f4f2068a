"""Functional collectives, run over two ranks in one process."""

import numpy as np
import pytest
import torch
from meshwright.api import MeshwrightError, load
from support.torch_models import Function, outputs_of, randn

ops = torch.ops._c10d_functional


def test_each_collective(tmp_path):
    def function(x):
        exchanged = ops.all_to_all_single(x, [2, 2], [2, 2], "0")
        pending = (
            ops.all_reduce(x, "sum", "0"),
            ops.all_gather_into_tensor(x, 2, "0"),
            ops.reduce_scatter_tensor(x.repeat(2, 1), "avg", 2, "0"),
            ops.all_gather_into_tensor(exchanged, 2, "0"),
            ops.broadcast(exchanged, 1, "0"),
        )
        return [ops.wait_tensor(y) for y in pending]

    x = randn(4, 3)
    found = outputs_of(load(Function(function), (x,)), (x,), tmp_path)
    low, high = x.chunk(2)
    expected = [2 * x, x.repeat(2, 1), x, torch.cat([low, low, high, high]), high.repeat(2, 1)]
    for got, want in zip(found.values(), expected, strict=True):
        np.testing.assert_array_equal(got, want)


def test_groups_of_unknown_size_need_a_mesh(tmp_path):
    module = Function(lambda x: ops.all_reduce(ops.all_reduce(x, "sum", "1"), "product", "2"))
    x = randn(3)
    with pytest.raises(MeshwrightError, match=r"mesh=\{'1': 2, '2': 2\}"):
        load(module, (x,))
    found = outputs_of(load(module, (x,), mesh={"1": 3, "2": 2}), (x,), tmp_path)
    np.testing.assert_allclose(found["output_0"], (3 * x) ** 2, rtol=1e-6)
