"""Builds the ops of all experts in a loop as one op each, with the experts on a new first axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, TypeAlias

from xdsl.ir import SSAValue

from ...dialects.tensor.factors.layout import permutation
from ...dialects.tensor.routing import REGROUPINGS
from ...dialects.tensor.stacking import source_of_items, stack
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.declined import Declined
from ...ir.op import Op
from ...ir.query import ints_of, known_dims, origin_of, producer
from ...ir.traits import Elementwise, is_repeatable
from ...ir.types import dtype_of, tensor
from .trial import is_stored, weight_index

Values: TypeAlias = tuple[SSAValue, ...]

_DEPTH: Final = 64
_WITH_AXIS: Final = ("Concat", "LayerNormalization", "RMSNormalization", "Softmax", "Split")
_AXES_OPERAND: Final = {"Slice": 3} | {f"Reduce{how}": 1 for how in ("Max", "Mean", "Min", "Sum")}


def _alike(values: Sequence[SSAValue]) -> list[Op] | None:
    """The ops that give the values, if they differ in their operands only."""
    ops = [op for value in values if (op := producer(value)) is not None]
    forms = {
        (
            op.kind,
            op.results.index(value),
            *op.attributes.items(),
            *(v and v.type for v in op.inputs),
        )
        for op, value in zip(ops, values, strict=False)
        if len(ops) == len(values)
    }
    is_one = len(forms) == 1 and len({value.type for value in values}) == 1
    return ops if is_one and is_repeatable(ops[0]) else None


def are_experts(values: Sequence[SSAValue], depth: int = 8) -> bool:
    """Whether the values come, by ops that are alike, from matmuls by different weights."""
    if len(set(values[:2])) < 2 or not depth or (ops := _alike(values[:2])) is None:
        return False
    if (index := weight_index(ops[0])) is not None:
        return ops[0].operands[index] is not ops[1].operands[index]
    pairs = zip(ops[0].operands, ops[1].operands, strict=True)
    return any(are_experts(pair, depth - 1) for pair in pairs)


class Batcher:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self._made: dict[Values, SSAValue | None] = {}
        self._concats: dict[Op, SSAValue] = {}

    def batched(self, values: Sequence[SSAValue]) -> SSAValue:
        """The values as one tensor, `[len(values), ...]`."""
        if len({value.type for value in values}) != 1:
            raise Declined("the experts differ in shape")
        found = self._batch(tuple(values), _DEPTH)
        if found is None:
            raise Declined("the experts are all the same")
        return found

    def for_concat(self, op: Op) -> SSAValue:
        """The result of a Concat of one item for each expert."""
        if op not in self._concats:
            shape, whole = known_dims(op.results[0]), self.batched(op.operands)
            axis = op.attr("axis") % len(shape)
            if producer(origin_of(whole, *REGROUPINGS), "Concat"):
                raise Declined("the items are not computed alike")
            self._concats[op] = self.b.reshape(self.b.move(whole, 0, axis), shape)
        return self._concats[op]

    def _batch(self, values: Values, depth: int) -> SSAValue | None:
        """None if the values are all the same."""
        if len(set(values)) == 1:
            return None
        if values not in self._made:
            ops = _alike(values) if depth else None
            if ops is not None and isinstance(ops[0], ConstantOp):
                made = None
            elif all(map(is_stored, values)):
                made = stack(self.b, values)
            elif (made := self._items_of_one(values)) is None:
                made = stack(self.b, values) if ops is None else self._of_ops(ops, values, depth)
            self._made[values] = made
        return self._made[values]

    def _items_of_one(self, values: Values) -> SSAValue | None:
        """The tensor whose items along some axis the values are, in order."""
        if (found := source_of_items(values)) is None:
            return None
        source, axis = found
        return self.b.reshape(self.b.move(source, axis, 0), [len(values), *known_dims(values[0])])

    def _of_ops(self, ops: list[Op], values: Values, depth: int) -> SSAValue | None:
        b, op = self.b, ops[0]
        columns = zip(*(each.operands for each in ops), strict=True)
        batched = [self._batch(column, depth - 1) for column in columns]
        if all(each is None for each in batched):
            return None
        shape = (len(ops), *known_dims(values[0]))
        if op.kind in ("MatMul", "Gemm"):
            return self._product(op, batched) or stack(b, values)
        first, index = batched[0], _AXES_OPERAND.get(op.kind)
        is_norm = op.kind.endswith("Normalization")
        if op.has_trait(Elementwise) or (is_norm and first is not None):
            pairs = zip(op.operands, batched, strict=True)
            padded = iter(
                [old if new is None else _padded(b, new, len(shape)) for old, new in pairs]
            )
            inputs = [value and next(padded) for value in op.inputs]
        elif op.kind == "Concat" and None not in batched:
            inputs = batched
        elif first is None or any(batched[1:]):
            return stack(b, values)
        elif op.kind in REGROUPINGS:
            return b.reshape(first, shape)
        elif op.kind == "Expand":
            return b.expand(_padded(b, first, len(shape)), shape)
        elif op.kind == "Transpose":
            return b.transpose(first, [0, *(axis + 1 for axis in permutation(op))])
        elif op.kind in (*_WITH_AXIS, "Gather") and op.kind != "Concat":
            inputs = [first, *op.inputs[1:]]
        elif index is not None and (axes := ints_of(op.input(index))):
            inputs = [first, *op.inputs[1:]]
            inputs[index] = b.like([axis + (axis >= 0) for axis in axes], op.operands[index])
        else:
            return stack(b, values)
        attributes = op.attrs
        if op.kind in (*_WITH_AXIS, "Gather"):
            attributes["axis"] = op.attr("axis") + (op.attr("axis") >= 0)
        types = [tensor(dtype_of(each), (len(ops), *known_dims(each))) for each in op.results]
        copy = Builder(b.where, op.location).create(op.kind, inputs, attributes, types)
        return copy.results[op.results.index(values[0])]

    def _product(self, op: Op, batched: list[SSAValue | None]) -> SSAValue | None:
        b, ranks = Builder(self.b.where, op.location), [len(known_dims(v)) for v in op.operands]
        rank = max(ranks[:2]) + 1
        if min(ranks[:2]) < 2:
            return None
        pairs = zip(op.operands, batched, strict=True)
        sides = [old if new is None else _padded(b, new, rank) for old, new in pairs]
        for index, flag in enumerate(("transA", "transB")):
            if op.attr(flag):
                sides[index] = b.move(sides[index], -1, len(known_dims(sides[index])) - 2)
        y = b.times(b.op("MatMul", *sides[:2]), op.attr("alpha", 1))
        return b.op("Add", y, b.times(sides[2], op.attr("beta"))) if sides[2:] else y


def _padded(b: Builder, x: SSAValue, rank: int) -> SSAValue:
    """A batch, with dims of 1 that keep its first axis first when it is broadcast."""
    count, *item = known_dims(x)
    return b.reshape(x, [count, *[1] * (rank - 1 - len(item)), *item])
