"""A plugin for one custom op: opt-tool --load-plugin examples/squared_relu.py ..."""

import numpy as np


def kernel(attributes, x):
    return np.square(np.maximum(x, 0)).astype(x.dtype)


def in_standard_ops(builder, x, **attributes):
    positive = builder.op("Relu", x)
    return builder.op("Mul", positive, positive)


def register(registry):
    registry.add_op(
        "trt::SquaredRelu",
        factors="elementwise",
        kernel=kernel,
        lowering={"onnx": in_standard_ops},  # For TensorRT it stays as it is.
    )
