"""onnxruntime's MoE and QMoE, taken apart.

Where its manual is silent, the results are those of its CPU kernels.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import differ, product
from ...base.dtypes import DType
from ...base.weights import Weight, views
from ...base.weights.packing import Recentre, UnpackRows
from ...dialects.quant.build import dequantize_to
from ...dialects.tensor.factors.contrib import contrib, required
from ...dialects.tensor.routing import repeated, routed_bias
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_dims, weight_of
from ...ir.types import dtype_of
from ...rewrite.passes import Session
from ...rewrite.rules.builtins import dim
from .pieces import permuted
from .trial import attempt

KERNELS: Final = tuple(contrib("MoE QMoE"))
_ELEMENTS: Final = {2: DType.U2, 4: DType.U4, 8: DType.U8}
_INT8_ACTIVATIONS: Final = 4
"""The `accuracy_level` at which QMoE runs blocks of 8-bit weights, whatever it is asked for."""


def fuse_kernels(graph: GraphOp, session: Session) -> int:
    def build(op: Op, b: Builder) -> SSAValue:
        try:
            return _Kernel(op, b).result()
        except Declined as error:
            session.remark(op, f"{op.kind} stays as it is: {error}")
            raise

    return sum(attempt(op, partial(build, op)) for op in graph.ops if op.kind in KERNELS)


class _Kernel:
    def __init__(self, op: Op, b: Builder) -> None:
        self.op, self.b, self.is_quantized = op, b, op.kind.endswith("QMoE")
        self.x, self.logits = required(op, "input"), required(op, "router_probs")
        self.count = _static(required(op, "fc1_weights"))[0]
        self.choices = op.attr("k", 1)
        if not isinstance(self.choices, int) or not 1 <= self.choices <= self.count:
            raise op.error(f"k must be from 1 to the {self.count} experts, not {self.choices}")
        for switch in ("use_sparse_mixer", "swiglu_limit_after_activation"):
            if op.attr(switch):
                raise Declined(f"{switch} is not supported")
        if self.is_quantized and op.attr("quant_type", "int") != "int":
            raise Declined(f"its weights are {op.attr('quant_type')}, and not integers")
        if op.attr("weights_prepacked") == 1:
            raise Declined("its weights are packed for one provider")

    def result(self) -> SSAValue:
        b, op, (*lead, width) = self.b, self.op, known_dims(self.x)
        tokens = product(lead) or 0
        if not isinstance(width, int) or differ(dim(self.logits, 1), self.count):
            raise Declined("its width is not fixed, or it has only some of the router's experts")
        weights, chosen = self._routing(b.reshape(self.logits, [tokens, self.count]))
        experts = b.reshape(chosen, [tokens * self.choices])
        x = repeated(b, b.reshape(self.x, [tokens, width]), self.choices)
        up = self._linear(3, x, experts) if op.input("fc3_weights") else None
        y = self._linear(2, self._activation(self._linear(1, x, experts), up), experts)
        if known_dims(y)[1] != width:
            raise op.error(f"fc2 gives {known_dims(y)[1]} features, but the input has {width}")
        weights = b.reshape(b.cast(weights, dtype_of(y)), [tokens, self.choices, 1])
        terms = b.op("Mul", b.reshape(y, [tokens, self.choices, width]), weights)
        return b.reshape(b.op("ReduceSum", terms, [1], keepdims=0), [*lead, width])

    def _routing(self, logits: SSAValue) -> tuple[SSAValue, SSAValue]:
        """Each token's weights and experts. In a tie the kernels take the later expert."""
        b, op, logits = self.b, self.op, self.b.cast(logits, DType.F32)
        backwards = b.constant(list(range(self.count))[::-1], DType.I64)
        scores = b.op("Gather", logits, backwards, axis=1)
        best, places = b.create("TopK", [scores, [self.choices]], {"axis": 1}, 2).results
        chosen, normalises = b.op("Gather", backwards, places), op.attr("normalize_routing_weights")
        if self.is_quantized and (given := op.input("router_weights")) is not None:
            table = b.reshape(b.cast(given, DType.F32), known_dims(logits))
            weights = b.op("GatherElements", table, chosen, axis=1)
            zero = b.like(0, weights)
            if normalises:
                total = b.op("ReduceSum", weights, [1])
                weights = b.op(
                    "Where", b.op("Equal", total, zero), zero, b.op("Div", weights, total)
                )
            return b.op("Max", weights, zero), chosen
        if normalises or self.is_quantized:
            return b.op("Softmax", best, axis=1), chosen
        return b.op("GatherElements", b.op("Softmax", logits, axis=1), chosen, axis=1), chosen

    def _linear(self, layer: int, x: SSAValue, experts: SSAValue) -> SSAValue:
        b, inner = self.b, known_dims(x)[1]
        assert isinstance(inner, int)
        stored, bias = required(self.op, f"fc{layer}_weights"), self.op.input(f"fc{layer}_bias")
        if self.is_quantized:
            w = self._dequantized(layer, stored, inner)
        else:
            rows = self._as_rows(stored, inner)
            w = permuted(b, stored, rows, [0, 2, 1], [self.count, inner, rows[1]])
        y = b.op("tensor.routed_matmul", x, w, experts)
        return y if bias is None else routed_bias(b, y, bias, experts)

    def _as_rows(self, stored: SSAValue, length: int) -> tuple[int, int, int]:
        """The elements are in the order `[experts, N, K]`, though older models state another."""
        columns, rest = divmod(math.prod(_static(stored)), max(self.count * length, 1))
        if rest or not columns:
            raise self.op.error(f"{stored.type} does not hold {self.count} x N x {length} elements")
        return self.count, columns, length

    def _dequantized(self, layer: int, stored: SSAValue, inner: int) -> SSAValue:
        op, block = self.op, self.op.attr("block_size") or None
        bits = op.attr(f"fc{layer}_expert_weight_bits", op.attr("expert_weight_bits", 4))
        if (element := _ELEMENTS.get(bits)) is None:
            raise Declined(f"its weights have {bits} bits, and not 2, 4 or 8")
        _, columns, _ = self._as_rows(stored, inner * bits // 8)
        scales, zeros = required(op, f"fc{layer}_scales"), op.input(f"fc{layer}_zero_points")
        blocks = self._as_rows(scales, columns)[1]
        block = block or (inner // blocks if blocks > 1 else None)
        if blocks != -(-inner // (block or inner)):
            raise op.error(f"fc{layer}_scales is {scales.type}, which does not fit block_size")

        def view(value: SSAValue, *shape: int) -> Weight:
            """The constant as `[experts, *shape]`, with its last axis unpacked."""
            if (weight := weight_of(value)) is None:
                raise Declined("its quantized weights are not constants")
            if not weight.dtype.is_float:
                rows = self._as_rows(value, math.prod(shape[:-1]))
                packed = views.reshaped(weight, (self.count, *shape[:-1], rows[1]))
                weight = UnpackRows(packed, element, shape[-1])
            return views.reshaped(weight, (self.count, columns, math.prod(shape) // columns))

        data = view(stored, columns, inner)
        # Without a zero point, the data is stored plus half its range.
        parts = {stored: data if zeros else Recentre(data), scales: view(scales, columns, blocks)}
        if zeros is not None:
            parts[zeros] = view(zeros, columns, blocks) if block else view(zeros, columns)
        operands = (
            self.b.constant(views.transposed(weight, (0, 2, 1)), name=name_of(value))
            for value, weight in parts.items()
        )
        level = _INT8_ACTIVATIONS if bits == 8 else op.attr("accuracy_level", 0)
        grouping = {"axis": 1, "block": block, "accuracy_level": level} if block else {}
        return dequantize_to(self.b, dtype_of(self.x), *operands, **grouping)

    def _activation(self, h: SSAValue, up: SSAValue | None) -> SSAValue:
        b, op, kind = self.b, self.op, self.op.attr("activation_type", "relu")
        if kind in ("swiglu", "geglu") and up is None:
            h, up = self._halves(h)
        if kind == "swiglu" and up is not None:
            if (limit := op.attr("swiglu_limit", math.inf)) != math.inf:
                h = b.op("Min", h, b.like(limit, h))
                up = b.op("Clip", up, b.like(-limit, h), b.like(limit, h))
            if beta := op.attr("activation_beta"):
                up = b.op("Add", up, b.like(beta, h))
            h = b.op("Mul", h, b.op("Sigmoid", b.times(h, op.attr("activation_alpha", 1))))
        elif kind == "silu":
            h = b.op("Mul", h, b.op("Sigmoid", h))
        elif kind in ("gelu", "geglu"):
            h = b.op("Gelu", h, approximate="tanh")
        elif kind in ("relu", "relu2"):
            h = b.op("Relu", h)
            h = h if kind == "relu" else b.op("Mul", h, h)
        elif kind != "identity":
            raise Declined(f'the activation "{kind}" is unknown')
        return h if up is None else b.op("Mul", h, up)

    def _halves(self, h: SSAValue) -> tuple[SSAValue, SSAValue]:
        """The gate and the linear part, which alternate, or follow each other."""
        b, (rows, width), fusion = self.b, known_dims(h), self.op.attr("swiglu_fusion")
        if fusion not in (1, 2) or width % 2:
            raise Declined("a gated activation needs fc3, or swiglu_fusion")
        if fusion == 2:
            gate, up = b.split(h, 1, [width // 2] * 2)
        else:
            gate, up = (b.op("Slice", h, [first], [width], [1], [2]) for first in (0, 1))
        return b.reshape(gate, [rows, width // 2]), b.reshape(up, [rows, width // 2])


def _static(value: SSAValue) -> tuple[int, ...]:
    shape = tuple(size for size in known_dims(value) if isinstance(size, int))
    if not shape or shape != known_dims(value):
        raise Declined("the shapes of its weights are not fixed")
    return shape
