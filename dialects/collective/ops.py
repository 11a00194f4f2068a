"""The collective dialect: sharding annotations, and communication over one axis of the mesh.

Collectives work along any tensor axis, and every rank of a group brings the same shape.
"""

from __future__ import annotations

from typing import Final

from ...base.errors import MeshwrightError
from ...base.groups import Groups
from ...ir.graph import graph_of
from ...ir.op import Op, define_op
from ...ir.sharding import Sharding
from ...ir.signature import AttributeSpec
from ...ir.types import shape_of

REDUCTIONS: Final = ("sum", "max", "min", "prod", "avg")


class MeshOp(Op):
    """An op that names a mesh axis in its `over` attribute.

    `group` narrows it to groups within that axis: `consecutive:K`, `orthogonal:K` or `none`.
    """

    @property
    def ranks(self) -> int:
        """The size of the group."""
        return self.groups.size

    @property
    def groups(self) -> Groups:
        graph, over = graph_of(self), self.attr("over")
        if graph is None or over not in graph.mesh.axes:
            raise self.error(
                f'the mesh has no axis "{over}"; '
                f"declare it on the graph, as in attributes {{mesh = {{{over} = 2}}}}"
            )
        try:
            return Groups.parse(self.attr("group", "all"), graph.mesh.axes[over])
        except MeshwrightError as error:
            raise self.error(error.message) from None

    def check(self) -> None:
        if not 0 <= self.attr("root", 0) < self.ranks:
            raise self.error(f"root {self.attr('root')} is not one of {self.ranks} ranks")
        if self.attr("reduce", "sum") not in REDUCTIONS:
            raise self.error(f"reduce must be one of {', '.join(REDUCTIONS)}")


class AnnotationOp(Op):
    """An op that only says how its operand should be held."""

    def check(self) -> None:
        axis, shape = self.attr("axis"), shape_of(self.operands[0])
        sharding = self.attr("sharding")
        if sharding is not None and (axis is not None or not isinstance(sharding, Sharding)):
            raise self.error('give either axis, or a sharding such as shard<"tp">')
        if axis is not None and (shape is None or not -len(shape) <= axis < len(shape)):
            raise self.error(f"{self.operands[0].type} has no axis {axis}")


_OVER: Final = AttributeSpec("string", required=True)
_GROUP: Final = AttributeSpec("string")
_AXIS: Final = AttributeSpec("int", required=True)
_REDUCE: Final = AttributeSpec("string", "sum")

ShardOp: Final = define_op(
    "collective.shard",
    """Asks for a value to be held in a certain way on a mesh axis. Its result equals its operand.

        %w1 = collective.shard %w {over = "tp", axis = 1} : f32[8, 16]

    `axis` divides that dim evenly, `sharding` gives an exact division, and neither keeps the value
    whole. The sharding passes obey annotations and remove them.
    """,
    "x",
    "y",
    base=AnnotationOp,
    over=_OVER,
    axis=AttributeSpec("int"),
    sharding=AttributeSpec(),
)

AllReduceOp: Final = define_op(
    "collective.all_reduce",
    """Gives every rank the reduction of all ranks' operands.

        %y = collective.all_reduce %x {over = "tp"} : f32[B, 8]

    `reduce` is sum, max, min, prod or avg.
    """,
    "x",
    "y",
    base=MeshOp,
    over=_OVER,
    group=_GROUP,
    reduce=_REDUCE,
)

AllGatherOp: Final = define_op(
    "collective.all_gather",
    """Concatenates the ranks' operands along `axis`, in rank order.

        %y = collective.all_gather %x {over = "tp", axis = 1} : f32[B, 16]
    """,
    "x",
    "y",
    base=MeshOp,
    over=_OVER,
    group=_GROUP,
    axis=_AXIS,
)

ReduceScatterOp: Final = define_op(
    "collective.reduce_scatter",
    """Reduces over the ranks; rank r keeps piece r along `axis`.

        %y = collective.reduce_scatter %x {over = "dp", axis = 0} : f32[4]

    The dim must be a multiple of the group's size.
    """,
    "x",
    "y",
    base=MeshOp,
    over=_OVER,
    group=_GROUP,
    axis=_AXIS,
    reduce=_REDUCE,
)

AllToAllOp: Final = define_op(
    "collective.all_to_all",
    """Sends piece r along `split_axis` to rank r, which joins what arrives along `concat_axis`.

        %y = collective.all_to_all %x {over = "cp", split_axis = 1, concat_axis = 2} : f32[B, 4, 6]

    The split dim must be a multiple of the group's size.
    """,
    "x",
    "y",
    base=MeshOp,
    over=_OVER,
    group=_GROUP,
    split_axis=_AXIS,
    concat_axis=_AXIS,
)

BroadcastOp: Final = define_op(
    "collective.broadcast",
    """Gives every rank the operand of the rank at position `root` of its group.

        %y = collective.broadcast %x {over = "tp", root = 0} : f32[8]
    """,
    "x",
    "y",
    base=MeshOp,
    over=_OVER,
    group=_GROUP,
    root=AttributeSpec("int", 0),
)

SliceOp: Final = define_op(
    "collective.slice",
    """Keeps piece r along `axis` on rank r. Nothing is sent.

        %y = collective.slice %x {over = "tp", axis = 1} : f32[B, 4]

    The dim must be a multiple of the group's size.
    """,
    "x",
    "y",
    base=MeshOp,
    over=_OVER,
    group=_GROUP,
    axis=_AXIS,
)


def communicates(op: Op) -> bool:
    return isinstance(op, MeshOp) and op.name != SliceOp.name
