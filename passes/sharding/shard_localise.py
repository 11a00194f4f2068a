"""Stage 4: give every value its local shape, which leaves one program for all ranks."""

from __future__ import annotations

from functools import lru_cache

from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...base.plan import Split
from ...base.weights.views import Take
from ...dialects.collective.ops import AllGatherOp, AllToAllOp, SliceOp
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.edit import replace
from ...ir.factors import FactorMap
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.sharding import Sharding
from ...ir.types import TensorType, dtype_of, tensor, type_of
from ...ir.xdsl_internals import set_type
from ..analysis.cuts import Cuts
from ..analysis.division import Division, layout_at
from ..analysis.graph_facts import GraphFacts
from .local_ops import LOCAL_FORMS, Site
from .shard_collectives import cuts_of
from .transfers import Transfers, rank_ranges


def localise(graph: GraphOp, mesh_axis: str) -> None:
    facts = GraphFacts(graph, mesh_axis)
    ops = facts.ops
    values = [*graph.block.args, *(result for op in ops for result in op.results)]
    _record_interface(graph, mesh_axis)
    # Everything that depends on global types is read before any type changes.
    work: list[tuple[Op, Cuts, Cuts, Division | None]] = []
    for op in ops[:-1]:
        if any(map(cuts_of, (*op.operands, *op.results))):
            own = isinstance(op, ConstantOp) or op.attr("over") == mesh_axis
            factors = None if own else facts.factors(op)
            if factors is None or factors.counts or op.kind in LOCAL_FORMS:
                division = factors and _division(op, factors, facts.ranks)
                work.append((op, cuts_of(op.input(0)), cuts_of(op.results[0]), division))
    for value in values:
        if sharding := type_of(value).sharding:
            set_type(value, _local(type_of(value), sharding))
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
            if op.kind in LOCAL_FORMS:
                LOCAL_FORMS[op.kind](Site(op, division, held, mesh_axis, Builder(op)))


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
    transfers, axis = Transfers(Builder(op), mesh_axis), op.attr("axis")
    if op.name == AllGatherOp.name:
        return transfers.gather(x, axis, held[0][1])
    if op.name == AllToAllOp.name:
        return transfers.exchange(x, held[0], need[0])
    assert op.name == SliceOp.name
    return transfers.take(x, axis, dict(held).get(axis), dict(need)[axis])


def _record_interface(graph: GraphOp, mesh_axis: str) -> None:
    """Note the divided inputs and outputs on the graph, for the plan."""
    split = dict(graph.split)
    returned = graph.terminator
    named = [(name_of(value) or "", value) for value in graph.block.args]
    for name, value in (*named, *zip(returned.names, returned.operands, strict=True)):
        for axis, cut in cuts_of(value):
            split[name] = Split(axis, mesh_axis, cut.element_ranges() or ())
    types = list(returned.types)
    for index, (declared, value) in enumerate(zip(types, returned.operands, strict=True)):
        kind = type_of(value)
        if kind.sharding and isinstance(declared, TensorType):
            fits = len(declared.shape or ()) == len(kind.shape or ())
            types[index] = _local(declared if fits else kind, kind.sharding)
    returned.set_attr("types", types)
    graph.split = split
