"""Copies the shared quantized weights that TensorRT's builder cannot take.

It merges matmuls that read one activation, such as Q, K and V, and fails or crashes if it merges
the same quantized weights twice, as it would in ALBERT's layers.
"""

from __future__ import annotations

from collections import Counter
from typing import Final

from ...base.weights import Weight
from ...base.weights.packing import Copy
from ...dialects.quant.ops import DequantizeOp
from ...ir.builder import Builder
from ...ir.graph import GraphOp, ops_of
from ...ir.lookup import op_class
from ...ir.names import name_of
from ...ir.query import origin_of, path_to, producer, weight_of
from ...ir.types import type_of

_CARRIERS: Final = ("Cast", "Reshape", "Transpose")


def separate_shared_weights(graph: GraphOp) -> None:
    matmuls = ops_of(graph, op_class("MatMul"), op_class("Gemm"))
    siblings, readers = Counter(op.operands[0] for op in matmuls), Counter[Weight]()
    for matmul in matmuls:
        x, w, *rest = matmul.inputs
        first = producer(origin_of(matmul.operands[1], *_CARRIERS))
        if not isinstance(first, DequantizeOp) or siblings[matmul.operands[0]] < 2:
            continue
        if (data := weight_of(first.q)) is None:
            continue
        if readers[data]:
            b = Builder(matmul)
            w = b.constant(Copy(data, readers[data]), name=name_of(first.q))
            for op in (first, *path_to(matmul.operands[1], *_CARRIERS)):
                types = [type_of(op.results[0])]
                [w] = b.create(op.kind, [w, *op.inputs[1:]], op.attrs, types).results
            matmul.set_inputs([x, w, *rest])
        readers[data] += 1
