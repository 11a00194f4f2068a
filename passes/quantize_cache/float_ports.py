"""Gives a graph with a quantized cache its float ports back, for comparing it with its source."""

from __future__ import annotations

from ...base.dtypes import DType
from ...dialects.quant.build import dequantize_to, dynamic_quantize
from ...ir.builder import Builder
from ...ir.edit import erase, redirect
from ...ir.graph import GraphOp, ReturnOp
from ...ir.names import name_of
from ...ir.stages import input_types, output_types
from ...ir.types import TensorType, dtype_of, stated_dims, tensor
from ...ir.xdsl_internals import set_type
from .narrowing import SCALES


def restore_float_ports(graph: GraphOp, source: GraphOp) -> None:
    """The cache is rounded as it enters, which is what earlier steps would have done to it."""
    inputs, floats = {name_of(value): value for value in graph.block.args}, input_types(source)
    for name, kind in floats.items():
        if f"{name}{SCALES}" in floats or (scales := inputs.get(f"{name}{SCALES}")) is None:
            continue
        past, b = inputs[name], Builder.after(inputs[name])
        to, shape, uses = dtype_of(past), stated_dims(past), list(past.uses)
        set_type(past, tensor(kind.dtype if isinstance(kind, TensorType) else DType.F32, shape))
        width = [axis for axis, size in enumerate(stated_dims(scales)) if size != shape[axis]]
        codes, own = dynamic_quantize(b, b.cast(past, DType.F32), to, width or [-1])
        redirect(uses, codes)
        redirect(list(scales.uses), own)
        graph.block.erase_arg(scales)

    end, kinds = graph.terminator, output_types(source)
    b, outputs = Builder(end), dict(zip(end.names, end.operands, strict=True))
    for name, kind in kinds.items():
        scales = None if f"{name}{SCALES}" in kinds else outputs.pop(f"{name}{SCALES}", None)
        if scales is not None and isinstance(kind, TensorType):
            outputs[name] = dequantize_to(b, kind.dtype, outputs[name], scales)
    b.insert(ReturnOp.of([*outputs.values()], [*outputs]))
    erase(end)
    ports = {*floats, *kinds}
    graph.split = {name: how for name, how in graph.split.items() if name in ports}
    graph.interleaved = {name: how for name, how in graph.interleaved.items() if name in ports}
    graph.generation = source.generation
