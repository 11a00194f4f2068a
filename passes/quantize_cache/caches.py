"""Finds the inputs that are lengthened and returned."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import BlockArgument, SSAValue

from ...base.dims import Dim, exact_div, symbols
from ...base.quant_formats import COMPUTE_TYPES
from ...dialects.tensor.factors.attention import has_positions
from ...dialects.tensor.masks import write_out_positions
from ...dialects.tensor.standard import AttentionOp
from ...ir.builder import Builder
from ...ir.edit import replace
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_dims, users
from ...ir.stages import decoder_ports
from ...ir.types import NONE, dtype_of, stated_dims, tensor, value_type
from ...rewrite.passes import Session


class Cache(NamedTuple):
    """`concat` adds new tokens to `past` along `grows`. A scale spans the axis `width`."""

    past: BlockArgument
    concat: Op
    grows: int
    width: int


def find_caches(graph: GraphOp, session: Session) -> list[Cache]:
    for op in graph.ops:
        if isinstance(op, AttentionOp) and op.past_key in graph.block.args:
            _take_cache_out(op)
    found = {value: _cache_of(graph, value) for value in graph.block.args}
    ports = decoder_ports(graph)
    growing = {s.input for s in (ports.generation.states if ports else ()) if s.grows is not None}
    for value, cache in found.items():
        if cache is None and name_of(value) in growing and dtype_of(value) in COMPUTE_TYPES:
            reader = next((op for op in users(value) if op.kind != "Shape"), None)
            advice = "; try decompose-contrib first" if reader and "::" in reader.kind else ""
            reason = f"it is not simply lengthened, with each head on one rank{advice}"
            session.remark(reader, f"{name_of(value)} stays float: {reason}")
    return [cache for cache in found.values() if cache is not None]


def _cache_of(graph: GraphOp, past: BlockArgument) -> Cache | None:
    shape, returned = stated_dims(past), graph.terminator.operands
    concats = [op for op in users(past) if op.kind == "Concat" and op.results[0] in returned]
    if dtype_of(past) not in COMPUTE_TYPES or len(shape) < 3 or len(concats) != 1:
        return None
    [concat] = concats
    grows: int = concat.attr("axis") % len(shape)
    width = len(shape) - 1 - (grows == len(shape) - 1)
    split = graph.split.get(name_of(past) or "")
    is_plain = len(concat.operands) == 2 and concat.operands[0] is past and past not in returned
    is_ranked = all(stated_dims(value) for value in (*concat.operands, *concat.results))
    is_whole = isinstance(shape[width], int) and (not split or split.axis % len(shape) != width)
    is_cache = is_plain and is_ranked and is_whole and bool(symbols(shape[grows]))
    return Cache(past, concat, grows, width) if is_cache else None


def _take_cache_out(op: AttentionOp) -> None:
    """Let Concats lengthen the cache, so that the op need not be given a float one."""
    past_key, past_value, b = op.past_key, op.past_value, Builder(op)
    shapes = [stated_dims(value) for value in op.operands[:3]]
    if past_key is None or past_value is None or any(not each or None in each for each in shapes):
        return

    def by_head(x: SSAValue, heads: Dim) -> SSAValue:
        if len(shape := known_dims(x)) == 4:
            return x
        return b.move(b.reshape(x, [*shape[:2], heads, exact_div(shape[2], heads)]), 2, 1)

    if has_positions(op):
        write_out_positions(b, op, b.range(0, known_dims(op.query)[-2]))
    pairs = ((past_key, op.key), (past_value, op.value))
    cache = [b.concat([past, by_head(new, known_dims(past)[1])], 2) for past, new in pairs]
    query = by_head(op.query, op.attr("q_num_heads"))
    attributes = op.attrs | {"q_num_heads": None, "kv_num_heads": None}
    types = [tensor(dtype_of(query), [*known_dims(query)[:3], known_dims(past_value)[3]])]
    types += [NONE, NONE, value_type(op.results[3])] if len(op.results) > 3 else []
    y, *others = b.create(op.kind, [query, *cache, op.mask], attributes, types).results
    if query is not op.query:
        y = b.reshape(b.move(y, 1, 2), stated_dims(op.results[0]))
    replace(op, [y, *cache, *others[2:]])
