"""Reference implementations of ops that onnxruntime lacks. Importing a module registers its ops."""

from . import attention, plugin, quant
from .registry import Kernel, expand, find_kernel

__all__ = ["Kernel", "attention", "expand", "find_kernel", "plugin", "quant"]
