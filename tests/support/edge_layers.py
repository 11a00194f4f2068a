"""Random layers with the ops at which edge values bite: lookups, divisions, masks and experts."""

import numpy as np
from meshwright.base.dtypes import DType
from meshwright.ir.types import shape_of

from .blocks import P
from .edges import VOCABULARY
from .random_layers import Layers, width


class EdgeLayers(Layers):
    """`dtype` decides only what the lowest number is: the graph is built in f32."""

    def __init__(self, seed, dtype=np.float32):
        super().__init__(seed)
        self.lowest = float(np.finfo(dtype).min)

    def inputs(self, batch, length):
        return super().inputs(batch, length) | {
            "ids": (DType.I64, [batch, length]),
            "n": [batch, length, 1],
            "past": [batch, P, 12],
            "padding": (DType.I64, [batch, "T"]),
            "visible": (DType.BOOL, [batch, 1, length, length]),
        }

    def steps(self):
        own = [self.lookup, self.scaled, self.filled, self.pooled, self.statistic, self.experts]
        return [*super().steps(), *own, *own, *[self.mlp, self.masked_attention] * 3]

    def build(self, depths=(1, 4)):
        return super().build(depths)

    def without_nan(self, x):
        """What the extremes of a NaN are depends on where it lies, in onnxruntime."""
        return self.net.op("Where", self.net.op("IsNaN", x), self.net.number(0), x)

    def bounded(self, x):
        """Attention assumes moderate scores."""
        return self.net.op("Tanh", self.without_nan(x))

    def mlp(self, x):
        return self.project(self.unary(self.project(x)))

    def lookup(self, x):
        net = self.net
        return net.op("Add", x, net.op("Gather", net.weight(VOCABULARY, width(x)), net.ids))

    def factor(self):
        net, choose = self.net, self.random.choice
        if self.random.random() < 0.2:
            return net.number(choose([0.0, np.inf, -np.inf, 65504.0, 2.0**-24, -3.0]))
        n = choose([net.n, net.n, net.cast(net.op("Unsqueeze", net.ids, [2]), DType.F32)])
        for kind in self.random.choices(
            ["Reciprocal", "Abs", "Neg", "Sigmoid", "Max", "Log", "Div"], k=self.random.randrange(3)
        ):
            others = {"Max": [net.number(0.5)], "Div": [net.n]}.get(kind, [])
            n = net.op(kind, net.op("Abs", n) if kind == "Log" else n, *others)
        return n

    def scaled(self, x):
        """Two branches, so that moving their all-reduces past the factors would save one."""
        net, kind = self.net, self.random.choice(["Mul", "Div"])
        hidden = (self.unary(self.project(x)) for _ in range(2))
        terms = [net.op(kind, net.linear(each, 12), self.factor()) for each in hidden]
        return net.op(self.random.choice(["Add", "Sub"]), *terms)

    def filled(self, x):
        net = self.net
        fill = net.number(self.random.choice([0.0, 0.0, -np.inf, self.lowest]))
        choices = [x, fill][:: self.random.choice([1, -1])]
        return net.op("Where", net.op("Greater", net.n, net.number(-1)), *choices)

    def pooled(self, x):
        """A weighted sum over the sequence, which is smaller than what it sums."""
        net, hidden = self.net, self.mlp(x)
        if self.random.random() < 0.5:
            total = net.op("ReduceSum", net.op("Mul", hidden, self.factor()), [1])
        else:
            total = net.op("MatMul", net.transpose(net.n, [0, 2, 1]), hidden)
        return net.op("Add", net.linear(x, width(hidden)), total)

    def statistic(self, x):
        net, x = self.net, self.project(x)
        kind = self.random.choice(
            ["LayerNormalization", "ReduceL2", "ReduceMean", "ReduceMin", "ReduceSumSquare"]
        )
        if kind == "LayerNormalization":
            return self.project(net.op(kind, x, net.weight(width(x)), net.weight(width(x))))
        value = net.op(kind, self.without_nan(x), [self.random.choice([1, 2, 2])])
        return self.project(net.op(self.random.choice(["Div", "Sub"]), x, value))

    def experts(self, x):
        """Some get no rows."""
        net, (batch, length, _) = self.net, shape_of(x)
        rows = net.reshape(net.linear(x, 24), [batch, length, 4, 6])
        sizes = self.random.choice([[2, 2], [1, 3], [0, 4], [1, 0, 3], [1, 1, 1, 1]])
        results = []
        for piece in net.split(rows, 2, sizes):
            gate, up = net.split(net.linear(piece, 8), 3, [4, 4])
            activated = net.op("Mul", net.op("Mul", gate, net.op("Sigmoid", gate)), up)
            results.append(net.linear(activated, 3))
        return net.reshape(net.concat(results, 2), [batch, length, 12])

    def along(self, x):
        return super().along(self.without_nan(x))

    def attention(self, x):
        return super().attention(self.bounded(x))

    def masked_attention(self, x):
        net, choose, groups = self.net, self.random.choice, self.random.choice([1, 2, 3])
        count, calm = groups * choose([1, 2]), self.bounded(x)
        q = net.heads(net.linear(calm, 2 * count), count)
        k, v = (net.heads(net.linear(y, 2 * groups), groups) for y in (calm, choose([calm, x])))
        visible = net.visible
        if self.random.random() < 0.5:
            past = self.bounded(net.past)
            k, v = (
                net.concat([net.heads(net.linear(past, 2 * groups), groups), new], 2)
                for new in (k, v)
            )
            visible = net.op("Unsqueeze", net.cast(net.padding, DType.BOOL), [1, 2])
        keys = net.transpose(net.repeat(k, count), [0, 1, 3, 2])
        scores = net.times(net.op("MatMul", q, keys), 0.5)
        fill = net.number(choose([-np.inf, self.lowest, max(self.lowest, -1e9), -1e4]))
        if self.random.random() < 0.5:
            scores = net.op("Where", visible, scores, fill)
        else:
            scores = net.op("Add", scores, net.op("Where", visible, net.number(0), fill))
        weights = choose([self.without_nan, lambda p: p])(net.op("Softmax", scores))
        return self.project(net.merge(net.op("MatMul", weights, net.repeat(v, count))))
