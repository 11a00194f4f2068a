"""Random graphs of splits, concats and ops on the pieces."""

import random

from meshwright.base.dtypes import DType
from meshwright.ir.types import shape_of

from .blocks import Net


class Pieces:
    """Grows rows of sibling values, mostly treating siblings alike, and sometimes not quite."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        shape = [self.random.choice([2, 4, 6]) for _ in range(self.random.choice([2, 2, 3]))]
        self.g = Net(x=shape, y=shape)
        self.rows = [[self.g.x], [self.g.y]]
        steps = [self.split, self.split, self.concat, self.unary, self.with_constant]
        steps += [self.with_row, self.matmul, self.along_axis, self.layout, self.rounded]
        self.rows.append(self.split(self.rows[0]))
        for _ in range(self.random.randint(3, 10)):
            row = self.rows[-1] if self.often() else self.random.choice(self.rows)
            self.rows.append(self.random.choice(steps)(self.disturbed(row)))

    def text(self):
        others = [value for row in self.rows[2:-1] for value in row if not self.often()]
        return self.g.text(*self.rows[-1], *others[:3])

    def often(self):
        return self.random.random() < 0.88

    def disturbed(self, row):
        return row if self.often() else self.random.choices(row, k=len(row))

    def axis(self, row):
        rank = len(shape_of(row[0]))
        return self.random.randrange(-rank, rank)

    def sizes(self, total):
        cuts = sorted(self.random.randint(0, total) for _ in range(self.random.randint(1, 3)))
        return [b - a for a, b in zip([0, *cuts], [*cuts, total], strict=True)]

    def split(self, row):
        axis, as_slices, chosen = self.axis(row), not self.often(), {}
        pieces = []
        for value in row[:4]:
            total = shape_of(value)[axis]
            if total not in chosen or not self.often():
                chosen[total] = self.sizes(total)
            ends = [sum(chosen[total][:i]) for i in range(len(chosen[total]) + 1)]
            slices = (self.g.slice(value, axis, *ends[i : i + 2]) for i in range(len(ends) - 1))
            pieces.append(list(slices) if as_slices else self.g.split(value, axis, chosen[total]))
        if len(row) == 1 or self.random.random() < 0.3:
            return [piece for own in pieces for piece in own]
        self.rows.append([own[0] for own in pieces])
        return [own[-1] for own in pieces]

    def concat(self, row):
        shapes = [shape_of(value) for value in row]
        rank = len(shapes[0])
        axes = [a for a in range(rank) if len({s[:a] + s[a + 1 :] for s in shapes}) == 1]
        if not axes:
            return row
        axis, cut = self.random.choice(axes), self.random.randint(1, len(row))
        return [self.g.concat([self.g.concat(row[:cut], axis), *row[cut:]], axis)]

    def unary(self, row):
        kind = self.random.choice(["Tanh", "Sigmoid", "Neg", "Relu", "LeakyRelu"])
        alphas = [None if kind != "LeakyRelu" else 0.1 if self.often() else 0.5 for _ in row]
        return [self.g.op(kind, v, alpha=alpha) for v, alpha in zip(row, alphas, strict=True)]

    def with_constant(self, row):
        kind, order = self.random.choice(["Add", "Mul", "Sub"]), self.random.choice([1, -1])
        columns = zip(*map(shape_of, row), strict=True)
        shape = [c[0] if len(set(c)) == 1 and self.random.random() < 0.5 else 1 for c in columns]
        shape = shape[self.random.randint(0, len(shape)) :]
        shared = self.g.weight(*shape)
        constants = [shared if self.often() else self.g.weight(*shape) for _ in row]
        return [self.g.op(kind, *pair[::order]) for pair in zip(row, constants, strict=True)]

    def with_row(self, row):
        shapes = [*map(shape_of, row)]
        alike = [other for other in self.rows if [*map(shape_of, other)] == shapes] or [row]
        kind, other = self.random.choice(["Mul", "Sub", "SwiGLU"]), self.random.choice(alike)
        return [self.g.op(kind, *pair) for pair in zip(row, other, strict=True)]

    def matmul(self, row):
        if any(shape_of(value)[-1] == 0 for value in row):
            return row
        shared, own, bias = {}, self.random.random() < 0.7, self.random.random() < 0.5
        products = []
        for value in row:
            depth = shape_of(value)[-1]
            weight = self.g.weight(depth, 4)
            y = self.g.op("MatMul", value, weight if own else shared.setdefault(depth, weight))
            products.append(self.g.op("Add", y, self.g.weight(4)) if bias else y)
        return products

    def along_axis(self, row):
        axis = self.axis(row)
        if any(0 in shape_of(value) for value in row):
            return row
        if self.random.random() < 0.5:
            return [self.g.op("Softmax", value, axis=axis) for value in row]
        return [self.g.op("ReduceMax", value, [axis]) for value in row]

    def layout(self, row):
        rank = len(shape_of(row[0]))
        perm = self.random.sample(range(rank), rank)
        if self.random.random() < 0.5:
            return [self.g.transpose(value, perm) for value in row]
        return [self.g.reshape(value, [shape_of(value)[i] for i in perm]) for value in row]

    def rounded(self, row):
        g = self.g
        if self.random.random() < 0.5:
            return [g.cast(g.cast(value, DType.F64), DType.F32) for value in row]
        scales = [g.number(0.03 if self.often() else 0.05) for _ in row]
        return [
            g.op("quant.dequantize", g.op("quant.quantize", value, scale, to=DType.I8), scale)
            for value, scale in zip(row, scales, strict=True)
        ]
