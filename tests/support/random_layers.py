"""Random stacks of the layers that transformers have, and random ways to shard them."""

import random

from meshwright.ir.names import set_name
from meshwright.ir.sharding import divisors
from meshwright.ir.types import shape_of

from .blocks import B, Net, P, S

MESHES = (["tp"], ["cp"], ["tp", "cp"], ["cp", "tp"])


def width(x):
    return shape_of(x)[-1]


class Layers:
    """Each step maps a [B, S, width] value to another."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        length = self.random.choice([S, S, 6, 7])
        self.net = Net(**self.inputs(self.random.choice([B, B, 2]), length))
        self.values = [self.net.x]

    def inputs(self, batch, length):
        return {"x": [batch, length, 12]}

    def project(self, x):
        return self.net.linear(
            x, self.random.choice([6, 12, 18, 24]), bias=self.random.random() < 0.5
        )

    def gemm(self, x):
        net, (batch, length, size) = self.net, shape_of(x)
        rows = net.reshape(x, [batch * length, size])
        y = net.op(
            "Gemm", rows, net.weight(12, size), net.weight(12), transB=1, alpha=0.5, beta=2.0
        )
        return net.reshape(y, [batch, length, 12])

    def unary(self, x):
        return self.net.op(self.random.choice(["Tanh", "Relu", "Neg", "Sigmoid"]), x)

    def binary(self, x):
        others = [v for v in self.values if width(v) == width(x)] + [self.net.weight(width(x))]
        return self.net.op(self.random.choice(["Add", "Mul", "Sub"]), x, self.random.choice(others))

    def along(self, x):
        net, axis = self.net, self.random.choice([0, 1, 2])
        kind = self.random.choice(["Softmax", "CumSum", "ReduceMean", "ReduceSum", "ReduceMax"])
        if kind.startswith("Reduce"):
            return net.op("Add", x, net.op(kind, x, [axis]))
        return net.op(kind, x, axis=axis) if kind == "Softmax" else net.op(kind, x, net.dims(axis))

    def norm(self, x):
        return self.net.op("RMSNormalization", x, self.net.weight(width(x)))

    def cut(self, x):
        if width(x) < 2:
            return x
        edge = self.random.choice([width(x) // 2, self.random.randrange(1, width(x))])
        if self.random.random() < 0.5:
            pieces = self.net.split(x, 2, [edge, width(x) - edge])
        else:
            pieces = [self.net.slice(x, 2, 0, edge), self.net.slice(x, 2, edge, width(x))]
        self.random.shuffle(pieces)
        self.values.append(pieces[0])
        return pieces[1]

    def join(self, x):
        if self.random.random() < 0.3:
            return self.net.op("Tile", x, [1, 1, 2])
        return self.net.concat([x, self.random.choice(self.values)], 2)

    def shuffle(self, x):
        net, (*lead, size) = self.net, shape_of(x)
        rows = self.random.choice(divisors(size))
        return net.reshape(
            net.transpose(net.reshape(x, [*lead, rows, size // rows]), [0, 1, 3, 2]), shape_of(x)
        )

    def attention(self, x):
        net, groups = self.net, self.random.choice([1, 2, 3])
        counts = (groups * self.random.choice([1, 2, 3]), groups, groups)
        q, k, v = (net.heads(net.linear(x, 2 * n), n) for n in counts)
        if self.random.random() < 0.5:
            return net.merge(net.attend(q, k, v))
        return net.merge(net.op("Attention", q, k, v, is_causal=self.random.randrange(2)))

    def steps(self):
        steps = [self.project] * 4 + [self.gemm, self.unary, self.binary, self.binary, self.along]
        steps += [self.norm, self.cut, self.join, self.shuffle, self.attention, self.attention]
        return steps

    def build(self, depths=(4, 10)):
        for index in range(self.random.randrange(*depths)):
            self.values.append(self.random.choice(self.steps())(self.values[-1]))
            set_name(self.values[-1], f"v{index}")
        outputs = {"y": self.project(self.values[-1])}
        if self.random.random() < 0.4:
            outputs["side"] = self.net.op("Abs", self.random.choice(self.values))
        return self.net.text(**outputs, **self.further_outputs())

    def further_outputs(self):
        return {}


class CachedLayers(Layers):
    """Some of the attentions have a cache, under a mask that is an input."""

    def __init__(self, seed):
        self.groups, self.presents = [1 + (seed + layer) % 3 for layer in range(2)], {}
        super().__init__(seed)

    def inputs(self, batch, length):
        pasts = {f"{kind}{i}": [batch, n, P, 2] for i, n in enumerate(self.groups) for kind in "kv"}
        return {**super().inputs(batch, S), "mask": [batch, 1, S, P + S], **pasts}

    def cached_attention(self, x):
        net, layer = self.net, len(self.presents) // 2
        if layer == len(self.groups):
            return self.attention(x)
        groups, names = self.groups[layer], [f"{kind}{layer}" for kind in "kv"]
        counts = (groups * self.random.choice([1, 2]), groups, groups)
        q, *new = (net.heads(net.linear(x, 2 * n), n) for n in counts)
        pasts, form = [getattr(net, name) for name in names], self.random.randrange(3)
        if form:
            k, v = (net.concat(pair, 2) for pair in zip(pasts, new, strict=True))
            y = net.attend(q, k, v, net.mask, sinks=form == 2)
        else:
            causal = {"is_causal": self.random.randrange(2)}
            y, k, v = net.create("Attention", [q, *new, net.mask, *pasts], causal, 3).results
        self.presents |= {f"new_{name}": value for name, value in zip(names, (k, v), strict=True)}
        return net.merge(y)

    def steps(self):
        return super().steps() + [self.cached_attention] * 8

    def further_outputs(self):
        return self.presents


def random_sharding(draw, meshes=MESHES, cp_options=()):
    passes = []
    for axis in draw.choice(meshes):
        options = [f"ranks={draw.choice([2, 2, 3, 4] if not passes else [2, 3])}"]
        if not passes and draw.random() < 0.5:
            options.append(f"divide=v{draw.randrange(4)}:{draw.randrange(3)}")
        if axis == "cp" and draw.random() < 0.3:
            options.append("strategy=ulysses")
        if draw.random() < 0.4:
            options.append({"tp": "sequence", "cp": "balance"}[axis])
        if axis == "cp" and cp_options:
            options.append(draw.choice(cp_options))
        passes.append(f"{axis}-shard{{{' '.join(options)}}}")
    return ",".join(passes)
