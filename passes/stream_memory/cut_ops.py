"""The `cut-ops` pass."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Final, NamedTuple, cast

from xdsl.ir import SSAValue

from ...base.dims import Dim, PerRank, exact_div, symbols
from ...base.dtypes import DType
from ...base.weights.views import Take
from ...dialects.collective.ops import MeshOp
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.declined import Declined
from ...ir.edit import remove_dead, replace
from ...ir.factors import (
    Factor,
    FactorMap,
    Layout,
    Role,
    axes_with,
    factors_in,
    factors_of,
    locate,
    outermost,
)
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_shape, producer, weight_of
from ...ir.traits import ShapeInType, is_repeatable
from ...ir.types import TensorType, dtype_of, tensor
from ..analysis.sizes import Sizes
from .draft import Bytes, Draft, StreamingStage, merge_weights
from .tensors import persistent_tensors
from .views import find_views

_MOST_PIECES: Final = 256


class _Piece(NamedTuple):
    """Units `start` to `stop` of a dim that has `units` equal ones."""

    start: int
    stop: int
    units: int

    def of(self, size: Dim | None) -> tuple[Dim, Dim]:
        unit = None if size is None else exact_div(size, self.units)
        assert unit is not None
        return unit * self.start, unit * self.stop

    def type(self, value: SSAValue, axis: int | None) -> TensorType:
        shape = list(known_shape(value))
        if axis is not None:
            start, stop = self.of(shape[axis])
            shape[axis] = stop - start
        return tensor(dtype_of(value), shape)


class _Option:
    """One way to cut an op and the views that feed it. Making it raises `Declined` if it fails."""

    def __init__(self, op: Op, factors: FactorMap, factor: Factor, views: Container[Op]) -> None:
        self.op, self.factors, self.factor = op, factors, factor
        self.units = _common_divisor(factor.size)
        """The most equal parts that every factor on the way allows."""
        self.constants: dict[Op, int] = {}
        """The axis along which each constant is cut."""
        self.views: dict[int, _Option] = {}
        """How each operand that is a view is cut."""
        self.operand_axes = self._axes(op.inputs, factors.operands)
        self.result_axes = self._axes(op.results, factors.results)
        is_lost = factor.role is Role.PARALLEL and len(self.result_axes) < len(op.results)
        if is_lost or ((shape := op.get_trait(ShapeInType)) and len(op.operands) > shape.index):
            raise Declined("has results that are not divided as its operand is", op)
        for index, axis in self.operand_axes.items():
            source = producer(value := cast("SSAValue", op.inputs[index]))
            if symbols(known_shape(value)[axis]):
                raise Declined("has an operand whose size is not static", op)
            if isinstance(source, ConstantOp):
                self._add_constants({source: axis})
            elif source is not None and source in views:
                view = self.views[index] = _through(source, axis, views)
                self.units = math.gcd(self.units, view.units)
                self._add_constants(view.constants)

    def _axes(self, values: Sequence[object], layouts: Sequence[Layout | None]) -> dict[int, int]:
        axes: dict[int, int] = {}
        for index, (value, layout) in enumerate(zip(values, layouts, strict=False)):
            if value is not None and axes_with(layout, self.factor):
                if (axis := locate(layout, self.factor)) is None:
                    raise Declined("would have pieces that are not consecutive", self.op)
                axes[index] = axis
        return axes

    def _add_constants(self, axes: Mapping[Op, int]) -> None:
        if any(self.constants.setdefault(op, axis) != axis for op, axis in axes.items()):
            raise Declined("would cut one constant along two axes", self.op)

    @property
    def penalty(self) -> int:
        """Rows of a table are contiguous; adding partial sums changes the rounding."""
        if self.factor.role is Role.LOOKUP:
            return 0 if dtype_of(self.op.results[0]) in (DType.F32, DType.F16) else 2
        return 1 if self.factor.role is Role.PARALLEL else 4

    def cut(self, pieces: list[_Piece]) -> None:
        op, builder = self.op, Builder(self.op)
        parts = (self._repeat(builder, piece) for piece in pieces)
        if self.factor.role is Role.LOOKUP:
            replace(op, [self._look_up(builder, pieces)])
        elif self.factor.role is Role.REDUCED:
            replace(op, [reduce(partial(builder.op, "Add"), (results[0] for results in parts))])
        else:
            columns = list(zip(*parts, strict=True))
            replace(op, [builder.concat(columns[i], axis) for i, axis in self.result_axes.items()])

    def _repeat(self, builder: Builder, piece: _Piece) -> Sequence[SSAValue]:
        """Build the op for one piece, and return its results."""
        op, factors, inputs, attributes = self.op, self.factors, self.op.inputs, self.op.attrs
        for index in self.operand_axes:
            inputs[index] = self._take(builder, index, piece)
        if self.factor.role is Role.REDUCED and piece.start:
            inputs = [None if index == factors.bias else v for index, v in enumerate(inputs)]
        for name, counted in factors.counts.items():
            if self.factor in factors_in(counted):
                start, stop = piece.of(op.attr(name))
                attributes[name] = stop - start
        types = [piece.type(value, self.result_axes.get(value.index)) for value in op.results]
        return builder.create(op.kind, inputs, attributes, types).results

    def _take(self, builder: Builder, index: int, piece: _Piece) -> SSAValue:
        if index in self.views:
            return self.views[index]._repeat(builder, piece)[0]
        value, axis = cast("SSAValue", self.op.inputs[index]), self.operand_axes[index]
        start, stop = piece.of(known_shape(value)[axis])
        if (weight := weight_of(value)) is None:
            return builder.slice(value, axis, start, stop)
        name = f"{name_of(value) or 'weight'}[{':,' * axis}{start}:{stop}]"
        return builder.constant(Take(weight, axis, ((start, stop),)), name=name)

    def _look_up(self, builder: Builder, pieces: list[_Piece]) -> SSAValue:
        """Each piece replaces the rows that it has. An index out of range still fails."""
        (table, given), axis = self.op.operands, self.operand_axes[0]
        shape, dtype = known_shape(table), dtype_of(given)
        _, count = pieces[-1].of(shape[axis])

        def against(kind: str, x: SSAValue, number: Dim) -> SSAValue:
            return builder.op(kind, x, builder.dims(number, dtype))

        bounds = against("Less", given, 0), against("GreaterOrEqual", given, -count)
        wraps = builder.op("And", *bounds)
        indices = builder.op("Where", wraps, against("Add", given, count), given)
        trailing = list(range(axis + 1 - len(shape), 0))
        spread = builder.op("Unsqueeze", indices, trailing) if trailing else indices
        rows: SSAValue | None = None
        for piece in pieces:
            start, stop = piece.of(count)
            local = against("Min", indices, stop - 1) if piece.stop < piece.units else indices
            if piece.start:
                local = against("Sub", against("Max", local, start), start)
            part = builder.op("Gather", self._take(builder, 0, piece), local, axis=axis)
            rows = builder.op("Where", against("Less", spread, start), rows, part) if rows else part
        assert rows is not None
        return rows


def _common_divisor(size: Dim | None) -> int:
    if isinstance(size, PerRank):
        return math.gcd(*map(_common_divisor, size.values))
    if not isinstance(size, int):
        raise Declined(f"the size {size} is not static")
    return size


def _through(view: Op, axis: int, views: Container[Op]) -> _Option:
    factors = factors_of(view)
    layout = factors and len(view.results) == 1 and factors.results[0]
    factor = outermost(layout[axis]) if layout else None
    if factors is None or factor is None or factor.role is not Role.PARALLEL:
        raise Declined(f"needs the whole of axis {axis}", view)
    return _Option(view, factors, factor, views)


def _options(op: Op, views: Container[Op]) -> Iterator[_Option]:
    factors = factors_of(op)
    if factors is None or not is_repeatable(op) or isinstance(op, MeshOp):
        return
    adds_up = factors.is_matmul and factors.reduction == "sum" and len(op.results) == 1
    allowed = {Role.PARALLEL: True, Role.LOOKUP: op.kind == "Gather", Role.REDUCED: adds_up}
    for factor in dict.fromkeys(outermost(a) for layout in factors.operands for a in layout or ()):
        if factor is not None and allowed.get(factor.role):
            with suppress(Declined):
                yield _Option(op, factors, factor, views)


def _sources(op: Op, views: Container[Op]) -> Iterator[Op]:
    """The constants and views that feed an op."""
    for source in map(producer, dict.fromkeys(op.operands)):
        if source is not None and (source in views or isinstance(source, ConstantOp)):
            yield source
            yield from _sources(source, views)


@dataclass(frozen=True)
class CutOps(StreamingStage):
    """Cuts each op whose weights are too large into pieces, along a factor in the op table.

    A matmul is cut by columns and a table by rows, never within a quantization block. Only where
    readers disagree on the axis is a contraction cut, which changes the order of its sum.

    The cut is pulled back through transposes and dequantization to the constants, which become
    lazy views. Every op that reads a constant is cut alike, so tied weights share their pieces.

    largest: the most bytes that an op's weights and their views may take. Without it none is cut.
    """

    name = "cut-ops"

    largest: Bytes | None = None

    def edit(self, draft: Draft) -> None:
        if self.largest is None:
            return
        known = {tensor.value: tensor for tensor in draft.tensors}
        wholes = {tensor.op.attr("value"): tensor for tensor in draft.tensors}
        streamed = {t.op for t in draft.tensors if t.location.storage != "on-chip"}
        draft.cuts = _cut_oversized(draft.graph, streamed, draft.sizes, max(self.largest, 1))
        draft.tensors = [known.get(t.value, t) for t in persistent_tensors(draft.graph)]
        for piece in draft.tensors:
            if piece.value not in known and (whole := wholes.get(piece.op.attr("value").source)):
                piece.location = whole.location
                draft.annotations.carry(whole.value, piece.value)


def _cut_oversized(graph: GraphOp, streamed: set[Op], sizes: Sizes, limit: int) -> dict[str, int]:
    """Cut each op whose streamed weights, with their views, exceed `limit`. Count the pieces."""

    def size(op: Op) -> int:
        return sum(map(sizes, op.results))

    views, needs = find_views(graph), dict[Op, int]()
    sharers: dict[Op, list[Op]] = {}
    for op in graph.ops:
        sources = [] if op in views else list(_sources(op, views))
        if constants := [source for source in sources if isinstance(source, ConstantOp)]:
            needs[op] = sum(map(size, set(sources)))
            sharers.setdefault(max(constants, key=size), []).append(op)
    counts: dict[str, int] = {}
    for constant, ops in sharers.items():
        need = max(needs[op] for op in ops)
        if need <= limit or constant not in streamed:
            continue
        if not (chosen := _choose(constant, ops, views)):
            continue
        units = math.gcd(*(option.units for option in chosen))
        count = min(-(-need // limit), units, _MOST_PIECES)
        # The pieces' results exist beside the whole for a moment, which must be worth it.
        if need - need // count <= max(map(size, ops)):
            continue
        # Equal pieces let the runtime use its buffers again.
        count = next((n for n in range(count, 2 * count) if units % n == 0), count)
        pieces = [_Piece(units * i // count, units * (i + 1) // count, units) for i in range(count)]
        for option in chosen:
            counts[option.op.label] = count
            option.cut(pieces)
    if counts:
        remove_dead(graph)
        merge_weights(graph)
    return counts


def _choose(constant: Op, ops: list[Op], views: Container[Op]) -> list[_Option]:
    """For each op the option that cuts `constant` along one axis, the best that all allow."""
    by_axis: dict[int, dict[Op, _Option]] = {}
    for op in ops:
        for option in _options(op, views):
            if constant in option.constants and option.units > 1:
                by_axis.setdefault(option.constants[constant], {}).setdefault(op, option)
    complete = [list(each.values()) for each in by_axis.values() if len(each) == len(ops)]

    def rank(options: list[_Option]) -> tuple[bool, int]:
        is_coarse = min(option.units for option in options) < 16
        return is_coarse, sum(option.penalty for option in options)

    return min(complete, key=rank) if complete else []
