"""What a plugin may import to write a pass, a target, a lowering or a row of the op table."""

from ..ir.builder import Builder
from ..ir.edit import replace
from ..ir.factors import Factor, FactorMap, Role
from ..ir.types import dtype_of, shape_of
from ..lowering.legalize import Target
from ..rewrite.passes import Pass
from ..rewrite.rules import RuleSet

__all__ = [
    "Builder",
    "Factor",
    "FactorMap",
    "Pass",
    "Role",
    "RuleSet",
    "Target",
    "dtype_of",
    "replace",
    "shape_of",
]
