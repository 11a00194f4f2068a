"""Caches that are written in place, at given positions, are divided by their heads."""

import numpy as np
import pytest
from meshwright.base.dtypes import DType
from support import compile_model
from support.blocks import B, Net, S, collectives
from support.compiling import random_feeds


def spelled_out(net, k, heads=(0, 1, 2)):
    """As TorchScript exports `cache[:, :, pos] = k`."""
    rows, heads = net.reshape(net.range(0, B), [B, 1, 1]), net.constant(np.array(heads)[:, None])
    columns = [net.op("Unsqueeze", net.expand(x, [B, 3, S]), [-1]) for x in (rows, heads, net.pos)]
    return net.op("ScatterND", net.cache, net.concat(columns, -1), k)


def transposed(net, k):
    """As dynamo does."""
    cache, k = (net.move(x, 2, 0) for x in (net.cache, k))
    return net.move(net.op("ScatterND", cache, net.op("Unsqueeze", net.pos, [1]), k), 0, 2)


def from_a_start(net, k):
    return net.op("TensorScatter", net.cache, k, net.expand(net.dims(2), [B]), axis=2)


def compiled_with(write, folder, ranks=2):
    net = Net(x=[B, S, 12], cache=[B, 3, 8, 4], pos=(DType.I64, [S]))
    q, k = (net.heads(net.linear(net.x, 12), 3) for _ in "qk")
    cache = write(net, k)
    y = net.linear(net.merge(net.attend(q, cache, cache)), 12)
    compiled = compile_model(net.text(y=y, present=cache), folder, "tp-shard", ranks=ranks)
    feeds = random_feeds(compiled.reference, B=2, S=3)
    compiled.check(feeds | {"pos": np.array([5, -1, 0])}, tolerance=1e-4)
    return compiled


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("write", [spelled_out, transposed, from_a_start])
def test_each_rank_writes_its_own_heads(tmp_path, write, ranks):
    compiled = compiled_with(write, tmp_path, ranks)
    assert set(compiled.plan["split"]) == {"cache", "present"}
    assert collectives(compiled) == ["all_reduce"]


def test_a_write_that_moves_heads_needs_them_all(tmp_path):
    compiled = compiled_with(lambda net, k: spelled_out(net, k, (1, 2, 0)), tmp_path)
    assert compiled.count("ScatterND") == 1
    assert "cache" not in compiled.plan["split"]


def test_the_state_of_a_fused_convolution_is_divided_by_channel(tmp_path):
    net = Net(x=[B, S, 8], past=[B, 32, 4])
    x = net.transpose(net.linear(net.x, 32), [0, 2, 1])
    operands, how = [x, net.weight(32, 1, 3), net.weight(32), net.past], {"dilation": 2}
    y, state = net.create("com.microsoft::CausalConvWithState", operands, how, 2).results
    y = net.linear(net.transpose(y, [0, 2, 1]), 8)
    compiled = compile_model(net.text(y=y, present=state), tmp_path, "tp-shard", ranks=3)
    assert set(compiled.plan["split"]) == {"past", "present"}
    compiled.check(B=2, S=3)
