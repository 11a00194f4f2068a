"""The collective dialect: sharding annotations, and communication over one axis of the mesh.

Collectives work along any tensor axis, and every rank of a group brings the same shape.
"""

from __future__ import annotations

from typing import Final

from xdsl.ir import Dialect
from xdsl.irdl import operand_def, result_def, traits_def
from xdsl.traits import NoMemoryEffect

from ...base.errors import MeshwrightError
from ...base.groups import Groups
from ...ir.definition import DialectOp, op_definition, optional, required
from ...ir.graph import GraphOp, graph_of, ops_of
from ...ir.op import Op
from ...ir.sharding import Sharding
from ...ir.signature import ANY, INT, STRING
from ...ir.traits import MovesData
from ...ir.types import shape_of, type_of

REDUCTIONS: Final = ("sum", "max", "min", "prod", "avg")
FROM_FILE: Final = "sharding at "
"""Begins the name of an annotation that an ONNX node had. There, communication is implicit."""


@op_definition
class ShardOp(DialectOp):
    """Asks for a value to be held in a certain way on a mesh axis. Its result equals its operand.

        %w1 = collective.shard %w {over = "tp", axis = 1} : f32[8, 16]

    `axis` divides that dim evenly, `sharding` gives an exact division, and neither keeps the value
    whole. The sharding passes obey annotations and remove them.
    """

    name = "collective.shard"
    x = operand_def()
    y = result_def()
    over = required(STRING)
    axis = optional(INT)
    sharding = optional(ANY)

    def check(self) -> None:
        axis, shape, sharding = self.axis, shape_of(self.x), self.sharding
        if not (self.over.isascii() and self.over.isidentifier()):
            raise self.error(f'over must be a name, such as tp, not "{self.over}"')
        if sharding is not None and (axis is not None or not isinstance(sharding, Sharding)):
            raise self.error('give either axis, or a sharding such as shard<"tp">')
        if axis is not None and (shape is None or not -len(shape) <= axis < len(shape)):
            raise self.error(f"{self.x.type} has no axis {axis}")


class MeshOp(DialectOp):
    """An op that names a mesh axis in its `over` attribute.

    `group` narrows it to groups within that axis: `consecutive:K`, `orthogonal:K` or `none`.
    """

    over = required(STRING)
    group = optional(STRING)
    traits = traits_def(NoMemoryEffect())

    @property
    def ranks(self) -> int:
        """The size of the group."""
        return self.groups.size

    @property
    def groups(self) -> Groups:
        graph, over = graph_of(self), self.over
        if graph is None or over not in graph.axes:
            raise self.error(
                f'the mesh has no axis "{over}"; '
                f"declare it on the graph, as in attributes {{mesh = {{{over} = 2}}}}"
            )
        try:
            return Groups.parse(self.attr("group", "all"), graph.axes[over])
        except MeshwrightError as error:
            raise self.error(error.message) from None

    def check(self) -> None:
        if not 0 <= self.attr("root", 0) < self.ranks:
            raise self.error(f"root {self.attr('root')} is not one of {self.ranks} ranks")
        if self.attr("reduce", "sum") not in REDUCTIONS:
            raise self.error(f"reduce must be one of {', '.join(REDUCTIONS)}")

    def has_inferred_types(self) -> bool:
        # Until the graph is localised, the shapes on both sides are global.
        return not any(type_of(value).sharding for value in (*self.operands, *self.results))


class CollectiveOp(MeshOp):
    """A mesh op of this dialect, from one tensor to another."""

    x = operand_def()
    y = result_def()


@op_definition
class AllReduceOp(CollectiveOp):
    """Gives every rank the reduction of all ranks' operands.

        %y = collective.all_reduce %x {over = "tp"} : f32[B, 8]

    `reduce` is sum, max, min, prod or avg.
    """

    name = "collective.all_reduce"
    reduce = optional(STRING, "sum")


@op_definition
class AllGatherOp(CollectiveOp):
    """Concatenates the ranks' operands along `axis`, in rank order.

    %y = collective.all_gather %x {over = "tp", axis = 1} : f32[B, 16]
    """

    name = "collective.all_gather"
    axis = required(INT)
    traits = traits_def(MovesData())


@op_definition
class ReduceScatterOp(CollectiveOp):
    """Reduces over the ranks; rank r keeps piece r along `axis`.

        %y = collective.reduce_scatter %x {over = "dp", axis = 0} : f32[4]

    The dim must be a multiple of the group's size.
    """

    name = "collective.reduce_scatter"
    axis = required(INT)
    reduce = optional(STRING, "sum")


@op_definition
class AllToAllOp(CollectiveOp):
    """Sends piece r along `split_axis` to rank r, which joins what arrives along `concat_axis`.

        %y = collective.all_to_all %x {over = "cp", split_axis = 1, concat_axis = 2} : f32[B, 4, 6]

    The split dim must be a multiple of the group's size.
    """

    name = "collective.all_to_all"
    split_axis = required(INT)
    concat_axis = required(INT)
    traits = traits_def(MovesData())


@op_definition
class BroadcastOp(CollectiveOp):
    """Gives every rank the operand of the rank at position `root` of its group.

    %y = collective.broadcast %x {over = "tp", root = 0} : f32[8]
    """

    name = "collective.broadcast"
    root = optional(INT, 0)
    traits = traits_def(MovesData())


@op_definition
class SliceOp(CollectiveOp):
    """Keeps piece r along `axis` on rank r. Nothing is sent.

        %y = collective.slice %x {over = "tp", axis = 1} : f32[B, 4]

    The dim must be a multiple of the group's size.
    """

    name = "collective.slice"
    axis = required(INT)
    traits = traits_def(MovesData())


@op_definition
class ToPartialOp(CollectiveOp):
    """Makes terms of a value: each element stays on one rank, and is neutral on the others.

        %y = collective.to_partial %x {over = "tp"} : f32[B, 4] shard<tp, partial sum>

    Nothing is sent. The result's type names the reduction, and `shard-localise` removes the op.
    """

    name = "collective.to_partial"

    def check(self) -> None:
        super().check()
        if (sharding := type_of(self.y).sharding) is None or not sharding.partial:
            raise self.error("its result must be partial, as in shard<tp, partial sum>")


COLLECTIVE: Final = Dialect(
    "collective",
    [
        ShardOp,
        AllReduceOp,
        AllGatherOp,
        ReduceScatterOp,
        AllToAllOp,
        BroadcastOp,
        SliceOp,
        ToPartialOp,
    ],
)


def communicates(op: Op) -> bool:
    return isinstance(op, MeshOp) and not isinstance(op, SliceOp | ToPartialOp)


def annotated_ranks(graph: GraphOp, mesh_axis: str) -> int | None:
    """For how many ranks the annotations over this axis give exact parts, if any do."""
    notes = (op for op in ops_of(graph, ShardOp) if op.over == mesh_axis and op.sharding)
    return next((cut.ranks for op in notes for _, cut in op.attr("sharding").cuts), None)
