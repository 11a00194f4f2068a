"""Makes the ranks agree on what each could otherwise decide for itself: chance and conditions."""

from __future__ import annotations

from collections.abc import Set

from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...dialects.collective.ops import AllReduceOp, BroadcastOp
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.edit import insert_after
from ...ir.factors import factors_of
from ...ir.graph import GraphOp, nested_ops
from ...ir.op import Op
from ...ir.regions import Edge, open_ops
from ...ir.traits import MovesData, Stochastic
from ...ir.types import TensorType, dtype_of, type_of
from ..analysis.region_facts import RegionFacts


def divided_regions(graph: GraphOp) -> set[Op]:
    """The ops with regions in which ranks work on parts, while types have shardings."""
    return {
        op
        for op in open_ops(graph.block)
        if op.regions and any(type_of(value).sharding for value in (*op.reads(), *op.results))
    }


def share_random_values(graph: GraphOp, mesh_axis: str, divided: Set[Op] = frozenset()) -> None:
    """Give all ranks the first one's random values: in `divided` regions, or after any other."""
    for op in open_ops(graph.block):
        if op in divided or not (op.parent is graph.block or op.parent_op() in divided):
            continue
        inner = nested_ops(op)
        # A Dropout that is switched off has a factor map.
        if any(each.has_trait(Stochastic) and factors_of(each) is None for each in (op, *inner)):
            for result in (result for result in op.results if result.first_use):
                if not isinstance(result.type, TensorType):
                    raise op.error("gives random values that the ranks cannot share: not a tensor")
                insert_after(result, lambda b, x=result: b.op(BroadcastOp.name, x, over=mesh_axis))


def share_conditions(graph: GraphOp, mesh_axis: str, divided: Set[Op]) -> None:
    """Give all ranks the largest of their conditions and counts, where rounding could change them.

    Ranks may round differently, since each engine is built with its own kernels. One that took
    another branch would leave the others waiting at a collective for ever.
    """
    if not divided:
        return
    facts = RegionFacts(graph)
    controls = [edge for edge in facts.edges if edge.owner in divided and not edge.results]
    rounded = _rounded(facts, mesh_axis, divided)
    for op, position in (slot for edge in controls for slot in edge.slots):
        if (value := op.input(position)) is not None and value in rounded:
            b, dtype = Builder(op), dtype_of(value)
            sent = b.cast(value, DType.I32) if dtype is DType.BOOL else value
            largest = b.op(AllReduceOp.name, sent, over=mesh_axis, reduce="max")
            op.set_input(position, b.cast(largest, dtype))


def _rounded(facts: RegionFacts, mesh_axis: str, divided: Set[Op]) -> set[SSAValue]:
    """The values that depend on floating-point arithmetic which each rank does for itself.

    Outside the `divided` regions each rank takes its own branch, which then decides the results.
    """
    values: set[SSAValue] = set()
    count = -1
    while count != (count := len(values)):
        for op in facts.ops:
            if isinstance(op, ConstantOp) or (isinstance(op, BroadcastOp) and op.over == mesh_axis):
                continue
            computes = not (isinstance(op, Edge) or op.has_trait(MovesData))
            rounds = computes and any(dtype_of(result).is_float for result in op.results)
            if rounds or not values.isdisjoint(op.reads()):
                values.update(op.results)
                if isinstance(op, Edge) and not op.results and op.owner not in divided:
                    values.update(op.owner.results)
    return values
