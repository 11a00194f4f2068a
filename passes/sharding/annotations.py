"""Writing and reading `collective.shard` ops, and the plan from which a pass writes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TypeGuard

from xdsl.ir import SSAValue

from ...base.errors import MeshwrightError
from ...base.weights import Weight
from ...dialects.collective.ops import FROM_FILE, ShardOp
from ...dialects.tensor.standard import OnnxOp
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp, CustomOp
from ...ir.edit import insert_after, redirect
from ...ir.graph import GraphOp, ReturnOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_shape, producer, users
from ...ir.regions import open_ops, open_values, slot_of
from ...ir.sharding import Cut, Sharding
from ...ir.types import stated_dims, type_of
from ...ir.xdsl_internals import set_type
from ..analysis.cuts import Cuts, balanced, can_gather
from .stage import cuts_of, held_as


def is_annotation(op: Op | None, mesh_axis: str) -> TypeGuard[ShardOp]:
    return type(op) is ShardOp and op.over == mesh_axis


def annotation_of(value: SSAValue | None, mesh_axis: str) -> ShardOp | None:
    op = producer(value)
    return op if is_annotation(op, mesh_axis) else None


def annotations_in(graph: GraphOp, mesh_axis: str) -> list[ShardOp]:
    return [op for op in open_ops(graph.block) if is_annotation(op, mesh_axis)]


def annotate(op: Op, index: int, mesh_axis: str, cuts: Cuts) -> None:
    """Ask for one operand of `op` to be held so."""
    sharding, (op, index) = Sharding(mesh_axis, cuts), slot_of(op, index)
    op.set_input(index, _wrap(Builder(op), op.input(index), mesh_axis, sharding=sharding))


def annotate_result(value: SSAValue, mesh_axis: str, cuts: Cuts) -> None:
    """Ask for `value` to be held so by the time anything reads it."""
    insert_after(value, lambda b: _wrap(b, value, mesh_axis, sharding=Sharding(mesh_axis, cuts)))


def _wrap(builder: Builder, value: SSAValue | None, mesh_axis: str, **how: object) -> SSAValue:
    assert value is not None
    attributes = {"over": mesh_axis, **how}
    return builder.create(ShardOp.name, [value], attributes, [type_of(value)]).results[0]


def open_axis(annotation: ShardOp) -> int | None:
    """The axis of an annotation that leaves the exact parts to the pass."""
    return None if annotation.axis is None else annotation.axis % len(known_shape(annotation.x))


def _divided_axes(annotation: ShardOp) -> list[int]:
    if (axis := open_axis(annotation)) is not None:
        return [axis]
    return [axis for axis, _ in annotation.sharding.cuts] if annotation.sharding else []


def requested(annotation: ShardOp, ranks: int) -> Cuts:
    """The cuts that an annotation asks for."""
    shape, axis = stated_dims(annotation.x), open_axis(annotation)
    if axis is not None:
        size = shape[axis]
        if size is None or (isinstance(size, int) and size < ranks):
            raise annotation.error(f"{describe(annotation)}: too few elements for {ranks} ranks")
        if not isinstance(size, int):
            return ((axis, Cut.even(ranks, size)),)
        cut = Cut.from_ranges([[span] for span in balanced(size, ranks)], size)
        return () if cut is None else ((axis, cut),)
    sharding: Sharding = annotation.sharding or Sharding(annotation.over)
    if sharding.partial or sharding.mesh_axis != annotation.over:
        raise annotation.error("the sharding must be over the same mesh axis, and not partial")
    for axis, cut in sharding.cuts:
        if cut.ranks != ranks or axis >= len(shape) or cut.size != shape[axis]:
            kind = annotation.x.type
            raise annotation.error(f"the sharding does not divide {kind} over {ranks} ranks")
    return sharding.cuts


def can_leave_divided(cuts: Cuts) -> bool:
    """Whether a plan file can describe an output that is held so."""
    return can_gather(cuts) and cuts[0][1].element_ranges() is not None


def describe(annotation: ShardOp) -> str:
    """What an annotation says and where it stands, for a message."""
    value, place, axes = annotation.x, annotation.place, _divided_axes(annotation)
    how = f"divided on axis {', '.join(map(str, axes))}" if axes else "whole"
    source = annotation.node_name or ""
    where = (
        source
        if source.startswith(("option ", FROM_FILE))
        else f"line {place.line}"
        if place.line
        else ""
    )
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
    named = [(name, value) for value in open_values(graph.block) if (name := name_of(value))]
    for option, pattern, axis in requests:
        matches = [value for name, value in named if name == pattern]
        matches = matches or [value for name, value in named if fnmatchcase(name, pattern)]
        if not matches:
            raise MeshwrightError(f"{option}: the model has no tensor of that name")
        for value in matches:
            _annotate_everywhere(value, mesh_axis, axis, option)


def _annotate_everywhere(value: SSAValue, mesh_axis: str, axis: int | None, option: str) -> None:
    earlier = [op for op in users(value) if is_annotation(op, mesh_axis)]
    uses = [u for u in value.uses if not (u.operation in earlier or type(u.operation) is ReturnOp)]
    annotation = annotation_of(_wrap(Builder.after(value), value, mesh_axis, axis=axis), mesh_axis)
    assert annotation is not None
    annotation.node_name = f"option {option}"
    annotation.check()
    for other in earlier:
        if _divided_axes(other) != _divided_axes(annotation):
            message = f"annotations contradict: {describe(other)}, but {describe(annotation)}"
            raise MeshwrightError(message, other.place)
    redirect(uses, annotation.y)


@dataclass
class ShardingPlan:
    """Which values to hold in which parts over one mesh axis. Propagation decides the others."""

    mesh_axis: str
    operands: list[tuple[Op, int, Cuts]] = field(default_factory=list[tuple[Op, int, Cuts]])
    """Ops, each with an index into its inputs. Several for one operand are met in turn."""
    results: dict[SSAValue, Cuts] = field(default_factory=dict[SSAValue, Cuts])
    """Values that all their readers find so."""
    refined: dict[ShardOp, Cuts] = field(default_factory=dict[ShardOp, Cuts])
    """The exact parts for annotations that name only an axis."""
    caches: list[str] = field(default_factory=list[str])
    """The inputs to divide by position."""
    remarks: list[tuple[Op, str]] = field(default_factory=list[tuple[Op, str]])
    left_whole: dict[Weight, str] = field(default_factory=dict[Weight, str])
    """Why each weight stays whole, should it do so."""
    summary: list[str] = field(default_factory=list[str])
    report: object = None
    """The summary as data, for `Session.results`."""

    def write(self, graph: GraphOp) -> None:
        """Put the plan into the graph, as annotations."""
        for annotation, cuts in self.refined.items():
            annotation.axis, annotation.sharding = None, Sharding(self.mesh_axis, cuts)
        for op, index, cuts in self.operands:
            annotate(op, index, self.mesh_axis, cuts)
        for value, cuts in self.results.items():
            annotate_result(value, self.mesh_axis, cuts)
        graph.seeded, graph.caches = self.mesh_axis, dict.fromkeys(self.caches, self.mesh_axis)


def leave_as_annotations(graph: GraphOp, mesh_axis: str) -> None:
    """Turn the shardings in types into annotations of a whole model, for the ONNX writer.

    What lowering will rewrite, such as a quantized weight, is left for a reader to infer.
    """
    for op in open_ops(graph.block):
        if op.regions or not (isinstance(op, OnnxOp | CustomOp) or op is graph.terminator):
            continue
        for index, value in enumerate(op.inputs):
            source, cuts = producer(value), cuts_of(value)
            if cuts and (source is None or isinstance(source, OnnxOp | CustomOp | ConstantOp)):
                annotate(op, index, mesh_axis, cuts)
    for value in open_values(graph.block):
        if type_of(value).sharding:
            set_type(value, held_as(value, mesh_axis, ()))
    graph.axes = {axis: size for axis, size in graph.axes.items() if axis != mesh_axis}
    graph.annotated = mesh_axis
