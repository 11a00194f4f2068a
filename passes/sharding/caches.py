"""Divides growing caches by position, with the ops that attend over them.

Positions are dealt out in turns, so that each stays on its rank as the cache grows. Any spelling of
attention then follows from the op table: the product with the values gives a partial sum, and only
Softmax needs a local form. A sink is one more key, which one rank holds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import Dim, as_symbol
from ...base.dtypes import DType
from ...base.plan import Interleave
from ...ir.declined import Declined
from ...ir.factors import Role
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_dims, users
from ...ir.sharding import Cut, Order
from ...ir.types import dtype_of, stated_dims
from ...ir.xdsl_internals import set_type
from ..analysis.cuts import Cuts
from ..analysis.division import LOCAL_ROLES, Division
from .annotations import describe, is_annotation
from .axis_facts import AxisFacts
from .imposing import impose
from .stage import cuts_of, held_as

_ROLES: Final = LOCAL_ROLES | {Role.REDUCED}
_CONVERSIONS: Final = ("Cast", "quant.quantize", "quant.dequantize")


@dataclass(frozen=True)
class Cache:
    """An input that the graph returns with more positions along `axis`."""

    past: SSAValue
    present: SSAValue
    axis: int

    @property
    def length(self) -> Dim:
        return known_dims(self.past)[self.axis]


def find_caches(graph: GraphOp) -> list[Cache]:
    """The inputs that a Concat lengthens for an output, perhaps in another element type."""
    caches: list[Cache] = []
    returned = set(graph.terminator.operands)
    for past in graph.block.args:
        shape = stated_dims(past)
        starts = _conversions(past) if shape and None not in shape else ()
        for op in (op for v in starts for op in users(v) if op.operands[0] is v):
            if op.kind != "Concat":
                continue
            axis: int = op.attr("axis") % len(shape)
            ends = [value for value in _conversions(op.results[0]) if value in returned]
            if ends and as_symbol(shape[axis]) is not None:
                caches.append(Cache(past, ends[0], axis))
                break
    return caches


def _conversions(value: SSAValue) -> list[SSAValue]:
    """A value, and its casts and quantized or dequantized forms."""
    readers = (op for op in users(value) if op.operands[0] is value)
    return [value, *(op.results[0] for op in readers if op.kind in _CONVERSIONS)]


def length_formula(graph: GraphOp, length: Dim) -> str | None:
    """How the shapes of inputs that are no caches tell a cache's length. A part does not."""
    cached = {cache.past for cache in find_caches(graph)}
    places: dict[Dim, str] = {}
    for value in graph.block.args:
        if value not in cached and (name := name_of(value) or "").isidentifier():
            for axis, dim in enumerate(stated_dims(value)):
                places.setdefault(dim or 0, f"{name}.shape[{axis}]")
    for dim, place in places.items():
        rest = dim - length
        if isinstance(rest, int):
            return f"{place} - {rest}" if rest else place
        if as_symbol(rest) is not None and rest != length and rest in places:
            return f"{place} - {places[rest]}"
    return None


@dataclass
class CacheRegion:
    """The caches that can be divided, and the ops that then work on a part of their positions."""

    caches: list[Cache]
    held: dict[SSAValue, Cuts] = field(default_factory=dict[SSAValue, Cuts])
    divisions: dict[Op, Division] = field(default_factory=dict[Op, Division])
    refusals: dict[Cache, Declined] = field(default_factory=dict[Cache, Declined])


def find_region(facts: AxisFacts, caches: Sequence[Cache]) -> CacheRegion:
    """A cache stays whole if some op would have to gather what comes of it."""
    graph = facts.graph
    caches = [c for c in caches if not cuts_of(c.past) and name_of(c.past) not in graph.interleaved]
    told = {n for n in {cache.length for cache in caches} if length_formula(graph, n)}
    untold = Declined("no other input tells its length, as an attention mask would")
    refusals = {cache: untold for cache in caches if cache.length not in told}
    while True:
        region = CacheRegion([cache for cache in caches if cache not in refusals])
        _follow(facts, region)
        if not region.refusals:
            return replace(region, refusals=refusals)
        refusals |= region.refusals


