"""Tells from the configuration alone how a dry run's weights would be stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ....base.dtypes import DType
from ....base.weights import Weight
from ....base.weights.named import Named
from ....ir.core_ops import ConstantOp
from ....ir.graph import graphs, ops_of
from ....ir.query import users
from .configuration import Quantization
from .layouts import turned
from .schemes import Module
from .tensors import Tensors


def predictor(
    quantization: Quantization, modules: Mapping[str, Module], traced: ModuleOp, own_dtype: DType
) -> Callable[[Named], Weight]:
    """`modules` has the module of each parameter that a library might quantize."""
    scheme = quantization.scheme
    inputs_first = {
        op.weight
        for graph in graphs(traced)
        for op in ops_of(graph, ConstantOp)
        if _is_multiplied_as_it_is(op.results[0])
    }

    def predict(weight: Named) -> Weight:
        if (module := modules.get(weight.name)) is None:
            return weight
        is_turned = weight in inputs_first
        shape = (turned(weight) if is_turned else weight).static_shape
        with quantization.placing_errors():
            if not scheme.covers(module._replace(outputs=shape[-2])):
                return weight
            tensors = Tensors(weight.name, weight.dtype, own_dtype)
            stored = scheme.layouts(module)[0].read(tensors, shape)
        return turned(stored) if is_turned else stored

    return predict


def _is_multiplied_as_it_is(value: SSAValue) -> bool:
    """Whether the weight is `[..., K, N]`. torch's Linear transposes its own first."""
    products = ("MatMul", "tensor.routed_matmul")
    return any(op.kind in products and op.operands[1] is value for op in users(value))
