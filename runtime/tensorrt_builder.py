"""Builds one model with TensorRT-RTX, which needs no GPU for that.

This is a program, run in a process of its own because the builder can crash. It reads a request
as JSON from standard input, and prints the list of faults as JSON on its last line.
"""

from __future__ import annotations

import json
import sys
from importlib import import_module
from typing import Any, Final

PACKAGE: Final = "tensorrt_rtx_bindings"
ARCHITECTURE: Final = "SM120"


def build(request: dict[str, Any]) -> list[str]:
    """The faults. `shapes` and `values` give each input's least and greatest, for the profile."""
    trt: Any = import_module(PACKAGE)
    faults: list[str] = []

    def log(_: object, severity: Any, message: str) -> None:
        # Without a driver, every call to CUDA is logged as an error, and does no harm.
        if int(severity) <= int(trt.ILogger.ERROR) and "catchCudaError" not in message:
            faults.append(message)

    logger = type("Logger", (trt.ILogger,), {"log": log})()
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(request["model"]):
        errors = map(parser.get_error, range(parser.num_errors))
        return [f"{e.node_name()} ({e.node_operator()}): {e.desc()}" for e in errors][:1] or faults
    if request["parse_only"]:
        return []
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor and tensor.name in request["values"]:
            low, high = request["values"][tensor.name]
            profile.set_shape_input(tensor.name, low, high, high)
        elif -1 in tuple(tensor.shape) and tensor.name in request["shapes"]:
            low, high = request["shapes"][tensor.name]
            profile.set_shape(tensor.name, low, high, high)
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(trt.ComputeCapability, ARCHITECTURE), 0)
    if builder.build_serialized_network(network, config) is None:
        return faults or ["the builder gave no reason"]
    return []


if __name__ == "__main__":
    reasons = build(json.load(sys.stdin))
    print("\n" + json.dumps(reasons))
    sys.exit(bool(reasons))
