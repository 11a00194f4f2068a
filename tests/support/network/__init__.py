"""Evaluates in numpy the network that TensorRT's parser builds from a file, without a GPU.

Each layer does what TensorRT's reference says of it. That shows where the parser reads a file
differently from ONNX, and says nothing about kernels.
"""

from . import layout, numeric, windows  # noqa: F401 - They fill the table of layers.
from .evaluation import Network, Refusal, built_results
from .layers import Undefined, Unjudged

__all__ = ["Network", "Refusal", "Undefined", "Unjudged", "built_results"]
