"""What the stages of sharding share. How far a graph has come is read from the graph itself."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...base.errors import MeshwrightError
from ...dialects.collective.ops import MeshOp, ShardOp
from ...ir.edit import replace
from ...ir.graph import GraphOp, graphs, sharded_axes, values_of, walk
from ...ir.names import name_of, set_name
from ...ir.sharding import Sharding
from ...ir.types import TensorType, dtype_of, shape_of, tensor, type_of
from ...ir.xdsl_internals import set_type
from ...rewrite.passes import Pass, Session
from ..analysis.cuts import Cuts


@dataclass(frozen=True)
class ShardingStage(Pass):
    reads_shardings = True

    over: str | None = None

    def run(self, graph: GraphOp, session: Session) -> None:
        axis = self.over or self._default_axis(graph)
        if axis not in graph.axes:
            example = f"attributes {{mesh = {{{axis} = 2}}}}"
            raise MeshwrightError(f'{self.name}: the mesh has no axis "{axis}"; add {example}')
        if is_finished(self.name, graph, axis):
            session.remark(None, f"{self.name}: the model is already divided over {axis}")
        else:
            self.run_over(graph, axis, session)

    def run_over(self, graph: GraphOp, axis: str, session: Session) -> None:
        raise NotImplementedError

    def _default_axis(self, graph: GraphOp) -> str:
        annotated = {op.over for op in walk(graph.block) if isinstance(op, ShardOp)}
        axes = sorted(begun_axes(graph) or annotated or list(graph.axes)[-1:])
        if len(axes) != 1:
            cause = f"has annotations over {' and '.join(axes)}" if axes else "has no mesh"
            raise MeshwrightError(f"{self.name}: the model {cause}; name an axis with over=AXIS")
        return axes[0]


def cuts_of(value: SSAValue | None) -> Cuts:
    sharding = None if value is None else type_of(value).sharding
    return sharding.cuts if sharding else ()


def held_as(value: SSAValue, mesh_axis: str, cuts: Cuts, partial: str | None = None) -> TensorType:
    """The type of `value` with this sharding in place of its own."""
    sharding = Sharding(mesh_axis, cuts, partial) if cuts or partial else None
    return tensor(dtype_of(value), shape_of(value), sharding)


def mark_partial(value: SSAValue, mesh_axis: str, reduction: str | None) -> None:
    """Give `value` the type and the name of a result that awaits this reduction."""
    set_type(value, held_as(value, mesh_axis, (), reduction))
    set_name(value, (name := name_of(value)) and f"{name}.partial")


def begun_axes(graph: GraphOp) -> set[str]:
    """The mesh axes that have been through some stages, but not all."""
    return sharded_axes(graph) | ({graph.seeded} if graph.seeded else set())


def is_finished(pass_name: str, graph: GraphOp, axis: str) -> bool:
    """Whether the graph is one rank's view of the axis already.

    A type holds one mesh axis, so it is an error to begin one while another is under way.
    """
    begun = begun_axes(graph)
    collectives = (op.over for op in walk(graph.block) if isinstance(op, MeshOp))
    collectives = () if axis in graph.experts else collectives  # The rest can still be divided.
    if axis not in begun and (
        (axis in graph.divided and axis in graph.axes) or axis in collectives
    ):
        return True
    for other in sorted(begun - {axis}):
        raise MeshwrightError(
            f"{pass_name} works over {axis}, but the model is half divided over {other}; "
            f"finish that first, with over={other}"
        )
    return False


def without_shardings(module: ModuleOp) -> ModuleOp:
    """Undo propagation and collectives in place. Shapes are global, so the whole model is left."""
    for graph in filter(sharded_axes, graphs(module)):
        begun = sharded_axes(graph)
        for op in walk(graph.block):
            if isinstance(op, MeshOp | ShardOp) and op.over in begun:
                replace(op, op.operands)
        for value in values_of(graph):
            if sharding := type_of(value).sharding:
                set_type(value, held_as(value, sharding.mesh_axis, ()))
    return module