def _follow(facts: AxisFacts, region: CacheRegion) -> None:
    held, sources = region.held, {cache.past: [cache] for cache in region.caches}
    for cache in region.caches:
        held[cache.past] = ((cache.axis, Cut(facts.ranks, 1, cache.length, 1, order=Order.TURNS)),)
    for op in facts.ops[:-1]:
        if not (read := [value for value in op.reads() if value in held]):
            continue
        behind = [cache for value in read for cache in sources[value]]
        try:
            division = region.divisions[op] = _divide(facts, op, held)
        except Declined as error:
            region.refusals |= dict.fromkeys(behind, error)
            continue
        for result, cuts in zip(op.results, division.gives, strict=True):
            if cuts:
                held[result], sources[result] = cuts, list(dict.fromkeys(behind))


def _divide(facts: AxisFacts, op: Op, held: dict[SSAValue, Cuts]) -> Division:
    if op.regions or op.parent is not facts.graph.block:
        raise Declined("reads it inside a region", op)
    if is_annotation(op, facts.mesh_axis):
        raise Declined(f"an annotation asks for {describe(op)}")
    parts = {i: held[v] for i, v in enumerate(op.inputs) if v is not None and v in held}
    index, cuts = next(iter(parts.items()))
    [(axis, cut)] = cuts
    if op.kind == "Concat" and op.attr("axis") % len(known_dims(op.results[0])) == axis:
        # The other pieces take their turns too.
        before = sum(known_dims(value)[axis] for value in op.operands[:index])
        joined = replace(cut, extent=known_dims(op.results[0])[axis], start=cut.start - before)
        division = facts.pull(op, {0: ((axis, joined),)}, _ROLES)
    else:
        merges = op.kind == "Softmax"
        division = facts.push(op, index, cuts, _ROLES | {Role.WHOLE} if merges else _ROLES)
    is_lone = all(len(each) <= 1 for each in (*division.needs, *division.gives))
    if not is_lone or any(division.needs[index] != cuts for index, cuts in parts.items()):
        raise Declined("needs positions that other ranks hold", op)
    if division.partial and division.factors.bias is not None and op.input(division.factors.bias):
        raise Declined("adds a bias to a sum over the positions", op)
    reduces_truths = division.partial and dtype_of(op.results[0]) is DType.BOOL
    if reduces_truths or op.kind == "Attention":
        raise Declined("cannot run on a rank that has no positions yet", op)
    return division


def divide_caches(graph: GraphOp, mesh_axis: str) -> None:
    """Write the region of the graph's `caches` into the types. Seeds have kept propagation out."""
    chosen = [cache for cache in find_caches(graph) if name_of(cache.past) in graph.caches]
    region, graph.caches = find_region(AxisFacts(graph, mesh_axis), chosen), {}
    for cache in region.caches:
        set_type(cache.past, held_as(cache.past, mesh_axis, region.held[cache.past]))
    impose(region.divisions.values(), mesh_axis, {cache.present for cache in region.caches})


def interleave_of(graph: GraphOp, value: SSAValue, mesh_axis: str) -> Interleave:
    """What the plan says of an input or output that is held in turns."""
    [(axis, cut)] = cuts_of(value)
    is_input = value in graph.block.args
    length = length_formula(graph, cut.extent) if is_input else None
    if (cut.outer, cut.inner, cut.start) != (1, 1, 0) or (is_input and length is None):
        raise graph.error(f"a plan cannot describe {name_of(value)}, which is {value.type}")
    return Interleave(axis, mesh_axis, as_symbol(cut.extent) or str(cut.extent), length)
