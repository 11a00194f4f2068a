"""Keeps apart the sequences that a joint attention reads together, such as a text and an image.

A rank's parts of two sequences are no part of their concatenation, so joining them costs a gather
and so does cutting them apart again. Here each op on the joined sequence is repeated for each
piece instead. Only the keys and values are still joined, and those are gathered anyway.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...ir.builder import Builder
from ...ir.edit import erase, merge_duplicates, remove_dead, replace
from ...ir.factors import Axis, Factor, Role, Sum, axes_with, factors_of, size_of
from ...ir.op import Op
from ...ir.query import known_shape, producer, users
from ...ir.types import ValueType, dtype_of, stated_dims, tensor
from ..analysis.division import layout_at
from ..sharding.axis_facts import AxisFacts
from ..sharding.sequence import has_queries


class _Cutting(NamedTuple):
    """What a Slice or a Split does, if it cuts one axis and nothing else."""

    axis: int
    spans: list[tuple[Dim, Dim]]
    """Where each result starts and stops."""


def separate_streams(facts: AxisFacts) -> None:
    attentions = {op for op in facts.ops if has_queries(facts, op)}
    lengths = {known_shape(op.operands[0])[-2] for op in attentions}
    joins = [op for op in facts.graph.ops if _joins_streams(facts, op, lengths)]
    joins = [op for op in joins if not _drop_if_rejoining(op)]
    apart = {op for op in joins if not _stays_joined(op, attentions)}
    for op in facts.graph.ops if apart else ():
        for index, value in enumerate(op.inputs):
            if (join := producer(value)) is None or join not in apart:
                continue
            cutting = _cutting(op)
            is_cut = cutting and cutting.axis == _axis(join)
            if results := (
                _take_pieces(op, cutting, join) if cutting and is_cut else _repeat(op, index, join)
            ):
                made = (producer(y) for y in results if y not in join.operands)
                apart.update(filter(None, made))
                replace(op, results)
                break
    if apart:
        merge_duplicates(facts.graph.block)
        remove_dead(facts.graph)


def _axis(join: Op) -> int:
    return join.attr("axis") % len(known_shape(join.results[0]))


def _sizes(join: Op) -> list[Dim]:
    return [known_shape(piece)[_axis(join)] or 0 for piece in join.operands]


def _joins_streams(facts: AxisFacts, op: Op, lengths: set[Dim | None]) -> bool:
    """Whether the op makes the sequence of some attention from activations that can be divided."""
    if op.kind != "Concat" or not facts.projected.issuperset(op.operands):
        return False
    if facts.factors(op) is None or _axis(op) == len(shape := known_shape(op.results[0])) - 1:
        return False
    is_short = (isinstance(size, int) and size < facts.ranks for size in _sizes(op))
    return shape[_axis(op)] in lengths and not any(is_short)


def _cutting(op: Op | None) -> _Cutting | None:
    if op is None or op.kind not in ("Slice", "Split") or not (factors := factors_of(op)):
        return None
    source, first = layout_at(factors.operands, 0) or (), factors.results[0] or ()
    axes = [index for index, axis in enumerate(source) if axis is not first[index]]
    if len(axes) != 1 or not isinstance(whole := source[axes[0]], Sum) or size_of(whole) is None:
        return None
    edges = [0, *accumulate(size_of(segment) or 0 for segment in whole.segments)]
    places = (whole.segments.index((layout or ())[axes[0]]) for layout in factors.results)
    return _Cutting(axes[0], [(edges[place], edges[place + 1]) for place in places])


def _drop_if_rejoining(join: Op) -> bool:
    """Remove a Concat of all the pieces of one value, in their order."""
    sources, edges = set[SSAValue](), [0, *accumulate(_sizes(join))]
    for index, piece in enumerate(join.operands):
        if (op := producer(piece)) is None or (cutting := _cutting(op)) is None:
            return False
        span = cutting.spans[op.results.index(piece)]
        if (cutting.axis, span) != (_axis(join), (edges[index], edges[index + 1])):
            return False
        sources.add(op.operands[0])
    if len(sources) != 1 or (source := sources.pop()).type != join.results[0].type:
        return False
    pieces = {op for op in map(producer, join.operands) if op is not None}
    replace(join, [source])
    for op in pieces:
        if not any(result.first_use for result in op.results):
            erase(op)
    return True


def _stays_joined(join: Op, attentions: set[Op]) -> bool:
    """Whether the sequence passes more attentions than cuts, as single-stream blocks make it."""
    length = known_shape(join.results[0])[_axis(join)]
    seen, cut, todo = {join}, set[SSAValue](), [join]
    while todo:
        for value in (value for value in todo.pop().results if length in stated_dims(value)):
            for op in set(users(value)) - seen:
                seen.add(op)
                todo.append(op)
                if op.kind in ("Slice", "Split") and length not in stated_dims(op.results[0]):
                    cut.add(value)
    return len(seen & attentions) > len(cut)


def _take_pieces(op: Op, cutting: _Cutting, join: Op) -> list[SSAValue] | None:
    """The results of a cut that falls between the pieces."""
    edges = [0, *accumulate(_sizes(join))]
    if not all(a in edges and b in edges and a != b for a, b in cutting.spans):
        return None
    runs = (join.operands[edges.index(a) : edges.index(b)] for a, b in cutting.spans)
    return [Builder(op).concat(run, cutting.axis) for run in runs]


def _repeat(op: Op, index: int, join: Op) -> list[SSAValue] | None:
    """The results of an op that treats each position alone, joined from one op for each piece."""
    factors = factors_of(op)
    # The second operand of a product of activations is keys or values.
    if factors is None or (index and (factors.is_matmul or op.kind == "Attention")):
        return None
    layout = layout_at(factors.operands, index)
    factor = _only_factor(layout[_axis(join)]) if layout else None
    if factor is None or factor.role is not Role.PARALLEL:
        return None
    layouts = [layout_at(factors.operands, i) for i in range(len(op.inputs))]
    layouts += [layout_at(factors.results, i) for i in range(len(op.results))]
    places = [axes_with(layout, factor) for layout in layouts]
    for layout, axes in zip(layouts, places, strict=True):
        if axes[1:] or (layout and axes and _only_factor(layout[axes[0]]) is not factor):
            return None
    reads, gives = places[: len(op.inputs)], places[len(op.inputs) :]
    if not all(gives):
        return None
    builder, sizes = Builder(op), _sizes(join)
    inputs = [
        _pieces(builder, value, axes[0], sizes) if value and axes else [value] * len(sizes)
        for value, axes in zip(op.inputs, reads, strict=True)
    ]
    repeats: list[Sequence[SSAValue]] = []
    for size, operands in zip(sizes, zip(*inputs, strict=True), strict=True):
        types = [_resized(y, axis, size) for y, [axis] in zip(op.results, gives, strict=True)]
        repeats.append(builder.create(op.kind, operands, op.attrs, types).results)
    columns = zip(zip(*repeats, strict=True), gives, strict=True)
    return [builder.concat(pieces, axis) for pieces, [axis] in columns]


def _only_factor(axis: Axis) -> Factor | None:
    only = axis[0] if isinstance(axis, tuple) and len(axis) == 1 else axis
    return only if isinstance(only, Factor) else None


def _pieces(builder: Builder, value: SSAValue, axis: int, sizes: list[Dim]) -> Sequence[SSAValue]:
    join = producer(value, "Concat")
    if join is not None and (_axis(join), _sizes(join)) == (axis, sizes):
        return join.operands
    return builder.split(value, axis, sizes)


def _resized(value: SSAValue, axis: int, size: Dim) -> ValueType:
    shape = known_shape(value)
    return tensor(dtype_of(value), (*shape[:axis], size, *shape[axis + 1 :]))
