"""The layers of diffusion models, as exporters spell them."""

import numpy as np
import pytest
from meshwright.base import dims
from meshwright.base.dtypes import DType
from meshwright.base.weights import Random
from support import compile_model
from support.blocks import B, Net, S, collectives, stored

H, W, T = map(dims.symbol, "HWT")


def conv(net, x, inputs, outputs, name, width=3):
    kernel, bias = net.weight(outputs, inputs, width, width, name=name), net.weight(outputs)
    return net.op("Conv", x, kernel, bias, pads=[width // 2] * 4)


def group_norm_op(net, x):
    return net.op("GroupNormalization", x, net.weight(20), net.weight(20), num_groups=5)


def group_norm_by_instances(net, x):
    groups = net.reshape(x, [B, 5, 4 * H * W])
    ones, zeros = (net.constant(np.full(5, n, np.float32)) for n in (1, 0))
    normal = net.reshape(net.op("InstanceNormalization", groups, ones, zeros), [B, 20, H, W])
    return net.op("Add", net.op("Mul", normal, net.weight(20, 1, 1)), net.weight(20, 1, 1))


@pytest.mark.parametrize("norm", [group_norm_op, group_norm_by_instances])
@pytest.mark.parametrize(("ranks", "channels"), [(2, [12, 8]), (3, [8, 8, 4])])
def test_a_residual_block_takes_one_all_reduce(norm, ranks, channels, tmp_path):
    net = Net(x=[B, 6, H, W], time=[B, 7])
    time = net.reshape(net.linear(net.time, 20, "time"), [B, 20, 1, 1])
    hidden = net.op("Relu", norm(net, net.op("Add", conv(net, net.x, 6, 20, "first"), time)))
    y = net.op("Add", conv(net, net.x, 6, 9, "short", 1), conv(net, hidden, 20, 9, "second"))
    compiled = compile_model(net.text(y), tmp_path, "tp-shard", ranks=ranks)
    compiled.check(B=2, H=5, W=3)
    assert collectives(compiled) == ["all_reduce"]
    assert [part.shape[1] for part in stored(compiled, "second")] == channels
    assert [part.shape[1] for part in stored(compiled, "short")] == [6 // ranks] * ranks


@pytest.mark.parametrize("cut", ["Split", "Slice"])
def test_no_block_takes_one_piece_of_a_modulation(cut, tmp_path):
    net = Net(x=[B, 8], time=[B, 64])
    modulation = net.linear(net.time, 32, "modulation")
    pieces = [net.slice(modulation, 1, 8 * i, 8 * i + 8) for i in range(4) if cut == "Slice"]
    shift, scale, gate, last = pieces or net.split(modulation, 1, [8] * 4)
    hidden = net.mlp(net.op("Add", net.op("Mul", net.x, scale), shift), 32)
    y = net.linear(net.op("Mul", net.op("Softmax", net.op("Mul", hidden, gate)), last), 8)
    compiled = compile_model(net.text(y), tmp_path, "tp-shard", ranks=2)
    compiled.check(B=3)
    assert [part.shape for part in stored(compiled, "modulation")] == [(64, 16)] * 2


def test_joint_attention_is_divided_by_heads_in_both_streams(tmp_path):
    net = Net(image=[B, S, 12], text_states=[B, T, 12])
    q, k, v = (
        net.heads(net.concat([net.linear(x, 24) for x in net.inputs], 1), 3) for _ in range(3)
    )
    streams = net.split(net.merge(net.attend(q, k, v)), 1, [S, T])
    outputs = [net.linear(x, 12, f"out{index}") for index, x in enumerate(streams)]
    compiled = compile_model(net.text(*outputs), tmp_path, "tp-shard", ranks=2)
    compiled.check(B=2, S=5, T=3)
    assert collectives(compiled) == ["all_reduce"] * 2
    for name in ("out0", "out1"):
        assert [part.shape[0] for part in stored(compiled, name)] == [16, 8]


def test_a_large_table_of_positions_is_divided_by_channel(tmp_path):
    net = Net(x=[S, 1024])
    table = net.constant(Random(DType.F32, (20000, 1024), 1), name="positions")
    y = net.op("Add", net.x, net.slice(table, 0, 0, S))
    compiled = compile_model(net.text(y), tmp_path, "tp-shard", ranks=2)
    compiled.check(S=5)
    assert [part.shape for part in stored(compiled, "positions")] == [(20000, 512)] * 2
