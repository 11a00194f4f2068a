"""The `lower-collectives` pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from ..base.dims import Dim, Shape, per_rank
from ..dialects.collective.ops import AllReduceOp, AllToAllOp, BroadcastOp, MeshOp, ShardOp, SliceOp
from ..ir.builder import Builder
from ..ir.edit import replace
from ..ir.graph import GraphOp, ops_of
from ..ir.query import known_shape
from ..ir.types import dtype_of, shape_of, tensor, type_of, value_type
from ..rewrite.passes import Pass, Session


@dataclass(frozen=True)
class LowerCollectives(Pass):
    """Lowers collectives to TensorRT's `DistCollective`, which the runtime runs too.

    That op divides and joins along axis 0 only, so other axes are transposed there and back.
    `collective.slice` becomes a Slice. Annotations, and collectives of one rank, are removed,
    apart from the annotations of a graph that is marked `annotated`.
    """

    name = "lower-collectives"
    lowers = True

    def run(self, graph: GraphOp, session: Session) -> None:
        for op in ops_of(graph, MeshOp, ShardOp):
            if any(type_of(value).sharding for value in (*op.operands, *op.results)):
                continue  # The writer refuses it, and says why.
            if isinstance(op, ShardOp) and op.over == graph.annotated:
                continue
            if isinstance(op, MeshOp) and op.ranks > 1:
                replace(op, [_lower(op, graph)])
            else:
                replace(op, op.operands)


def _lower(op: MeshOp, graph: GraphOp) -> SSAValue:
    builder, x = Builder(op), op.operands[0]
    if isinstance(op, SliceOp):
        return _slice(op, builder)
    attributes = _attributes(op, graph)
    if isinstance(op, AllReduceOp | BroadcastOp):
        result = value_type(op.results[0])
        return builder.create("trt::DistCollective", [x], attributes, [result]).results[0]

    rank = len(_shape(op, x))
    axis = op.attr("split_axis" if isinstance(op, AllToAllOp) else "axis") % rank
    swap = [axis if i == 0 else 0 if i == axis else i for i in range(rank)]
    shape = _shape(op, x if isinstance(op, AllToAllOp) else op.results[0])
    swapped = tensor(dtype_of(x), [shape[i] for i in swap])
    sent = builder.transpose(x, swap)
    [y] = builder.create("trt::DistCollective", [sent], attributes, [swapped]).results
    if isinstance(op, AllToAllOp) and (joined := swap[op.concat_axis % rank]) != 0:
        y = builder.concat(_pieces(builder, y, op.ranks), joined)
    return builder.transpose(y, swap)


def _attributes(op: MeshOp, graph: GraphOp) -> dict[str, Any]:
    mesh, devices = graph.mesh, graph.devices
    attributes: dict[str, Any] = {
        "collective_operation": op.name.removeprefix("collective."),
        "reduce_op": op.attr("reduce", "none"),
        "nb_rank": op.ranks,
        "root": op.attr("root", -1),
    }
    if devices is not None:
        if not op.ranks == mesh.ranks == len(devices):
            raise graph.error("devices must list one communicator rank for each rank of one axis")
        attributes.update(groups=devices, group_size=op.ranks)
    elif op.ranks != mesh.ranks:
        over = op.over
        first: Dim = sum(per_rank(axis, mesh.group(0, axis)) for axis in mesh.axes if axis != over)
        along = mesh.group(0, over)
        members = [op.groups.members(position) for position in range(len(along))]
        attributes["groups"] = [
            first + per_rank(over, [along[group[i]] for group in members]) for i in range(op.ranks)
        ]
        attributes["group_size"] = op.ranks
    return attributes


def _shape(op: MeshOp, value: SSAValue) -> Shape:
    shape = shape_of(value)
    if shape is None:
        raise op.error("needs types of known rank; write the dims out, with ? for unknown sizes")
    return shape


def _pieces(builder: Builder, x: SSAValue, count: int) -> Sequence[SSAValue]:
    if (size := known_shape(x)[0]) is None:
        return builder.create("Split", [x], {"axis": 0, "num_outputs": count}, count).results
    return builder.split(x, 0, [size // count] * count)


def _slice(op: SliceOp, builder: Builder) -> SSAValue:
    x, shape = op.operands[0], _shape(op, op.operands[0])
    axis = op.axis % len(shape)
    groups = op.groups
    position = per_rank(op.over, [*map(groups.index, range(groups.ranks))])
    if (size := shape[axis]) is not None:
        piece = size // op.ranks
        return builder.slice(x, axis, position * piece, (position + 1) * piece)
    length = builder.op("Div", builder.op("Shape", x, start=axis, end=axis + 1), [op.ranks])
    start, stop = (builder.op("Mul", length, [position + step]) for step in (0, 1))
    result = value_type(op.results[0])
    return builder.create("Slice", [x, start, stop, [axis]], results=[result]).results[0]
