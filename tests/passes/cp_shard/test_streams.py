"""Attention over two sequences at once, as of a text and an image."""

import numpy as np
import pytest
from meshwright.base import dims
from support import compile_model
from support.blocks import B, Net, S, collectives

T = dims.symbol("T")


def attention(net, q, k, v):
    """With a table for each joint position, and a bias for each pair of them."""
    q, k, v = (net.heads(x, 2) for x in (net.op("Mul", q, net.table), k, v))
    return net.merge(net.attend(q, k, v, net.bias))


def model(s, t):
    return Net(image=[B, s, 8], words=[B, t, 8], table=[s + t, 8], bias=[s + t, s + t])


def check(compiled, s, t):
    shapes = {"image": (2, s, 8), "words": (2, t, 8), "table": (s + t, 8), "bias": (s + t,) * 2}
    random = np.random.default_rng(0)
    compiled.check({name: random.standard_normal(n, np.float32) for name, n in shapes.items()})


@pytest.mark.parametrize(("s", "t", "ranks"), [(S, T, 2), (S, T, 3), (7, 4, 3)])
@pytest.mark.parametrize("pipeline", ["cp-shard", "cp-shard{balance}"])
def test_only_keys_and_values_are_joined(s, t, ranks, pipeline, tmp_path):
    net = model(s, t)
    joined = (net.concat([net.linear(x, 8) for x in net.inputs[:2]], 1) for _ in range(3))
    streams = net.split(attention(net, *joined), 1, [s, t])
    text = net.text(*(net.linear(x, 8) for x in streams))
    compiled = compile_model(text, tmp_path, pipeline, ranks=ranks)
    for sizes in [(7, 4), (1, 1)] if s is S else [(s, t)]:
        check(compiled, *sizes)
    # Keys, values and the output, of each stream.
    assert collectives(compiled) == ["all_gather"] * 6
    assert "is gathered" not in str(compiled.report)


def test_a_run_of_single_stream_blocks_stays_joined(tmp_path):
    net = model(S, T)
    streams = [net.linear(x, 8) for x in net.inputs[:2]]
    for _ in range(3):
        x = net.concat(streams, 1)
        x = net.linear(attention(net, *(net.linear(x, 8) for _ in range(3))), 8)
        streams = [net.slice(x, 1, 0, S), net.slice(x, 1, S, S + T)]
    compiled = compile_model(net.text(streams[0]), tmp_path, "cp-shard", ranks=2)
    check(compiled, 5, 2)
    assert compiled.count("Softmax") == 3
    assert len(collectives(compiled)) == 2 + 3 * 2 + 1


def test_pieces_that_are_joined_in_another_order_are_not_taken_for_the_whole(tmp_path):
    net = model(4, 4)
    x = net.concat([net.linear(x, 8) for x in net.inputs[:2]], 1)
    x = net.concat(net.split(net.op("Softmax", x, axis=1), 1, [4, 4])[::-1], 1)
    y = net.slice(attention(net, x, x, x), 1, 1, 6)
    check(compile_model(net.text(y), tmp_path, "cp-shard", ranks=2), 4, 4)
