"""If, Loop and Scan: their result types, from what their regions return, and their edges."""

from __future__ import annotations

from typing import cast

from xdsl.ir import Block

from ....base.dims import Dim, same, symbols
from ....ir.factors import axis_of
from ....ir.graph import ReturnOp, walk
from ....ir.inference import HasResultTypes
from ....ir.op import Op
from ....ir.regions import Edge, HasEdges, Slot
from ....ir.signature import INTS
from ....ir.types import (
    UNKNOWN,
    TensorType,
    ValueType,
    container,
    map_dims,
    shape_of,
    stated_dims,
    tensor,
    value_type,
)


def either(a: ValueType, b: ValueType) -> ValueType:
    """What is known of a value that has one of two types."""
    if isinstance(a, TensorType) and isinstance(b, TensorType):
        if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            return tensor(a.dtype or b.dtype, None)
        pairs = zip(a.shape, b.shape, strict=True)
        return tensor(a.dtype or b.dtype, [x if same(x, y) else None for x, y in pairs])
    if isinstance(a, TensorType) or isinstance(b, TensorType) or a.data.kind != b.data.kind:
        return UNKNOWN
    return container(a.data.kind, *map(either, a.data.elements, b.data.elements))


def _body(op: Op, name: str) -> Block:
    region = op.named_regions.get(name)
    if region is None or not isinstance(region.block.last_op, ReturnOp):
        raise op.error(f"needs a region {name} that ends in onnx.return")
    return region.block


def _returned(op: Op, name: str, count: int) -> list[ValueType]:
    """The types that a region returns, without the symbols that exist only inside it."""
    block = _body(op, name)
    values = cast("ReturnOp", block.last_op).operands
    if len(values) != count:
        raise op.error(f"{name} returns {len(values)} values, but {count} are needed")
    ops = list(walk(block))
    inside = {*block.args, *(result for inner in ops for result in inner.results)}
    inside.update(arg for inner in ops for region in inner.regions for arg in region.block.args)
    outside = {value for inner in (op, *ops) for value in inner.operands} - inside
    visible = {name for value in outside for dim in stated_dims(value) for name in symbols(dim)}

    def exported(kind: ValueType) -> ValueType:
        if not isinstance(kind, TensorType):
            return container(kind.data.kind, *map(exported, kind.data.elements))
        return map_dims(
            kind, lambda d: None if any(n[0] == "?" for n in symbols(d) - visible) else d
        )

    return [exported(value_type(value)) for value in values]


def _stacked(op: Op, kind: ValueType, axis: int, count: Dim | None) -> ValueType:
    if not isinstance(kind, TensorType) or kind.shape is None:
        return kind
    axis = axis_of(op, axis, len(kind.shape) + 1)
    return tensor(kind.dtype, (*kind.shape[:axis], count, *kind.shape[axis:]))


def _carried(first: ValueType, last: ValueType) -> ValueType:
    """A loop may start from an optional value, and then hands on what its body returns."""
    is_optional = not isinstance(first, TensorType) and first.data.kind == "optional"
    return last if is_optional else either(first, last)


@HasResultTypes.on("If")
def _if(op: Op) -> list[ValueType]:
    branches = (_returned(op, name, len(op.results)) for name in ("then_branch", "else_branch"))
    return list(map(either, *branches))


@HasResultTypes.on("Loop")
def _loop(op: Op) -> list[ValueType]:
    initial = [UNKNOWN if value is None else value_type(value) for value in op.inputs[2:]]
    if len(_body(op, "body").args) != len(initial) + 2:
        raise op.error(f"its body needs {len(initial) + 2} arguments")
    if len(op.results) < len(initial):
        raise op.error(f"needs a result for each of its {len(initial)} carried values")
    returned = _returned(op, "body", len(op.results) + 1)[1:]
    carried = map(_carried, initial, returned)
    return [*carried, *(_stacked(op, kind, 0, None) for kind in returned[len(initial) :])]


@HasResultTypes.on("Scan")
def _scan(op: Op) -> list[ValueType]:
    count = op.attr("num_scan_inputs")
    if not isinstance(count, int) or not 0 < count <= len(op.operands):
        raise op.error("num_scan_inputs does not fit the operands")
    axes, states = op.attr("scan_input_axes", (0,) * count), len(op.operands) - count
    if not INTS.accepts(axes) or len(axes) != count:
        raise op.error(f"needs {count} scan_input_axes")
    if len(_body(op, "body").args) != len(op.operands) or len(op.results) < states:
        raise op.error(f"needs {len(op.operands)} arguments in its body, and {states} results")
    returned, shape = _returned(op, "body", len(op.results)), shape_of(op.operands[states])
    steps = None if shape is None else shape[axis_of(op, axes[0], len(shape))]
    stacked = zip(returned[states:], op.attr("scan_output_axes", [0] * len(returned)), strict=False)
    return [
        *map(either, map(value_type, op.operands[:states]), returned),
        *(_stacked(op, kind, axis, steps) for kind, axis in stacked),
    ]


def _end(op: Op, name: str) -> Op:
    return cast("Op", _body(op, name).last_op)


@HasEdges.on("If")
def _if_edges(op: Op) -> list[Edge]:
    ends = [_end(op, "then_branch"), _end(op, "else_branch")]
    joins = (Edge(op, [Slot(end, y.index) for end in ends], [y]) for y in op.results)
    return [Edge(op, [Slot(op, 0)]), *joins]


@HasEdges.on("Loop")
def _loop_edges(op: Op) -> list[Edge]:
    end, states = _end(op, "body"), _body(op, "body").args[2:]
    controls = [Slot(op, 0), Slot(op, 1), Slot(end, 0)]
    edges = [Edge(op, [slot]) for slot in controls if slot.op.input(slot.position) is not None]
    for i, y in enumerate(op.results):
        if i >= len(states):
            edges.append(Edge(op, [Slot(end, i + 1)], [y], stack=0))
        elif op.input(i + 2) is not None:
            edges.append(Edge(op, [Slot(op, i + 2), Slot(end, i + 1)], [states[i], y]))
    return edges


@HasEdges.on("Scan")
def _scan_edges(op: Op) -> list[Edge]:
    end, arguments = _end(op, "body"), _body(op, "body").args
    states = len(op.operands) - op.attr("num_scan_inputs")
    sliced = op.attr("scan_input_axes") or [0] * len(arguments)
    stacked = op.attr("scan_output_axes") or [0] * len(op.results)
    edges = [
        Edge(op, [Slot(op, i), Slot(end, i)], [arguments[i], op.results[i]]) for i in range(states)
    ]
    for x, axis in zip(arguments[states:], sliced, strict=False):
        edges.append(Edge(op, [Slot(op, x.index)], [x], unstack=axis))
    for y, axis in zip(op.results[states:], stacked, strict=False):
        edges.append(Edge(op, [Slot(end, y.index)], [y], stack=axis))
    return edges
