"""Writing and reading `collective.shard` ops."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from xdsl.ir import SSAValue

from ...base.errors import MeshwrightError
from ...dialects.collective.ops import ShardOp
from ...ir.builder import Builder
from ...ir.edit import redirect
from ...ir.graph import GraphOp, ReturnOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import producer, users
from ...ir.sharding import Cut, Sharding
from ...ir.types import shape_of, type_of
from ..analysis.cuts import Cuts, balanced, can_gather


def is_annotation(op: Op | None, mesh_axis: str) -> bool:
    return op is not None and op.name == ShardOp.name and op.attr("over") == mesh_axis


def annotation_of(value: SSAValue | None, mesh_axis: str) -> Op | None:
    op = producer(value)
    return op if is_annotation(op, mesh_axis) else None


def annotate(op: Op, index: int, mesh_axis: str, cuts: Cuts) -> None:
    """Ask for one operand of `op` to be held so."""
    inputs = op.inputs
    inputs[index] = _wrap(Builder(op), inputs[index], mesh_axis, sharding=Sharding(mesh_axis, cuts))
    op.set_inputs(inputs)


def annotate_result(value: SSAValue, mesh_axis: str, cuts: Cuts) -> None:
    """Ask for `value` to be held so by the time anything reads it."""
    uses = list(value.uses)
    held = _wrap(Builder.after(value), value, mesh_axis, sharding=Sharding(mesh_axis, cuts))
    redirect(uses, held)


def _wrap(builder: Builder, value: SSAValue | None, mesh_axis: str, **how: object) -> SSAValue:
    assert value is not None
    attributes = {"over": mesh_axis, **how}
    return builder.create(ShardOp.name, [value], attributes, [type_of(value)]).results[0]


def open_axis(annotation: Op) -> int | None:
    """The axis of an annotation that leaves the exact parts to the pass."""
    axis = annotation.attr("axis")
    return None if axis is None else axis % len(shape_of(annotation.operands[0]) or ())


def requested(annotation: Op, ranks: int) -> Cuts:
    """The cuts that an annotation asks for."""
    shape, axis = shape_of(annotation.operands[0]) or (), open_axis(annotation)
    if axis is not None:
        size = shape[axis]
        if size is None or (isinstance(size, int) and size < ranks):
            raise annotation.error(f"{describe(annotation)}: too few elements for {ranks} ranks")
        if not isinstance(size, int):
            return ((axis, Cut.even(ranks, size)),)
        cut = Cut.from_ranges([[span] for span in balanced(size, ranks)], size)
        return () if cut is None else ((axis, cut),)
    sharding: Sharding = annotation.attr("sharding", Sharding(annotation.attr("over")))
    if sharding.partial or sharding.mesh_axis != annotation.attr("over"):
        raise annotation.error("the sharding must be over the same mesh axis, and not partial")
    for axis, cut in sharding.cuts:
        if cut.ranks != ranks or axis >= len(shape) or cut.size != shape[axis]:
            kind = annotation.operands[0].type
            raise annotation.error(f"the sharding does not divide {kind} over {ranks} ranks")
    return sharding.cuts


def can_leave_divided(cuts: Cuts) -> bool:
    """Whether a plan file can describe an output that is held so."""
    return can_gather(cuts) and cuts[0][1].element_ranges() is not None


def describe(annotation: Op) -> str:
    """What an annotation says and where it stands, for a message."""
    value, place = annotation.operands[0], annotation.place
    sharding, axis = annotation.attr("sharding"), open_axis(annotation)
    axes = [axis] if axis is not None else [a for a, _ in sharding.cuts] if sharding else []
    how = f"divided on axis {', '.join(map(str, axes))}" if axes else "whole"
    source = annotation.node_name or ""
    where = source if source.startswith("option ") else f"line {place.line}" if place.line else ""
    return f"{name_of(value) or 'a value'} {how}" + (f" ({where})" if where else "")


def annotate_by_name(
    graph: GraphOp, mesh_axis: str, divide: Sequence[str], replicate: Sequence[str]
) -> None:
    """Turn the options `divide=NAME:AXIS` and `replicate=NAME` into annotations."""
    requests: list[tuple[str, str, int | None]] = [(f"replicate={p}", p, None) for p in replicate]
    for entry in divide:
        pattern, _, axis = entry.rpartition(":")
        if not pattern or not axis.removeprefix("-").isdecimal():
            raise MeshwrightError(f'divide="{entry}" must be NAME:AXIS, such as "up.weight:1"')
        requests.append((f"divide={entry}", pattern, int(axis)))
    if not requests:
        return
    values = [*graph.block.args, *(result for op in graph.ops for result in op.results)]
    named = [(name, value) for value in values if (name := name_of(value))]
    for option, pattern, axis in requests:
        found = [value for name, value in named if name == pattern]
        found = found or [value for name, value in named if fnmatchcase(name, pattern)]
        if not found:
            raise MeshwrightError(f"{option}: the model has no tensor of that name")
        for value in found:
            _annotate_everywhere(value, mesh_axis, axis, option)


def _annotate_everywhere(value: SSAValue, mesh_axis: str, axis: int | None, option: str) -> None:
    uses, earlier = list(value.uses), [op for op in users(value) if is_annotation(op, mesh_axis)]
    annotation = producer(_wrap(Builder.after(value), value, mesh_axis, axis=axis))
    assert annotation is not None
    annotation.node_name = f"option {option}"
    annotation.check()
    for other in earlier:
        sharding = other.attr("sharding")
        axes = [a for a, _ in sharding.cuts] if sharding else [open_axis(other)]
        if (axes or [None]) != [open_axis(annotation)]:
            message = f"annotations contradict: {describe(other)}, but {describe(annotation)}"
            raise MeshwrightError(message, other.place)
    for use in uses:
        if use.operation not in earlier and not isinstance(use.operation, ReturnOp):
            use.operation.operands[use.index] = annotation.results[0]
