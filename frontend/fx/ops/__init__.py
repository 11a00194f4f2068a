"""The converters, one file for each family of ops.

A converter takes a `Call` and the op's arguments as torch's schema names and orders them. It need
not cast its result: the importer does, to the type that torch recorded.
"""

from importlib import import_module

for _family in (
    "activation",
    "arithmetic",
    "attention",
    "backward",
    "collective",
    "complex_numbers",
    "control",
    "convolution",
    "creation",
    "indexing",
    "layout",
    "loss",
    "matmul",
    "normalisation",
    "numbers",
    "pooling",
    "random",
    "recurrent",
    "reduction",
    "resampling",
    "scatter",
    "slicing",
    "transformer_engine",
    "unary",
):
    import_module(f"{__name__}.{_family}")
