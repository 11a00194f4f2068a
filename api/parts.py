"""Registers Meshwright's own parts. Each is imported only when it is used."""

from __future__ import annotations

from typing import Final

from ..base.registry import Registry

_DIALECTS: Final = {
    "onnx": "tensor.standard:ONNX",
    "tensor": "tensor.grouped:TENSOR",
    "collective": "collective.ops:COLLECTIVE",
    "quant": "quant.ops:QUANT",
    "memory": "memory.ops:MEMORY",
}

_PASSES: Final = {
    "assign-phases": "passes.stream_memory.assign_phases:AssignPhases",
    "auto-shard": "passes.auto_shard:AutoShard",
    "calibrate": "passes.calibrate:Calibrate",
    "canonicalize": "passes.canonicalize:Canonicalize",
    "cp-shard": "passes.cp_shard:CpShard",
    "cut-ops": "passes.stream_memory.cut_ops:CutOps",
    "decompose-contrib": "passes.decompose_contrib:DecomposeContrib",
    "ep-shard": "passes.ep_shard:EpShard",
    "fuse-attention": "passes.fuse_attention:FuseAttention",
    "fuse-experts": "passes.fuse_experts:FuseExperts",
    "fuse-gqa": "passes.fuse_gqa:FuseGqa",
    "fuse-kernels": "passes.fuse_kernels:FuseKernels",
    "int8-kernels": "passes.int8_kernels:Int8Kernels",
    "lower-collectives": "lowering.collectives:LowerCollectives",
    "lower-experts": "lowering.experts:LowerExperts",
    "lower-for-tensorrt": "lowering.tensorrt:LowerForTensorRT",
    "lower-fused": "lowering.fused:LowerFused",
    "lower-memory": "lowering.memory:LowerMemory",
    "lower-multi-device": "lowering.multi_device:LowerMultiDevice",
    "lower-quant": "lowering.quant:LowerQuant",
    "pp-shard": "passes.pp_shard:PpShard",
    "quantize": "passes.quantize:Quantize",
    "quantize-cache": "passes.quantize_cache:QuantizeCache",
    "recompute": "passes.stream_memory.recompute:Recompute",
    "shard-collectives": "passes.sharding.shard_collectives:ShardCollectives",
    "shard-localise": "passes.sharding.shard_localise:ShardLocalise",
    "shard-propagate": "passes.sharding.shard_propagate:ShardPropagate",
    "shard-state": "passes.stream_memory.shard_state:ShardState",
    "sink-split": "passes.sink_split:SinkSplit",
    "stream-memory": "passes.stream_memory:StreamMemory",
    "tp-shard": "passes.tp_shard:TpShard",
}

_WEIGHTS: Final = {
    "weights": ("dense", "file", "random"),
    "weights.named": ("named",),
    "weights.packing": (
        "bytes",
        "copy",
        "group_rows",
        "offset",
        "pack_rows",
        "recentre",
        "reinterpret",
        "unpack_fields",
        "unpack_rows",
    ),
    "weights.quantized": ("extreme", "quantized", "scales"),
    "weights.scaled": ("scaled",),
    "weights.varints": ("varints",),
    "weights.views": (
        "cast",
        "concat",
        "fill",
        "reciprocal",
        "repeat",
        "reshape",
        "strided",
        "take",
        "transpose",
    ),
}
"""The kinds in each module. The class of `pack_rows` is `PackRows`."""


def register(registry: Registry) -> None:
    for prefix, dialect in _DIALECTS.items():
        registry.dialects.add(prefix, f"meshwright.dialects.{dialect}")
    for name, cls in _PASSES.items():
        registry.passes.add(name, f"meshwright.{cls}")
    registry.targets.add("onnx", "meshwright.lowering.targets:ONNX")
    registry.targets.add("tensorrt", "meshwright.lowering.targets:TENSORRT")
    registry.frontends.add(".onnx", "meshwright.frontend.sources:read_onnx")
    registry.frontends.add(".pt2", "meshwright.frontend.sources:read_torch")
    for package in ("meshwright.lowering", "meshwright.passes"):
        registry.rules.add(package, package)
    for module, kinds in _WEIGHTS.items():
        for kind in kinds:
            registry.weights.add(kind, f"meshwright.base.{module}:{kind.title().replace('_', '')}")
