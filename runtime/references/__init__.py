"""Reference implementations of ops that onnxruntime lacks. Importing a module registers its ops."""

from . import plugin, quant
from .registry import Kernel, find_kernel

__all__ = ["Kernel", "find_kernel", "plugin", "quant"]
