"""Rewrites one cache: new tokens are rounded as they are added, and readers get all dequantized."""

from __future__ import annotations

from msgspec import structs
from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...base.dtypes import DType
from ...base.plan import StatePair
from ...dialects.quant.build import dequantize_to, dynamic_quantize
from ...ir.builder import Builder
from ...ir.edit import erase, redirect, replace
from ...ir.graph import GraphOp, ReturnOp
from ...ir.names import Namer, name_of, set_name
from ...ir.query import users
from ...ir.types import TensorType, ValueType, dtype_of, stated_dims, tensor, value_type
from ...ir.xdsl_internals import set_type
from .caches import Cache


def narrow_cache(graph: GraphOp, cache: Cache, to: DType) -> None:
    past, concat, grows, width = cache
    dtype, end, b = dtype_of(past), graph.terminator, Builder(concat)
    namer = Namer([*filter(None, map(name_of, graph.block.args)), *end.names])

    def types_of(kind: ValueType) -> tuple[ValueType, ValueType]:
        """Of the codes and of the scales."""
        shape = kind.shape if isinstance(kind, TensorType) else None
        thin = shape and (*shape[:width], 1, *shape[width + 1 :])
        return tensor(to, shape), tensor(DType.F32, thin)

    codes_type, scales_type = types_of(value_type(past))
    sizes = [op for op in users(past) if op.kind == "Shape"]
    readers = [use for use in past.uses if use.operation not in (concat, *sizes)]
    set_type(past, codes_type)
    past_scales = graph.block.insert_arg(scales_type, len(graph.block.args))
    set_name(past_scales, namer.fresh(f"{name_of(past)}_scale"))
    if readers:
        redirect(readers, dequantize_to(Builder.after(past), dtype, past, past_scales))

    new, new_scales = dynamic_quantize(b, b.cast(concat.operands[1], DType.F32), to, [width])
    shape = stated_dims(concat.results[0])

    def joined(first: SSAValue, second: SSAValue, size: Dim | None) -> SSAValue:
        kind = tensor(dtype_of(first), (*shape[:width], size, *shape[width + 1 :]))
        return b.create("Concat", [first, second], {"axis": grows}, [kind]).results[0]

    scales = joined(past_scales, new_scales, 1)
    if to.is_integer:
        codes = joined(past, new, shape[width])
        whole = dequantize_to(b, dtype, codes, scales)
    else:  # ONNX's Concat takes no FP8. Going through f32 with a scale of 1 changes no code.
        one = b.constant(1, DType.F32)
        before, added = (b.op("quant.dequantize", each, one) for each in (past, new))
        wide = joined(before, added, shape[width])
        codes = b.op("quant.quantize", wide, one, to=to)
        whole = b.cast(b.op("Mul", wide, scales), dtype)

    outputs = [*zip(end.operands, end.names, end.types, strict=True)]
    states: dict[str, str] = {}
    for index, (value, name, kind) in enumerate([*outputs]):
        if value is concat.results[0]:
            codes_type, scales_type = types_of(kind)
            states[name] = namer.fresh(f"{name}_scale")
            outputs[index] = codes, name, codes_type
            outputs.append((scales, states[name], scales_type))
    Builder(end).insert(ReturnOp.of(*zip(*outputs, strict=True)))
    erase(end)
    replace(concat, [whole])
    _describe(graph, {name_of(past) or "": name_of(past_scales) or ""} | states)


def _describe(graph: GraphOp, scales: dict[str, str]) -> None:
    """The port of scales for each port in `scales` is divided and carried as that one is."""
    split, turns = graph.split, graph.interleaved
    graph.split = {**split, **{scales[n]: how for n, how in split.items() if n in scales}}
    graph.interleaved = {**turns, **{scales[n]: how for n, how in turns.items() if n in scales}}
    if (generation := graph.generation) is not None:
        own = (state for state in generation.states if {state.input, state.output} <= {*scales})
        more = (StatePair(scales[state.input], scales[state.output], state.grows) for state in own)
        graph.generation = structs.replace(generation, states=(*generation.states, *more))
