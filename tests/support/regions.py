"""Builds If, Loop and Scan around Python functions, and puts random layers inside them."""

import onnx
from meshwright.base.dtypes import DType
from meshwright.ir.graph import ReturnOp
from meshwright.ir.types import dtype_of, shape_of, tensor
from xdsl.ir import Block, Region

from .random_layers import Layers, width


def _region(net, types, build):
    outer, block = net.where, Block(arg_types=types)
    net.where = block
    net.insert(ReturnOp.of(list(build(*block.args))))
    net.where = outer
    return Region(block)


def _count(region):
    return len(region.block.last_op.operands)


def branch(net, condition, then, otherwise):
    """Each function takes nothing and returns a list of values."""
    regions = {"then_branch": _region(net, [], then), "else_branch": _region(net, [], otherwise)}
    return net.create("If", [condition], {}, _count(regions["then_branch"]), regions).results


def loop(net, count, states, turn, types=None):
    """`turn(counter, *states)` returns whether to go on, the states, and what is to be stacked."""
    types = [tensor(DType.I64, []), tensor(DType.BOOL, []), *(types or [x.type for x in states])]
    body = _region(net, types, lambda counter, _, *values: turn(counter, *values))
    inputs = [count, net.constant(True), *states]
    return net.create("Loop", inputs, {}, _count(body) - 1, {"body": body}).results


def scan(net, states, scanned, turn, **attributes):
    """`turn(*states, *slices)` returns the states, and what is to be stacked."""
    axes = attributes.get("scan_input_axes", [0] * len(scanned))
    slices = [
        tensor(dtype_of(x), [d for i, d in enumerate(shape_of(x)) if i != axis % len(shape_of(x))])
        for x, axis in zip(scanned, axes, strict=True)
    ]
    body = _region(net, [x.type for x in states] + slices, turn)
    attributes["num_scan_inputs"] = len(scanned)
    return net.create("Scan", [*states, *scanned], attributes, _count(body), {"body": body}).results


def collectives_by_depth(compiled):
    """The operations of rank 0's collectives in order, each after a > for each region around it."""

    def found(graph, depth):
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.name == "collective_operation":
                    yield ">" * depth + attribute.s.decode()
                elif attribute.type == onnx.AttributeProto.GRAPH:
                    yield from found(attribute.g, depth + 1)

    return list(found(compiled.ranks[0].graph, 0))


class NestedLayers(Layers):
    """Some steps are an If, a Loop or a Scan, with further random steps inside."""

    depth = 0

    def inner(self, x, size):
        """A few steps from `x` to a value of this width. Nothing later sees what they made."""
        known, self.depth = len(self.values), self.depth + 1
        self.values.append(x)
        for _ in range(self.random.randrange(3)):
            self.values.append(x := self.random.choice(self.steps())(x))
        del self.values[known:]
        self.depth -= 1
        if width(x) != size or self.random.random() < 0.3:
            x = self.net.linear(x, size)
        return self.net.op("Tanh", x) if self.random.random() < 0.5 else x

    def condition(self, x):
        net = self.net
        corner = net.op("ReduceMax", self.random.choice([x, net.x]), keepdims=0)
        return net.op(self.random.choice(["Less", "Greater"]), corner, net.number(1.5))

    def branching(self, x):
        size = self.random.choice([width(x), 12])

        def side():
            return [self.inner(x, size), self.inner(x, 6)]

        other, result = branch(self.net, self.condition(x), side, side)[::-1]
        self.values.append(other)
        return result

    def looping(self, x):
        net, kept = self.net, self.random.choice(self.values)

        def turn(_, state, same):
            self.values.append(same)
            new = self.inner(state, width(x))
            self.values.pop()
            return [self.condition(new) if may_stop else net.constant(True), new, same, new]

        may_stop, count = self.random.random() < 0.3, self.random.randrange(4)
        last, same, turns = loop(net, net.constant(count, DType.I64), [x, kept], turn)
        self.values.append(same)
        if count and self.random.random() < 0.4:
            return net.op("ReduceMax", turns, [0], keepdims=0)
        return last

    def scanning_layers(self, x):
        net, size = self.net, self.random.choice([6, 18])

        def turn(state, up, down):
            hidden = net.op("Tanh", net.op("MatMul", self.inner(state, width(x)), up))
            return [net.op("Add", state, net.op("MatMul", hidden, down))]

        stacks = [net.weight(2, width(x), size), net.weight(2, size, width(x))]
        return scan(net, [x], stacks, turn, scan_input_directions=[0, 1])[0]

    def scanning_tokens(self, x):
        net, axis = self.net, self.random.choice([0, 1, -2])

        def turn(state, token):
            new = net.op("Tanh", net.op("Add", net.op("Mul", state, net.weight(width(x))), token))
            return [new, net.mlp(new, 6) if self.random.random() < 0.5 else new]

        first = net.op("ReduceMax", x, [axis], keepdims=0)
        return scan(net, [first], [x], turn, scan_input_axes=[axis], scan_output_axes=[axis])[1]

    def steps(self):
        nesting = [self.branching, self.looping] * 2 + [self.scanning_layers, self.scanning_tokens]
        return super().steps() + (nesting * 2 if not self.depth else nesting * (self.depth < 2))
