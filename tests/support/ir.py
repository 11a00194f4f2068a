"""Counts the ops of a model, and builds a graph that is too regular to write out."""

from collections import Counter

from meshwright.ir.graph import graphs, walk

from .blocks import Net


def kinds(model):
    """How many ops of each kind a `Model` has, constants aside."""
    ops = walk(graphs(model.module)[0].block)
    return Counter(op.kind for op in ops if op.kind not in ("Constant", "return"))


def mixture_of_experts(sizes, width=8, hidden=16, linear=None):
    """Rows sorted by expert, through a SwiGLU MLP each. `linear(g, x, k, n)` is one layer."""
    g = Net(x=[sum(sizes), width])
    linear = linear or (lambda g, x, k, n: g.op("MatMul", x, g.weight(k, n)))
    results = []
    for rows in g.split(g.x, 0, sizes):
        gate, up = g.split(linear(g, rows, width, 2 * hidden), 1, [hidden, hidden])
        activated = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)
        results.append(linear(g, activated, hidden, width))
    return g.text(g.concat(results, 0))
