"""The `shard-localise` pass."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Final, cast

from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...base.plan import Split
from ...base.weights.views import Take
from ...dialects.collective.ops import (
    AllGatherOp,
    AllReduceOp,
    AllToAllOp,
    ReduceScatterOp,
    SliceOp,
    ToPartialOp,
)
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.declined import Declined
from ...ir.edit import merge_duplicates, remove_dead, replace
from ...ir.factors import FactorMap
from ...ir.graph import GraphOp, ReturnOp, ops_of, sharded_axes, values_of
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_shape, users
from ...ir.regions import Edge, open_blocks
from ...ir.sharding import Sharding
from ...ir.types import TensorType, dtype_of, tensor, type_of
from ...ir.xdsl_internals import set_type
from ...rewrite.passes import Session
from ..analysis.cuts import Cuts
from ..analysis.division import LOCAL_ROLES, Division, layout_at
from ..analysis.region_facts import RegionFacts
from .agreement import divided_regions, share_conditions, share_random_values
from .annotations import annotations_in
from .caches import interleave_of
from .local_ops import HasLocalForm, Site, fuse_gathers
from .stage import ShardingStage, cuts_of
from .transfers import Transfers, rank_ranges

_TRANSFERS: Final = (AllGatherOp, AllToAllOp, ReduceScatterOp, SliceOp)


@dataclass(frozen=True)
class ShardLocalise(ShardingStage):
    """Gives every value the shape of one rank's part, which leaves one program for all ranks.

    over: the mesh axis; by default that of the sharded types.
    fuse-gathers: let attention gather its keys and values itself, as cp-shard{strategy=tensorrt}.
    """

    name = "shard-localise"

    fuse_gathers: bool = False

    def run_over(self, graph: GraphOp, axis: str, session: Session) -> None:
        for op in annotations_in(graph, axis):
            missing = "" if axis in sharded_axes(graph) else "shard-propagate and "
            raise op.error(f"this annotation is still open; run {missing}shard-collectives first")
        divides = any(map(cuts_of, values_of(graph)))
        regions = divided_regions(graph)
        _localise(graph, axis)
        if divides:
            share_random_values(graph, axis, regions)
            share_conditions(graph, axis, regions)
            graph.divided = (*graph.divided, axis)
        if self.fuse_gathers:
            fuse_gathers(graph, axis)
        merge_duplicates(graph.block)
        remove_dead(graph)


def _localise(graph: GraphOp, mesh_axis: str) -> None:
    facts = RegionFacts(graph)
    _record_interface(graph, mesh_axis)
    for block in open_blocks(graph.block):
        _declare_local(cast("ReturnOp", block.last_op))
    # Everything that depends on global types is read before any type changes.
    terms = [(op, cuts_of(op.x), type_of(op.y).sharding) for op in ops_of(graph, ToPartialOp)]
    work: list[tuple[Op, Cuts, Cuts, Division | None]] = []
    for op in facts.ops[:-1]:
        if any(map(cuts_of, (*op.operands, *op.results))) and not isinstance(op, ToPartialOp):
            own = isinstance(op, ConstantOp) or (
                isinstance(op, _TRANSFERS) and op.over == mesh_axis
            )
            factors = None if own else facts.factors(op)
            if factors is None and not own:
                raise op.error("has no rule for dividing it, but its types have a sharding")
            if factors is not None and isinstance(op, Edge):
                _check_edge(op, factors, graph.axes[mesh_axis])
            elif factors is None or factors.counts or op.has_trait(HasLocalForm):
                division = factors and _division(op, factors, graph.axes[mesh_axis])
                work.append((op, cuts_of(op.input(0)), cuts_of(op.results[0]), division))
    for value in values_of(graph):
        if sharding := type_of(value).sharding:
            if sharding.partial:
                _check_reduced(value)
            set_type(value, _local(type_of(value), sharding))
    for op, held, sharding in terms:
        assert sharding is not None and sharding.partial is not None
        replace(
            op, [Transfers(Builder(op), mesh_axis).term(op.x, held, sharding.partial, op.ranks)]
        )
    for op, held, result, division in work:
        if isinstance(op, ConstantOp):
            for axis, cut in result:
                ranges = rank_ranges(mesh_axis, cut.element_ranges() or ())
                op.set_attr("value", Take(op.weight, axis, ranges))
        elif division is None:
            builder, dtype = Builder(op), dtype_of(op.operands[0])
            x = builder.cast(op.operands[0], _movable(dtype))
            replace(op, [builder.cast(_transfer(op, x, held, result, mesh_axis), dtype)])
        else:
            for name, axis in division.factors.counts.items():
                op.set_attr(name, division.local_size(axis, mesh_axis))
            if form := op.get_trait(HasLocalForm):
                form.function(Site(op, division, held, mesh_axis, Builder(op)))


def _check_edge(edge: Edge, factors: FactorMap, ranks: int) -> None:
    """Nothing moves on an edge, so all its ends must be held alike."""
    try:
        division = _division(edge, factors, ranks).finish(LOCAL_ROLES)
        expected = [*division.needs, *division.gives]
    except Declined:
        expected = None
    ends = [*edge.operands, *edge.results]
    if expected != [*map(cuts_of, ends)]:
        kinds = " and ".join(dict.fromkeys(str(value.type) for value in ends))
        raise edge.error(f"hands on a value whose shardings do not fit each other: {kinds}")


def _check_reduced(partial: SSAValue) -> None:
    for op in users(partial):
        stays_partial = any((each := type_of(r).sharding) and each.partial for r in op.results)
        if not (stays_partial or isinstance(op, AllReduceOp | ReduceScatterOp)):
            raise op.error("reads a partial value; give it to collective.all_reduce first")


@lru_cache(maxsize=1 << 10)
def _local(kind: TensorType, sharding: Sharding) -> TensorType:
    return tensor(kind.dtype, None if kind.shape is None else sharding.local_shape(kind.shape))


def _division(op: Op, factors: FactorMap, ranks: int) -> Division:
    """The division that the types of an op's operands and results spell out."""
    division = Division(op, factors, ranks)
    for layouts, values in ((factors.operands, op.inputs), (factors.results, op.results)):
        for index, value in enumerate(values):
            division.spread(layout_at(layouts, index), cuts_of(value))
    return division


