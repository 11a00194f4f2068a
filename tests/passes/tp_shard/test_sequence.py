"""tp-shard{sequence} on blocks with norms and residuals between them."""

from collections import Counter

import pytest
from meshwright.base.dtypes import DType
from support import compile_model
from support.blocks import B, Net, S, collectives

PIPELINE = "tp-shard{sequence vocabulary=false}"


def normed(net, x):
    return net.op("RMSNormalization", x, net.weight(12))


def stack(branches=1, length=S):
    net = Net(x=[B, length, 12])
    x = net.x
    for _ in range(2):
        h = normed(net, x)
        for _ in range(branches):
            x = net.op("Add", x, net.linear(net.op("Relu", net.linear(h, 48)), 12, bias=True))
    return net.text(y=normed(net, x))


@pytest.mark.parametrize(("length", "ranks"), [(S, 2), (S, 3), (6, 3), (7, 2)])
@pytest.mark.parametrize("branches", [1, 2])
def test_each_all_reduce_becomes_a_scatter_and_a_gather(tmp_path, branches, length, ranks):
    compiled = compile_model(stack(branches, length), tmp_path, PIPELINE, ranks=ranks)
    assert collectives(compiled) == ["reduce_scatter", "all_gather"] * 2
    for size in (13, 1):
        compiled.check(B=2, S=size)


def test_rows_that_merge_batch_and_tokens_are_divided_by_tokens(tmp_path):
    net = Net(x=[B, S, 12])
    q = net.heads(net.linear(net.x, 12), 2)
    rows = net.reshape(net.merge(net.attend(q, q, q)), [B * S, 12])
    y = net.reshape(net.op("Gemm", rows, net.weight(12, 12), net.weight(12)), [B, S, 12])
    compiled = compile_model(net.text(y=normed(net, net.op("Add", net.x, y))), tmp_path, PIPELINE)
    assert Counter(collectives(compiled)) == {"reduce_scatter": 1, "all_gather": 1}
    compiled.check(B=3, S=5)


def test_a_sum_that_is_needed_whole_stays_an_all_reduce(tmp_path):
    net = Net(x=[B, S, 12])
    text = net.text(y=net.op("CumSum", net.mlp(net.x, 48), net.dims(1)))
    compiled = compile_model(text, tmp_path, PIPELINE)
    assert collectives(compiled) == ["all_reduce"]
    assert "sequence leaves 1 all-reduce" in str(compiled.report)
    compiled.check(B=2, S=5)


def test_a_rounded_sum_is_scattered_and_what_rounds_for_a_matmul_stays_beside_it(tmp_path):
    net = Net(x=[B, S, 12])

    def rounded(x):
        scale = net.number(0.25)
        return net.op("quant.dequantize", net.op("quant.quantize", x, scale, to=DType.I8), scale)

    x = net.x
    for _ in range(2):
        x = net.op("Add", x, rounded(net.mlp(rounded(normed(net, x)), 48)))
    compiled = compile_model(net.text(y=x), tmp_path, PIPELINE, ranks=3)
    assert collectives(compiled) == ["reduce_scatter", "all_gather"] * 2
    makers = {node.output[0]: node.op_type for node in compiled.ranks[0].graph.node}
    matmuls = [node for node in compiled.ranks[0].graph.node if node.op_type == "MatMul"]
    assert [makers[node.input[0]] for node in matmuls] == ["DequantizeLinear", "Relu"] * 2
    compiled.check(B=2, S=5)
