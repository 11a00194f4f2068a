"""What `xdsl-opt` finds through the entry-point group `xdsl.universe`: the registered dialects."""

from __future__ import annotations

from functools import partial
from typing import Final

from xdsl.universe import Universe

from ..base.registry import registry

# Asking each dialect for its name would import them all whenever xdsl-opt starts.
_RENAMED: Final = {"quant": "mw_quant", "tensor": "mw_tensor"}

UNIVERSE: Final = Universe(
    all_dialects={
        _RENAMED.get(prefix, prefix): partial(registry().dialects.__getitem__, prefix)
        for prefix in registry().dialects
    }
)