def _movable(dtype: DType) -> DType:
    """A type that holds the same values, and that Gather, Slice, Pad and Concat take."""
    if dtype.is_float and dtype.bits <= 8:
        return DType.F32
    if dtype.is_integer and dtype.bits in (2, 4, 16):
        return DType.I32 if dtype.bits == 16 else DType.I8
    return dtype


def _transfer(op: Op, x: SSAValue, held: Cuts, need: Cuts, mesh_axis: str) -> SSAValue:
    transfers = Transfers(Builder(op), mesh_axis)
    if isinstance(op, AllGatherOp):
        return transfers.gather(x, op.axis, held[0][1])
    if isinstance(op, ReduceScatterOp):
        return transfers.scatter(x, op.axis, need[0][1], op.attrs.get("reduce"))
    if isinstance(op, SliceOp):
        return transfers.take(x, op.axis, dict(held).get(op.axis), dict(need)[op.axis])
    return transfers.exchange(x, held[0], need[0])


def _record_interface(graph: GraphOp, mesh_axis: str) -> None:
    """Note the divided inputs and outputs on the graph, for the plan."""
    split, interleaved = dict(graph.split), dict(graph.interleaved)
    returned = graph.terminator
    named = [(name_of(value) or "", value) for value in graph.block.args]
    for name, value in (*named, *zip(returned.names, returned.operands, strict=True)):
        for axis, cut in cuts_of(value):
            if cut.in_turns:
                interleaved[name] = interleave_of(graph, value, mesh_axis)
            else:
                split[name] = Split(axis, mesh_axis, cut.element_ranges() or ())
    graph.split, graph.interleaved = split, interleaved


def _declare_local(returned: ReturnOp) -> None:
    types = list(returned.types)
    for index, (declared, value) in enumerate(zip(types, returned.operands, strict=True)):
        kind = type_of(value)
        if kind.sharding and isinstance(declared, TensorType):
            fits = declared.shape is not None and len(declared.shape) == len(known_shape(value))
            types[index] = _local(declared if fits else kind, kind.sharding)
    returned.set_attr("types", types)
