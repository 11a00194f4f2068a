"""Stacks the operands of several ops along a new first axis, and takes such a stack apart.

Constants become lazy views. Dequantize, Transpose and Cast are applied to the stack of their
operands, so a quantized weight stays quantized.
"""

from __future__ import annotations

from collections.abc import Sequence
from os.path import commonprefix
from typing import Final, cast

from xdsl.ir import OpResult, SSAValue

from ...base.dims import Dim, Shape, estimate
from ...base.weights import Weight, views
from ...ir.builder import Builder
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import ints_of, known_shape, origin_of, producer, weight_of
from ...ir.types import shape_of, stated_dims
from .factors.indexing import slice_spans
from .factors.layout import permutation

_WRAPPERS: Final = ("quant.dequantize", "Transpose", "Cast")
_SCATTERED: Final = "quant.dequantize_groups"


def stored_source(value: SSAValue) -> SSAValue:
    """The value that holds the data which `value` dequantizes, transposes or casts."""
    return origin_of(value, *_WRAPPERS, _SCATTERED)


def dequantize_of(value: SSAValue) -> Op | None:
    """The dequantize that gives `value`, perhaps through transposes and casts."""
    return producer(origin_of(value, "Transpose", "Cast"), "quant.dequantize", _SCATTERED)


def _reshaped(weight: Weight, shape: Shape) -> Weight:
    return views.reshaped(weight, cast("tuple[Dim, ...]", shape))


def stack(builder: Builder, values: Sequence[SSAValue], shape: Shape | None = None) -> SSAValue:
    """`values`, which have one type, as a tensor `[len(values), *shape]`."""
    shape = known_shape(values[0]) if shape is None else shape
    weights = [weight for weight in map(weight_of, values) if weight is not None]
    if len(weights) == len(values):
        joined = views.Concat(tuple(_reshaped(weight, (1, *shape)) for weight in weights), 0)
        stem = commonprefix([name_of(value) or "" for value in values]).rstrip("._/")  # noqa: RUF071
        return builder.constant(joined, name=stem and f"{stem}.stacked")
    stacked = _picked_from(values) or _stack_operands(builder, values)
    if stacked is not None:
        return builder.reshape(stacked, (len(values), *shape))
    return builder.concat([builder.reshape(value, (1, *shape)) for value in values], 0)


def _picked_from(values: Sequence[SSAValue]) -> SSAValue | None:
    """The tensor whose items along its first axis `values` are, however they are reshaped."""
    found = source_of_items([origin_of(value, "Reshape", "Squeeze") for value in values])
    return found[0] if found and found[1] == 0 else None


def source_of_items(values: Sequence[SSAValue]) -> tuple[SSAValue, int] | None:
    """The tensor and the axis along which `values` are all of its items, in order."""
    [found, *others] = {_source_of_item(value, index) for index, value in enumerate(values)}
    is_all = found and not others and known_shape(found[0])[found[1]] == len(values)
    return found if is_all else None


def _source_of_item(value: SSAValue, index: int) -> tuple[SSAValue, int] | None:
    op = producer(value, "Gather", "Slice", "Split")
    if op is None or not (shape := shape_of(source := op.operands[0])):
        return None
    if op.kind == "Slice":
        spans = (slice_spans(op) or {}).items()
        cuts = [(a, s.start, s.length) for a, s in spans if (s.length, s.step) != (shape[a], 1)]
        return (source, cuts[0][0]) if [cut[1:] for cut in cuts] == [(index, 1)] else None
    axis: int = op.attr("axis") % len(shape)
    if op.kind == "Gather":
        return (source, axis) if ints_of(op.operands[1]) == (index,) else None
    is_item = len(op.results) == shape[axis] and stated_dims(value)[axis : axis + 1] == (1,)
    return (source, axis) if is_item and cast("OpResult", value).index == index else None


def _stack_operands(builder: Builder, values: Sequence[SSAValue]) -> SSAValue | None:
    ops = [op for value in values if (op := producer(value, *_WRAPPERS))]
    forms = {(op.kind, *op.attrs.items(), *(v.type for v in op.operands)) for op in ops}
    if len(ops) != len(values) or len(forms) != 1:
        return None
    first = ops[0]
    if any(shape_of(value) is None or None in known_shape(value) for value in first.operands):
        return None
    data, attributes = stack(builder, [op.operands[0] for op in ops]), first.attrs
    if first.kind == "Transpose":
        return builder.transpose(data, [0, *(axis + 1 for axis in permutation(first))])
    parameters = [
        stack(builder, [op.operands[index] for op in ops], _full_rank(first, index))
        for index in range(1, len(first.operands))
    ]
    if first.kind == "quant.dequantize":
        axis = first.attr("block") and first.attr("axis") % len(known_shape(values[0])) + 1
        attributes["axis"] = axis
    return builder.op(first.kind, data, *parameters, **attributes)


