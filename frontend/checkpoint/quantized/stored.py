"""Joins the stored tensors of each quantized weight into one float weight."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Final

from ....base.dtypes import DType
from ....base.errors import MeshwrightError, Place
from ....base.weights import File, Weight
from ..folder import CONFIG, SCHEME_FILES
from .configuration import Quantization
from .layouts import Layout
from .schemes import Module
from .tensors import Tensors, module_of

_FOR_ACTIVATIONS: Final = (
    *(f".{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point")),
    *(f".{side}_{part}" for side in "qkv" for part in ("scale", "zero_point")),
    *(".input_global_scale", ".activation_scale", ".kv_scale", ".k_bias", ".v_bias"),
)
"""The ends of the keys that say how to round activations and the KV cache."""


def float_weights(
    quantization: Quantization, files: Mapping[str, File], dtype: DType
) -> dict[str, Weight]:
    """The tensors by the keys that they would have in a float checkpoint."""
    scheme, weights, used = quantization.scheme, dict[str, Weight](), set[str]()
    markers = {layout.marker for layout in scheme.all_layouts()}
    with quantization.placing_errors():
        for name in dict.fromkeys(_weight_names(files, markers)):
            tensors = Tensors(name, dtype, dtype, files)
            layouts = scheme.layouts(Module(module_of(name)))
            weights[name], keys = _first_that_fits(layouts, tensors)
            used |= keys
    rest = {k: file for k, file in files.items() if not (k in used or k.endswith(_FOR_ACTIVATIONS))}
    for key, file in rest.items():
        if file.dtype.is_narrow or (file.dtype.is_integer and key.endswith(".weight")):
            raise MeshwrightError(f"{key} is {file.dtype}, but has no scale", Place(str(file.path)))
    return rest | weights


def check_not_quantized(files: Mapping[str, File]) -> None:
    """For a checkpoint without a scheme, whose codes would be taken for its weights' values."""
    scaled = {key.rpartition(".")[0] for key in files if "scale" in key.rpartition(".")[2]}
    for key, file in files.items():
        has_scale = file.dtype.is_narrow and module_of(key) in scaled
        if key.endswith(".weight") and (has_scale or file.dtype.is_integer):
            raise MeshwrightError(
                f"{key} is quantized to {file.dtype}, but nothing says how; {CONFIG} needs its "
                f"quantization_config, or the folder its {' or '.join(SCHEME_FILES)}",
                Place(str(file.path)),
            )


def _weight_names(files: Mapping[str, File], markers: set[str]) -> Iterable[str]:
    for key in files:
        for marker in filter(key.endswith, markers):
            name = key.removesuffix(marker) + ".weight" * marker.startswith(".")
            # Other tensors end in `_scale` too, such as a model's own `logit_scale`.
            if name.endswith(".weight") or name in files or marker == "_blocks":
                yield name


def _first_that_fits(layouts: Iterable[Layout], tensors: Tensors) -> tuple[Weight, set[str]]:
    faults: list[MeshwrightError] = []
    for layout in sorted(layouts, key=lambda each: not tensors.has(each.marker, True)):
        attempt = replace(tensors, used=set())
        try:
            return layout.stored(attempt), attempt.used
        except MeshwrightError as fault:
            faults.append(fault)
    raise faults[0]
