"""For tests that need a real TensorRT builder."""

import pytest
from meshwright.verify.tensorrt import is_installed

needs_tensorrt = pytest.mark.skipif(
    not is_installed(), reason="TensorRT-RTX is not installed: pip install meshwright[tensorrt]"
)
