"""The op table: one einsum-like rule per op, read by type inference, sharding and split sinking."""

from importlib import import_module

from .inference import infer, result_types
from .rule import Axis, Factor, Layout, Role, Rule, Sum, factors, has_row, rule_of

__all__ = [
    "Axis",
    "Factor",
    "Layout",
    "Role",
    "Rule",
    "Sum",
    "factors",
    "has_row",
    "infer",
    "result_types",
    "rule_of",
]

for _rows in (
    "attention",
    "collective",
    "contraction",
    "contrib",
    "contrib_attention",
    "control",
    "elementwise",
    "fused",
    "indexing",
    "layout",
    "normalisation",
    "plugin",
    "quant",
    "resampling",
    "slicing",
    "window",
):
    import_module(f"{__name__}.{_rows}")
