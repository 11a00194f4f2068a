"""The `cut-ops` pass."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final, NamedTuple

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
    Axis,
    Factor,
    FactorMap,
    Layout,
    Role,
    Sum,
    axis_of,
    factors_in,
    factors_of,
    ranked,
)
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_shape, producer
from ...ir.traits import ShapeInType, is_repeatable
from ...ir.types import TensorType, dtype_of, tensor
from ..analysis.footprint import Sizes
from .draft import Bytes, Draft, StreamingStage
from .requests import merge_weights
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


@dataclass
class _Option:
    """One way to cut one op."""

    op: Op
    factors: FactorMap
    factor: Factor
    units: int = 0
    """The most equal parts that every factor on the way allows."""
    axes: dict[Op, int] = field(default_factory=dict[Op, int])
    """The axis along which each constant is cut."""

    @property
    def penalty(self) -> int:
        """Rows of a table are contiguous; adding partial sums changes the rounding."""
        if self.factor.role is Role.LOOKUP:
            return 0 if dtype_of(self.op.results[0]) in (DType.F32, DType.F16) else 2
        return 1 if self.factor.role is Role.PARALLEL else 4


def _leading(axis: Axis) -> Factor | None:
    if isinstance(axis, Sum):
        return None
    return next((factor for factor in factors_in(axis) if factor.size != 1), None)


def _axis_with(layout: Layout | None, factor: Factor) -> int | None:
    """The axis that holds `factor`, which must be its outermost."""
    axes = [i for i, axis in enumerate(layout or ()) if factor in factors_in(axis)]
    if not axes or layout is None:
        return None
    if len(axes) > 1 or _leading(layout[axes[0]]) is not factor:
        raise Declined("the pieces would not be consecutive along one axis")
    return axes[0]


def _common_divisor(size: Dim | None) -> int:
    if isinstance(size, PerRank):
        return math.gcd(*map(_common_divisor, size.values))
    if not isinstance(size, int):
        raise Declined(f"the size {size} is not static")
    return size


class _Cutter:
    def __init__(self, views: Mapping[Op, SSAValue], sizes: Sizes) -> None:
        self.views, self.sizes = views, sizes

    def sources(self, op: Op) -> Iterator[Op]:
        """The constants and views that feed an op."""
        for source in map(producer, dict.fromkeys(op.operands)):
            if source is not None and (source in self.views or isinstance(source, ConstantOp)):
                yield source
                yield from self.sources(source)

    def size(self, op: Op) -> int:
        return sum(map(self.sizes, op.results))

    def options(self, op: Op) -> Iterator[_Option]:
        factors = factors_of(op)
        if factors is None or not is_repeatable(op) or isinstance(op, MeshOp):
            return
        leading = (_leading(axis) for layout in factors.operands for axis in layout or ())
        for factor in filter(None, dict.fromkeys(leading)):
            adds_up = factors.is_matmul and factors.reduction == "sum" and len(op.results) == 1
            if (
                factor.role is Role.PARALLEL
                or (factor.role is Role.LOOKUP and op.kind == "Gather")
                or (factor.role is Role.REDUCED and adds_up)
            ):
                option = _Option(op, factors, factor)
                try:
                    self._probe(op, factors, factor, option)
                except Declined:
                    continue
                yield option

    def _probe(self, op: Op, factors: FactorMap, factor: Factor, option: _Option) -> None:
        option.units = math.gcd(option.units, _common_divisor(factor.size))
        places = [_axis_with(layout, factor) for layout in factors.results[: len(op.results)]]
        is_lost = factor.role is Role.PARALLEL and (None in places or len(places) < len(op.results))
        if is_lost or ((shape := op.get_trait(ShapeInType)) and len(op.operands) > shape.index):
            raise Declined("has results that are not divided as its operand is", op)
        for value, layout in zip(op.inputs, factors.operands, strict=False):
            if value is None or (axis := _axis_with(layout, factor)) is None:
                continue
            source = producer(value)
            if symbols(known_shape(value)[axis]):
                raise Declined("has an operand whose size is not static", op)
            if isinstance(source, ConstantOp):
                if option.axes.setdefault(source, axis) != axis:
                    raise Declined("would be cut along two axes", source)
            elif source is not None and source in self.views:
                self._probe(source, *self._through(source, axis), option)

    def _through(self, view: Op, axis: int) -> tuple[FactorMap, Factor]:
        factors = factors_of(view)
        layout = factors and len(view.results) == 1 and factors.results[0]
        factor = _leading(layout[axis]) if layout else None
        if factors is None or factor is None or factor.role is not Role.PARALLEL:
            raise Declined(f"needs the whole of axis {axis}", view)
        return factors, factor

    def cut(self, option: _Option, pieces: list[_Piece]) -> None:
        op, factors, factor = option.op, option.factors, option.factor
        builder = Builder(op)
        if factor.role is Role.LOOKUP:
            replace(op, [self._look_up(builder, op, pieces)])
        elif factor.role is Role.REDUCED:
            total = self._repeat(builder, op, factors, factor, pieces[0]).results[0]
            for piece in pieces[1:]:
                part = self._repeat(builder, op, factors, factor, piece).results[0]
                total = builder.op("Add", total, part)
            replace(op, [total])
        else:
            parts = [self._repeat(builder, op, factors, factor, piece).results for piece in pieces]
            joined = [
                builder.concat([part[index] for part in parts], _axis_with(layout, factor) or 0)
                for index, layout in enumerate(factors.results[: len(op.results)])
            ]
            replace(op, joined)

    def _repeat(
        self, builder: Builder, op: Op, factors: FactorMap, factor: Factor, piece: _Piece
    ) -> Op:
        inputs = op.inputs
        for index, (value, layout) in enumerate(zip(op.inputs, factors.operands, strict=False)):
            if index == factors.bias and factor.role is Role.REDUCED and piece.start:
                inputs[index] = None
            elif value is not None and (axis := _axis_with(layout, factor)) is not None:
                inputs[index] = self._take(builder, value, axis, piece)
        attributes = op.attrs
        for name, counted in factors.counts.items():
            if factor in factors_in(counted):
                start, stop = piece.of(op.attr(name))
                attributes[name] = stop - start
        types = [
            piece.type(value, _axis_with(layout, factor))
            for value, layout in zip(op.results, factors.results, strict=False)
        ]
        return builder.create(op.kind, inputs, attributes, types)

    def _take(self, builder: Builder, value: SSAValue, axis: int, piece: _Piece) -> SSAValue:
        source = producer(value)
        start, stop = piece.of(known_shape(value)[axis])
        if isinstance(source, ConstantOp):
            name = f"{name_of(value) or 'weight'}[{':,' * axis}{start}:{stop}]"
            return builder.constant(Take(source.weight, axis, ((start, stop),)), name=name)
        if source is not None and source in self.views:
            factors, factor = self._through(source, axis)
            return self._repeat(builder, source, factors, factor, piece).results[0]
        return builder.slice(value, axis, start, stop)

    def _look_up(self, builder: Builder, op: Op, pieces: list[_Piece]) -> SSAValue:
        """Each piece replaces the rows that it has. An index out of range still fails."""
        table, given = op.operands
        shape = ranked(table)
        axis, dtype = axis_of(op, op.attr("axis"), len(shape)), dtype_of(given)
        _, rows = _Piece(0, 1, 1).of(shape[axis])

        def against(kind: str, x: SSAValue, number: Dim) -> SSAValue:
            return builder.op(kind, x, builder.dims(number, dtype))

        wraps = builder.op(
            "And", against("Less", given, 0), against("GreaterOrEqual", given, -rows)
        )
        indices = builder.op("Where", wraps, against("Add", given, rows), given)
        trailing = list(range(axis + 1 - len(shape), 0))
        spread = builder.op("Unsqueeze", indices, trailing) if trailing else indices
        rows_so_far: SSAValue | None = None
        for piece in pieces:
            start, stop = piece.of(rows)
            local = against("Min", indices, stop - 1) if piece.stop < piece.units else indices
            if piece.start:
                local = against("Sub", against("Max", local, start), start)
            part = builder.op("Gather", self._take(builder, table, axis, piece), local, axis=axis)
            if rows_so_far is not None:
                part = builder.op("Where", against("Less", spread, start), rows_so_far, part)
            rows_so_far = part
        assert rows_so_far is not None
        return rows_so_far


@dataclass(frozen=True)
class CutOps(StreamingStage):
    """Cuts each op whose weights are too large into pieces, along a factor in the op table.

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
    cutter = _Cutter(find_views(graph), sizes)
    needs: dict[Op, int] = {}
    sharers: dict[Op, list[Op]] = {}
    for op in graph.ops:
        sources = [] if op in cutter.views else list(cutter.sources(op))
        if constants := [source for source in sources if isinstance(source, ConstantOp)]:
            needs[op] = sum(map(cutter.size, set(sources)))
            sharers.setdefault(max(constants, key=cutter.size), []).append(op)
    counts: dict[str, int] = {}
    for constant, ops in sharers.items():
        need = max(needs[op] for op in ops)
        if need <= limit or constant not in streamed:
            continue
        if not (chosen := _choose(cutter, constant, ops)):
            continue
        units = math.gcd(*(option.units for option in chosen))
        count = min(-(-need // limit), units, _MOST_PIECES)
        # The pieces' results exist beside the whole for a moment, which must be worth it.
        if need - need // count <= max(map(cutter.size, ops)):
            continue
        # Equal pieces let the runtime use its buffers again.
        count = next((n for n in range(count, 2 * count) if units % n == 0), count)
        pieces = [_Piece(units * i // count, units * (i + 1) // count, units) for i in range(count)]
        for option in chosen:
            counts[option.op.label] = count
            cutter.cut(option, pieces)
    if counts:
        remove_dead(graph)
        merge_weights(graph)
    return counts


def _choose(cutter: _Cutter, constant: Op, ops: list[Op]) -> list[_Option]:
    """For each op the option that cuts `constant` along one axis, the best that all allow."""
    by_axis: dict[int, dict[Op, _Option]] = {}
    for op in ops:
        for option in cutter.options(op):
            if constant in option.axes and option.units > 1:
                by_axis.setdefault(option.axes[constant], {}).setdefault(op, option)
    complete = [list(each.values()) for each in by_axis.values() if len(each) == len(ops)]

    def rank(options: list[_Option]) -> tuple[bool, int]:
        is_coarse = min(option.units for option in options) < 16
        return is_coarse, sum(option.penalty for option in options)

    return min(complete, key=rank) if complete else []
