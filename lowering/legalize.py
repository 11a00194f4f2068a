"""Rewrites a graph, step by step, until it holds only what a target's files can express."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Final, Literal, TypeAlias

from ..base.errors import Diagnostic, MeshwrightError
from ..ir.edit import remove_dead
from ..ir.graph import GraphOp, walk

Target: TypeAlias = Literal["onnx", "tensorrt"]


@dataclass(frozen=True)
class Step:
    """A function that edits a graph in place, and may return remarks. It is imported on use."""

    name: str
    function: str
    """`module:function`, relative to this package."""
    ops: tuple[str, ...] = ("",)
    """The step runs if the kind of some op starts with one of these."""


_QUANT_OPS: Final = (
    *("quant.", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger"),
    *("com.microsoft::MatMulNBits", "trt::TRT_", "::TRT_"),
)
_FUSED_OPS: Final = ("tensor.", "SwiGLU", "Split")
_FUSED: Final = Step("lower-fused", "fused:lower_fused", _FUSED_OPS)
_TENSORRT_FUSED: Final = Step("lower-fused", "fused:lower_fused_for_tensorrt", _FUSED_OPS)
_ONNX_QUANT: Final = Step("lower-quant", "quant.onnxruntime:lower_quant", _QUANT_OPS)
_TENSORRT_QUANT: Final = Step("lower-quant", "quant.tensorrt:lower_quant", _QUANT_OPS)
_MULTI_DEVICE: Final = Step(
    "lower-multi-device", "multi_device:gather_keys_and_values", ("trt::Attention",)
)
_COLLECTIVES: Final = Step("lower-collectives", "collectives:lower_collectives", ("collective.",))
_CONTRIB: Final = Step(
    "decompose-contrib", ".passes.decompose_contrib:decompose_contrib", ("com.microsoft::", "::")
)
_TENSORRT: Final = Step("lower-for-tensorrt", "tensorrt:lower_for_tensorrt")
_MEMORY: Final = Step("lower-memory", "memory:lower_memory", ("memory.",))
_TENSORRT_MEMORY: Final = Step("lower-memory", "memory:lower_memory_for_tensorrt", ("memory.",))

STEPS: Final[Mapping[str, tuple[Step, ...]]] = {
    "onnx": (_MEMORY, _FUSED, _ONNX_QUANT, _MULTI_DEVICE, _COLLECTIVES),
    "tensorrt": (
        _TENSORRT_MEMORY,
        _TENSORRT_FUSED,
        _TENSORRT_QUANT,
        _COLLECTIVES,
        _CONTRIB,
        _TENSORRT,
    ),
}
"""Each target's steps, in order. They may leave `onnx.dims` and implied shapes to the writer."""


def find_function(reference: str) -> Callable[..., Any]:
    module, _, function = reference.partition(":")
    return getattr(import_module(f".{module}", __package__), function)


def legalize(
    graph: GraphOp, target: Target, on_stage: Callable[[str, GraphOp], None] | None = None
) -> list[Diagnostic]:
    """Lower `graph` in place, and return the remarks. It stays one program for all ranks."""
    if target not in STEPS:
        raise MeshwrightError(f'no target "{target}"; choose {" or ".join(STEPS)}')
    kinds = {op.kind for op in walk(graph.block)}
    remarks: list[Diagnostic] = []
    for step in STEPS[target]:
        if any(kind.startswith(step.ops) for kind in kinds):
            remarks += find_function(step.function)(graph) or []
            kinds = {op.kind for op in walk(graph.block)}
            if on_stage is not None:
                on_stage(step.name, graph)
    remove_dead(graph)
    return remarks
