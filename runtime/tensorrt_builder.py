"""Builds one model with TensorRT. TensorRT-RTX needs no GPU for that.

This is a program, run in a process of its own because the builder can crash. It reads a request
as JSON from standard input, and prints the list of faults as JSON on its last line.
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Container, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Final

PACKAGE: Final = "tensorrt_rtx_bindings"
ARCHITECTURE: Final = "SM120"
SIZE_INPUT: Final = "no bounds on the sizes in the input "
"""How the fault begins, for an input that needs an entry in the request's `values`."""
_MESSAGE_LENGTH: Final = 700


def run(request: dict[str, Any]) -> list[str]:
    """`build`, in a process of its own."""
    command = [sys.executable, "-P", __file__]
    done = subprocess.run(
        command, input=json.dumps(request), capture_output=True, text=True, errors="replace"
    )
    if done.returncode < 0:
        return [f"the builder crashed with signal {-done.returncode}"]
    try:
        return json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        return [f"the builder did not run: {(done.stderr.splitlines() or [''])[-1]}"]


def summary(faults: Sequence[str]) -> str:
    return " ".join("; ".join(faults).split())[:_MESSAGE_LENGTH]


def input_name(name: str, known: Container[str]) -> str:
    """The model's name for an input of TensorRT's, which renames one that is also an output."""
    return name if name in known else name.removeprefix("__")


def logger(trt: Any, faults: list[str], has_gpu: bool = False) -> Any:
    """It adds errors to `faults`."""

    def log(_: object, severity: Any, message: str) -> None:
        # Without a driver, every call to CUDA is logged as an error, and does no harm.
        if int(severity) <= int(trt.ILogger.ERROR) and (has_gpu or "catchCudaError" not in message):
            faults.append(message)

    return type("Logger", (trt.ILogger,), {"log": log})()


def build(request: dict[str, Any]) -> list[str]:
    """The faults.

    `shapes` and `values` give each input's least, usual and greatest, for the profile. The engine
    is for the GPU `device`, or else for `architecture`, and is written to any `engine`.
    """
    if "device" in request:
        import_module("cuda.bindings.runtime").cudaSetDevice(request["device"])
    trt: Any = import_module(request.get("package", PACKAGE))
    faults: list[str] = []
    builder = trt.Builder(messages := logger(trt, faults, "device" in request))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, messages)
    if not parser.parse_from_file(request["model"]):
        errors = map(parser.get_error, range(parser.num_errors))
        return [f"{e.node_name()} ({e.node_operator()}): {e.desc()}" for e in errors][:1] or faults
    if request.get("parse_only"):
        return []
    if request.get("guards_collectives"):
        guard_collectives(trt, network)
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        name = input_name(tensor.name, {*request["shapes"], *request["values"]})
        if tensor.is_shape_tensor and name in request["values"]:
            profile.set_shape_input(tensor.name, *request["values"][name])
        elif tensor.is_shape_tensor and "engine" in request:
            faults.append(SIZE_INPUT + name)
        elif -1 in tuple(tensor.shape) and name in request["shapes"]:
            profile.set_shape(tensor.name, *request["shapes"][name])
    if any(fault.startswith(SIZE_INPUT) for fault in faults):
        return faults
    config = _configuration(trt, builder, request)
    config.add_optimization_profile(profile)
    if (engine := builder.build_serialized_network(network, config)) is None:
        return faults or ["the builder gave no reason"]
    if "engine" in request:
        Path(request["engine"]).write_bytes(engine)
    return []


def _configuration(trt: Any, builder: Any, request: dict[str, Any]) -> Any:
    config, is_rtx = builder.create_builder_config(), hasattr(trt, "ComputeCapability")
    if is_rtx and (
        architecture := "CURRENT" if "device" in request else request.get("architecture")
    ):
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, architecture), 0)
    if not is_rtx:  # It would multiply f32 with ten bits of precision, as TensorRT-RTX always may.
        config.clear_flag(trt.BuilderFlag.TF32)
    if preview := getattr(trt.PreviewFeature, "MULTIDEVICE_RUNTIME_10_16", None):
        config.set_preview_feature(preview, True)
    if request.get("streams_weights"):
        config.set_flag(trt.BuilderFlag.WEIGHT_STREAMING)
    return config


def guard_collectives(trt: Any, network: Any) -> None:
    """Cast each 16-bit collective's operand to f32, and its result back."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    narrowed: dict[str, Any] = {}
    for layer in layers:
        if layer.type == trt.LayerType.DIST_COLLECTIVE:
            operand, result = layer.get_input(0), layer.get_output(0)
            if (dtype := operand.dtype) in (trt.DataType.HALF, trt.DataType.BF16):
                narrowed[result.name] = network.add_cast(result, dtype).get_output(0)
    for layer in layers:
        for index in range(layer.num_inputs):
            if (operand := layer.get_input(index)) is not None and operand.name in narrowed:
                layer.set_input(index, narrowed[operand.name])
        if layer.num_outputs and (result := layer.get_output(0)) and result.name in narrowed:
            wide = network.add_cast(layer.get_input(0), trt.DataType.FLOAT)
            layer.set_input(0, wide.get_output(0))
    for result in [network.get_output(index) for index in range(network.num_outputs)]:
        if (name := result.name) in narrowed:
            network.unmark_output(result)
            result.name, narrowed[name].name = f"{name}/wide", name
            network.mark_output(narrowed[name])


if __name__ == "__main__":
    reasons = build(json.load(sys.stdin))
    print("\n" + json.dumps(reasons))
    sys.exit(bool(reasons))
