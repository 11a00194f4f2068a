"""The reshard planner takes every layout to every other, and the numbers stay as they were."""

from itertools import product

import numpy as np
import pytest
from meshwright.ir.sharding import Cut, Order, Sharding
from meshwright.passes.analysis.cuts import balanced
from support import compile_model
from support.blocks import B, Net, P, S, collectives

STAGES = "shard-propagate,shard-collectives,shard-localise"


def layouts(ranks):
    """Of a tensor [B*S, 12, 6*P]."""
    unequal = [[(0, 1)], *([(1 + a, 1 + b)] for a, b in balanced(11, ranks - 1))]
    overlapping = [[(r, r + 1), (ranks, 12)] for r in range(ranks)]
    return [
        (),
        ((0, Cut.even(ranks, B * S)),),
        ((0, Cut.even(ranks, S, outer=B)),),
        ((0, Cut.zigzag(ranks, B, inner=S)),),
        ((0, Cut(ranks, B, S, 1, order=Order.TURNS, start=P)),),
        ((1, Cut.even(ranks, 12)),),
        ((1, Cut.zigzag(ranks, 12)),),
        ((1, Cut.from_ranges(unequal, 12)),),
        ((1, Cut.from_ranges(overlapping, 12)),),
        ((2, Cut.zigzag(ranks, P, 2, 3)),),
    ]


def held(net, x, cuts):
    return net.op("collective.shard", x, over="tp", sharding=Sharding("tp", cuts))


def partial(net, x, ranks):
    """The sum of copies of `x`, of which each rank makes one."""
    copies = net.op("Mul", net.op("Unsqueeze", x, [0]), net.weight(ranks, 1, 1, 1))
    return net.op("ReduceSum", held(net, copies, ((0, Cut.even(ranks, ranks)),)), [0], keepdims=0)


def test_every_layout_becomes_every_other(tmp_path, sweep):
    for ranks in sweep.sample([2, 3, 4], 1):
        check_all_pairs(tmp_path, ranks)
        sweep.count("right")


def check_all_pairs(tmp_path, ranks):
    net = Net({"tp": ranks}, x=[B, S, 12, 6, P])
    x, outputs = held(net, net.reshape(net.x, [B * S, 12, 6 * P]), ()), []
    for index, (old, new) in enumerate(product([None, *layouts(ranks)], layouts(ranks))):
        y = partial(net, x, ranks) if old is None else held(net, x, old)
        y = y if old is None else net.op("Add", y, net.number(index))
        outputs.append(held(net, net.op("Abs", held(net, y, new)), ()))
    compiled = compile_model(net.text(*outputs), tmp_path, STAGES)
    assert set(collectives(compiled)) == {
        "all_gather",
        "all_reduce",
        "all_to_all",
        "reduce_scatter",
    }
    for batch, length, past in ((1, 1, 1), (5, 13, 7)):
        compiled.check(B=batch, S=length, P=past)


@pytest.mark.parametrize("reduction", ["sum", "max"])
@pytest.mark.parametrize(
    "parts", ["", ", 0 = [3 zigzag] of S", ", 1 = [0:2 | 1:4 | 3:5] of 5", ", partial min"]
)
def test_a_value_becomes_partial_without_communication(tmp_path, parts, reduction):
    def change(new, old, how):
        kind = f"f32[S, 5] shard<tp{how}>" if how else "f32[S, 5]"
        attributes = f'{{over = "tp", sharding = shard<tp{how}>}}'
        return f"%{new} = collective.shard %{old} {attributes} : {kind}"

    steps = (
        change("a", "x", parts),
        change("b", "a", f", partial {reduction}"),
        change("y", "b", ""),
    )
    text = "onnx.graph @g(%x: f32[S, 5]) attributes {{mesh = {{tp = 3}}}} {{ {} onnx.return %y }}"
    compiled = compile_model(
        text.format(" ".join(steps)), tmp_path, "shard-collectives,shard-localise"
    )
    assert collectives(compiled) == ["all_reduce"] * (1 + ("partial" in parts))
    x = np.random.default_rng(0).standard_normal((7, 5), np.float32)
    np.testing.assert_array_equal(compiled.run({"x": x})["y"], x)
