"""Copies the shared quantized weights that TensorRT's builder cannot take.

It merges matmuls that read one activation, such as Q, K and V, and fails or crashes if it merges
the same quantized weights twice, as it would in ALBERT's layers.
"""

from __future__ import annotations

from collections import Counter
from typing import Final

from xdsl.ir import SSAValue

from ...base.weights import Weight
from ...base.weights.packing import Copy
from ...ir.builder import Builder
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import producer, weight_of
from ...ir.types import type_of
from .standard import ops_of

_CARRIERS: Final = ("Cast", "Reshape", "Transpose")


def separate_shared_weights(graph: GraphOp) -> None:
    matmuls = ops_of(graph, "MatMul", "Gemm")
    siblings, readers = Counter(op.operands[0] for op in matmuls), Counter[Weight]()
    for matmul in matmuls:
        x, w, *rest = matmul.inputs
        path = _path_to(matmul.operands[1])
        data = weight_of(path[0].operands[0]) if path else None
        if data is None or siblings[matmul.operands[0]] < 2:
            continue
        if readers[data]:
            b = Builder(matmul)
            w = b.constant(Copy(data, readers[data]), name=name_of(path[0].operands[0]))
            for op in path:
                types = [type_of(op.results[0])]
                [w] = b.create(op.kind, [w, *op.inputs[1:]], op.attrs, types).results
            matmul.set_inputs([x, w, *rest])
        readers[data] += 1


def _path_to(value: SSAValue) -> list[Op]:
    """The ops from a dequantize up to `value`; none if it is not dequantized."""
    path: list[Op] = []
    while (op := producer(value, *_CARRIERS)) is not None:
        path.append(op)
        value = op.operands[0]
    op = producer(value, "quant.dequantize")
    return [] if op is None else [op, *reversed(path)]