def _full_rank(dequantize: Op, index: int) -> Shape:
    """The shape of a scale or zero point, with a dim for each dim of the data."""
    rank, shape = len(known_shape(dequantize.operands[0])), known_shape(dequantize.operands[index])
    axis = dequantize.attr("axis")
    if axis is None or dequantize.attr("block") or not shape:
        return (*[1] * (rank - len(shape)), *shape)
    return tuple(shape[0] if each == axis % rank else 1 for each in range(rank))


def unstack(builder: Builder, value: SSAValue, index: Dim, shape: Shape | None = None) -> SSAValue:
    """Item `index` of a stack, in the form that it had before `stack`. Ranks may differ in it."""
    if (weight := weight_of(value)) is not None:
        sizes = weight.shape[1:] if shape is None else shape
        name = name_of(value) and f"{name_of(value)}.{estimate(index)}"
        return builder.constant(_reshaped(_item(weight, index), sizes), name=name)
    op = producer(value)
    is_ranked = op and None not in map(shape_of, (*op.operands, value))
    item = _unstack_operands(builder, op, index) if op and is_ranked else None
    if item is None:
        item = builder.op("Gather", value, builder.dims(index), axis=0)
    return (
        item if shape is None or shape == known_shape(value)[1:] else builder.reshape(item, shape)
    )


def _item(weight: Weight, index: Dim) -> Weight:
    stacked = isinstance(weight, views.Concat) and weight.axis == 0
    sources = cast("views.Concat", weight).sources if stacked else ()
    if isinstance(index, int) and sources and all(source.shape[0] == 1 for source in sources):
        return sources[index]
    return views.Take(weight, 0, ((index, index + 1),))


def _unstack_operands(builder: Builder, op: Op, index: Dim) -> SSAValue | None:
    rank = len(known_shape(op.results[0]))
    if op.kind == "Concat" and op.attr("axis") % rank == 0 and isinstance(index, int):
        if any(known_shape(value)[:1] != (1,) for value in op.operands):
            return None
        item, shape = op.operands[index], known_shape(op.results[0])[1:]
        widened = producer(item, "Reshape", "Unsqueeze")
        if widened and shape_of(widened.operands[0]) == shape:
            return widened.operands[0]
        return None if None in shape else builder.reshape(item, shape)
    if op.kind == "Cast":
        return builder.op("Cast", unstack(builder, op.operands[0], index), **op.attrs)
    if op.kind == "Transpose" and (perm := permutation(op))[0] == 0:
        item = unstack(builder, op.operands[0], index)
        return builder.transpose(item, [axis - 1 for axis in perm[1:]])
    if op.kind == _SCATTERED and (axis := op.attr("axis") % rank):
        is_shared = [known_shape(value)[0] == 1 for value in op.operands]
        pairs = zip(op.operands, is_shared, strict=True)
        items = [unstack(builder, value, 0 if shared else index) for value, shared in pairs]
        return builder.op(op.kind, *items, **op.attrs | {"axis": axis - 1})
    return _unstack_dequantize(builder, op, index) if op.kind == "quant.dequantize" else None


def _unstack_dequantize(builder: Builder, op: Op, index: Dim) -> SSAValue | None:
    data, attributes = known_shape(op.operands[0]), op.attrs
    [scales, *others] = {_full_rank(op, position) for position in range(1, len(op.operands))}
    if others or None in scales:
        return None
    shape = scales[1:]
    varying = [axis for axis, size in enumerate(shape) if size != 1]
    if op.attr("block") is not None:
        if op.attr("axis") % len(data) == 0:
            return None
        attributes["axis"] = op.attr("axis") % len(data) - 1
    elif len(varying) <= 1:
        attributes["axis"] = varying[0] if varying else None
        shape = tuple(shape[axis] for axis in varying)

    def parameter(value: SSAValue) -> SSAValue:
        if known_shape(value)[:1] == data[:1] == scales[:1]:
            return unstack(builder, value, index, shape)
        if (shared := weight_of(value)) is None:
            return builder.reshape(value, shape)
        return builder.constant(_reshaped(shared, shape), name=name_of(value))

    item = unstack(builder, op.operands[0], index)
    return builder.op(op.kind, item, *map(parameter, op.operands[1:]), **attributes)
