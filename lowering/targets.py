"""The targets that Meshwright ships."""

from __future__ import annotations

from typing import Final, Literal, TypeAlias

from .legalize import Target
from .opset import BASE_OPSET

TargetOption: TypeAlias = Literal["onnx", "tensorrt"]
"""The option of a pass that lowers in one way for each of them."""

_EXPERT_OPS: Final = ("MatMul", "Einsum", "Gemm", "tensor.")
_ROUTED_OPS: Final = ("GroupedMatMul", "tensor.routed_matmul")
_FUSED_OPS: Final = ("tensor.", "SwiGLU", "Split")
_QUANT_OPS: Final = (
    *("quant.", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger"),
    *("com.microsoft::MatMulNBits", "trt::TRT_", "::TRT_"),
)

ONNX: Final = Target(
    "onnxruntime",
    {
        "fuse-experts{keep=kernels,fixed-groups quiet}": _EXPERT_OPS,
        "lower-memory": ("memory.",),
        "lower-experts": _ROUTED_OPS,
        "lower-fused": (*_FUSED_OPS, "ScatterElements"),
        "lower-quant": _QUANT_OPS,
        "lower-multi-device": ("trt::Attention",),
        "lower-collectives": ("collective.",),
    },
    stops_at_opset_21=frozenset(
        {"Bernoulli", "GlobalLpPool", "MaxRoiPool", "Multinomial", "RoiAlign"}
        | {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    ),
)

TENSORRT: Final = Target(
    "TensorRT",
    {
        "fuse-experts{keep=fixed-groups quiet}": (
            *_EXPERT_OPS,
            "com.microsoft::MoE",
            "com.microsoft::QMoE",
        ),
        "lower-memory{target=tensorrt}": ("memory.",),
        "lower-experts{target=tensorrt}": _ROUTED_OPS,
        "lower-fused{target=tensorrt}": _FUSED_OPS,
        "lower-quant{target=tensorrt}": (*_QUANT_OPS, "com.microsoft::GatherBlockQuantized"),
        "lower-multi-device{target=tensorrt}": ("trt::Attention",),
        "lower-collectives": ("collective.",),
        "decompose-contrib": ("com.microsoft::", "::"),
        "lower-for-tensorrt": ("",),
    },
    highest_opset=BASE_OPSET,
    builds_with_tensorrt=True,
    writes_defaults=True,
    fusion="fuse-kernels{target=tensorrt}",
)
