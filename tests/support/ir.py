"""Builds IR with inferred types, for tests whose graphs are too regular to write out."""

from collections import Counter

from meshwright.base.dims import symbol
from meshwright.base.dtypes import DType
from meshwright.base.weights import Random
from meshwright.ir.builder import Builder
from meshwright.ir.graph import GraphOp, ReturnOp, graphs, walk
from meshwright.ir.text import print_module
from meshwright.ir.types import tensor
from xdsl.dialects.builtin import ModuleOp


class Sketch(Builder):
    """`g = Sketch(x=[4, "S"])`, then `g.text(g.op("Relu", g.x))`. Inputs are f32."""

    def __init__(self, mesh=None, **inputs):
        types = [
            (name, tensor(DType.F32, [symbol(d) if isinstance(d, str) else d for d in shape]))
            for name, shape in inputs.items()
        ]
        self.graph, self.seed = GraphOp.empty("main", types), 0
        self.graph.set_attr("mesh", mesh)
        super().__init__(self.graph.block)
        vars(self).update(zip(inputs, self.graph.block.args, strict=True))

    def weight(self, *shape, dtype=DType.F32):
        self.seed += 1
        return self.constant(Random(dtype, shape, self.seed), name=f"w{self.seed}")

    def number(self, value):
        return self.constant(value, DType.F32)

    def text(self, *outputs):
        self.insert(ReturnOp.of(outputs, [f"y{index}" for index in range(len(outputs))]))
        return print_module(ModuleOp([self.graph]))


def kinds(model):
    """How many ops of each kind a `Model` has, constants aside."""
    ops = walk(graphs(model.module)[0].block)
    return Counter(op.kind for op in ops if op.kind not in ("Constant", "return"))


def mixture_of_experts(sizes, width=8, hidden=16, linear=None):
    """Rows sorted by expert, through a SwiGLU MLP each. `linear(g, x, k, n)` is one layer."""
    g = Sketch(x=[sum(sizes), width])
    linear = linear or (lambda g, x, k, n: g.op("MatMul", x, g.weight(k, n)))
    results = []
    for rows in g.split(g.x, 0, sizes):
        gate, up = g.split(linear(g, rows, width, 2 * hidden), 1, [hidden, hidden])
        activated = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)
        results.append(linear(g, activated, hidden, width))
    return g.text(g.concat(results, 0))
