"""Reference implementations of ops that onnxruntime lacks. Importing a module registers its ops."""

from . import plugin, quant
from .attention import expand
from .registry import Kernel, find_kernel

__all__ = ["Kernel", "expand", "find_kernel", "plugin", "quant"]
