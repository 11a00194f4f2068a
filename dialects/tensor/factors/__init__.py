"""The op table: one einsum-like rule per op, read by type inference, sharding and split sinking."""

from importlib import import_module

for _rows in (
    "attention",
    "contraction",
    "contrib",
    "contrib_attention",
    "control",
    "elementwise",
    "grouped",
    "indexing",
    "layout",
    "normalisation",
    "plugin",
    "resampling",
    "slicing",
    "window",
):
    import_module(f"{__name__}.{_rows}")
import_module("meshwright.dialects.collective.factors")
import_module("meshwright.dialects.quant.factors")
