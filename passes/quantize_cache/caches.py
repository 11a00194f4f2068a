"""Finds the inputs that are lengthened and returned."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import BlockArgument

from ...base.dims import symbols
from ...base.quant_formats import COMPUTE_TYPES
from ...dialects.tensor.attention import take_cache_out
from ...dialects.tensor.standard import AttentionOp
from ...ir.edit import replace
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import users
from ...ir.stages import decoder_ports
from ...ir.types import dtype_of, stated_dims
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
            take_cache_out(op)
        elif op.kind in ("Concat", "Identity") and len(op.operands) == 1:  # Exporters leave these.
            replace(op, op.operands)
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
