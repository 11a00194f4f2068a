"""What tp-shard chooses at the sizes of real models. Weights that are never read cost nothing."""

from pathlib import Path

import pytest
from meshwright.api import parse
from meshwright.base.dtypes import DType
from meshwright.ir.names import set_name
from meshwright.passes.sharding.pipeline import weight_bytes
from support import compile_model
from support.blocks import B, Net, S, collectives, stored


def plan(text, ranks=8):
    """The report, and the heaviest rank's part of the weights."""
    model = parse(text)
    [graph] = model.module.ops
    [whole] = weight_bytes(graph)
    report = str(model.run("tp-shard", ranks=ranks))
    return report, max(weight_bytes(graph)) / whole


def residual(net, x, block):
    return net.op("Add", x, block(net.op("RMSNormalization", x, net.weight(x.type.shape[-1]))))


def mlp(net, x, width):
    return residual(net, x, lambda h: net.mlp(h, width))


def test_narrow_experts_are_divided():
    net = Net(x=[S, 1, 1, 4096], chosen=(DType.I64, [S, 8]))
    x, chosen = net.inputs
    up, down = (net.op("Gather", net.weight(512, *s), chosen) for s in ((4096, 128), (128, 4096)))
    y = net.op("MatMul", net.op("Relu", net.op("MatMul", x, up)), down)
    report, part = plan(net.text(y=net.op("ReduceSum", y, [1])))
    assert part < 0.126
    assert "collectives: 1 all_reduce\n" in report + "\n"


def test_an_adapter_does_not_repay_an_all_reduce():
    net = Net(x=[B, S, 4096])
    report, _ = plan(net.text(y=mlp(net, mlp(net, net.x, 16384), 16)))
    assert "collectives: 1 all_reduce" in report
    assert "448 KiB to be saved do not repay a collective" in report


def test_blocks_without_a_residual_are_cut_where_they_are_narrow():
    net = Net(x=[B, 1024])
    x = net.x
    for _ in range(4):
        x = net.op("Relu", net.mlp(x, 4096))
    report, _ = plan(net.text(y=x))
    assert "4 blocks of 1 column-parallel + 1 row-parallel matmuls, in parts of 512" in report


def modulated(width, hidden, other):
    """A block that a matmul of its own scales, as in diffusion transformers."""
    net = Net(x=[B, width], time=[B, other])
    scale = net.linear(net.time, width, "scale")
    scaled = net.op("Mul", net.x, scale)
    return net.text(y=net.op("Add", scaled, net.mlp(scaled, hidden)), odds=net.op("Softmax", scale))


def test_a_small_matmul_with_no_partner_stays_whole():
    report, _ = plan(modulated(4096, 16384, 256))
    assert "collectives: 1 all_reduce" in report
    assert "stays replicated: it pairs with no other matmul" in report


def test_a_large_matmul_with_no_partner_is_divided_alone():
    report, part = plan(modulated(4096, 16384, 8192))
    assert "1 single matmul by columns" in report
    assert part < 0.126


def test_a_single_matmul_is_divided_for_balance_and_gathered(tmp_path):
    compiled = compile_model(modulated(9, 16, 32), tmp_path, "tp-shard", ranks=2)
    compiled.check(B=3)
    assert [part.shape for part in stored(compiled, "scale")] == [(32, 5), (32, 4)]
    assert collectives(compiled) == ["all_gather", "all_reduce"]


def test_a_heavy_rank_gets_a_warning_that_names_the_weights():
    net = Net(x=[B, 64])
    mixed = net.linear(net.op("Softmax", net.linear(net.x, 512, "mixed")), 64, "unmixed")
    report, part = plan(net.text(y=mlp(net, net.op("Add", net.x, mixed), 256)), 4)
    assert f"the heaviest rank holds {part:.0%} of the weights, where its share is 25%" in report
    assert "mixed and 1 like it (256 KiB), whole: Softmax needs all 512 elements" in report


def test_equal_layers_share_a_line_of_the_warning():
    net = Net(x=[B, 64])
    x = net.x
    for layer in range(6):
        mixed = net.op("Softmax", net.linear(x, 512, f"mixed_{layer}"))
        set_name(mixed, f"odds_{layer}")
        x = net.op("Add", x, net.linear(mixed, 64))
    report, _ = plan(net.text(y=mlp(net, x, 256)), 4)
    assert "mixed_0 and 11 like it (1.5 MiB), whole: Softmax odds_0 needs all" in report


def test_an_even_division_gets_no_warning():
    net = Net(x=[B, 64])
    assert "warning" not in plan(net.text(y=mlp(net, net.x, 256)))[0]


def test_layers_that_stay_whole_for_one_reason_share_a_remark():
    net = Net(x=[B, 64])
    x = net.x
    for layer in range(3):
        hidden = net.op("Softmax", net.linear(x, 128, f"mixed{layer}"))
        x = net.op("Add", x, net.linear(hidden, 64, f"unmixed{layer}"))
        x = mlp(net, x, 4096)
    [remark] = [line for line in plan(net.text(y=x), 2)[0].splitlines() if "remark" in line]
    assert remark.endswith("so it is with 2 more, up to unmixed2.out")


@pytest.mark.parametrize(("source", "target"), [("f16", "f32"), ("f32", "f16")])
def test_parts_are_cast_only_where_they_cannot_overflow(tmp_path, source, target):
    text = (Path(__file__).parents[2] / "lit/tp-shard/costs.mlir").read_text().split("// -----")[-1]
    text = text.replace("f16", "FROM").replace("f32", target).replace("FROM", source)
    compiled = compile_model(text, tmp_path, "tp-shard", ranks=2)
    compiled.check(B=3, tolerance=4e-3)
    assert ("%y = collective.all_reduce" in compiled.model.text()) == (target == "f32")
