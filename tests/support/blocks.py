"""Builds IR text with inferred types and random weights, from single ops to whole blocks."""

import numpy as np
from meshwright.base import dims
from meshwright.base.dtypes import DType
from meshwright.base.weights import Random
from meshwright.ir.builder import Builder
from meshwright.ir.graph import GraphOp, ReturnOp
from meshwright.ir.names import set_name
from meshwright.ir.text import print_module
from meshwright.ir.types import shape_of, tensor
from xdsl.dialects.builtin import ModuleOp

B, S, P = map(dims.symbol, "BSP")


def _type(given):
    dtype, shape = given if isinstance(given, tuple) else (DType.F32, given)
    return tensor(dtype, [dims.symbol(d) if isinstance(d, str) else d for d in shape])


class Net(Builder):
    """Builds one graph: `net = Net(x=[4, "S"])`, then `net.text(net.op("Relu", net.x))`.

    An input is the shape of an f32 tensor, or `(dtype, shape)`. A string in a shape is a symbol.
    """

    def __init__(self, mesh=None, **inputs):
        self.graph = GraphOp.empty("main", [(name, _type(given)) for name, given in inputs.items()])
        self.graph.set_attr("mesh", mesh)
        self.inputs, self.seed = list(self.graph.block.args), 0
        super().__init__(self.graph.block)
        vars(self).update(zip(inputs, self.inputs, strict=True))

    def weight(self, *shape, dtype=DType.F32, name=None):
        self.seed += 1
        return self.constant(Random(dtype, shape, self.seed), name=name or f"w{self.seed}")

    def number(self, value):
        return self.constant(value, DType.F32)

    def text(self, *unnamed, **named):
        """Finish the graph with these outputs. Those without a name are y0, y1 and so on."""
        outputs = {f"y{index}": value for index, value in enumerate(unnamed)} | named
        self.insert(ReturnOp.of(list(outputs.values()), list(outputs)))
        return print_module(ModuleOp([self.graph]))

    def linear(self, x, width, name=None, bias=False):
        y = self.op("MatMul", x, self.weight(shape_of(x)[-1], width, name=name))
        set_name(y, name and f"{name}.out")
        return self.op("Add", y, self.weight(width)) if bias else y

    def heads(self, x, count):
        """[B, S, H * D] to [B, H, S, D]."""
        *lead, width = shape_of(x)
        return self.transpose(self.reshape(x, [*lead, count, width // count]), [0, 2, 1, 3])

    def merge(self, x):
        batch, count, length, size = shape_of(x)
        return self.reshape(self.transpose(x, [0, 2, 1, 3]), [batch, length, count * size])

    def repeat(self, x, count):
        batch, have, length, size = shape_of(x)
        copies = self.expand(
            self.op("Unsqueeze", x, [2]), [batch, have, count // have, length, size]
        )
        return self.reshape(copies, [batch, count, length, size])

    def attend(self, q, k, v, bias=None, sinks=False):
        """Attention spelled out in MatMul and Softmax."""
        k, v = (self.repeat(x, shape_of(q)[1]) for x in (k, v))
        scores = self.op("MatMul", q, self.transpose(k, [0, 1, 3, 2]))
        scores = scores if bias is None else self.op("Add", scores, bias)
        *lead, keys = shape_of(scores)
        if sinks:
            sink = self.expand(self.weight(lead[1], 1, 1), [*lead, 1])
            scores = self.concat([scores, sink], 3)
        return self.op("MatMul", self.slice(self.op("Softmax", scores), 3, 0, keys), v)

    def mlp(self, x, width):
        return self.linear(self.op("Relu", self.linear(x, width, "up")), shape_of(x)[-1], "down")


def stored(compiled, name):
    """One initializer, as each rank holds it."""
    from onnx import numpy_helper

    found = (next(t for t in rank.graph.initializer if t.name == name) for rank in compiled.ranks)
    return [np.asarray(numpy_helper.to_array(tensor)) for tensor in found]


def collectives(compiled):
    """The operations of rank 0's collectives, in order."""
    nodes = (node for node in compiled.ranks[0].graph.node if node.op_type == "DistCollective")
    return [a.s.decode() for n in nodes for a in n.attribute if a.name == "collective_operation"]
