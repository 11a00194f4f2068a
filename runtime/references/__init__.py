"""Reference implementations of ops that onnxruntime lacks. Importing a module registers its ops.

A reference is decorated with `@reference("OpName")`, and called as `function(attributes,
*operands)`.
"""

from . import grid_sample, plugin, quant
from .registry import Kernel, find_kernel

__all__ = ["Kernel", "find_kernel", "grid_sample", "plugin", "quant"]
