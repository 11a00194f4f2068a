"""Writes weights and attribute values as text."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final, cast

import numpy as np

from ..base.dims import Expr, PerRank
from ..base.dtypes import DTYPE_NAMES, DType
from ..base.registry import registry
from ..base.strings import quote
from ..base.weights import Dense, Leaf, Weight
from .sharding import Sharding
from .sharding_text import format_sharding
from .tokens import IDENTIFIER, format_key
from .types import CONTAINERS, ContainerType, TensorType, format_type

KEYWORDS: Final = frozenset({*DTYPE_NAMES, *CONTAINERS, "inf", "nan", "true", "false", "shard"})

_LISTED_ELEMENTS: Final = 64


def format_float(value: float, dtype: DType = DType.F32) -> str:
    """The shortest text that reads back as the same value of `dtype`."""
    if not math.isfinite(value):
        return str(value)
    text = repr(value) if dtype is DType.F64 else str(np.float32(value))
    if dtype is not DType.F64 and np.float32(float(text)) != np.float32(value):
        text = repr(value)
    return text if "." in text else text.replace("e", ".0e")


def format_literal(value: Any, folder: Path | None = None) -> str:
    """Paths below `folder` are written relative to it."""
    if isinstance(value, int | PerRank):
        return str(value)
    if isinstance(value, float):
        return format_float(value)
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, tuple):
        return f"[{', '.join(format_literal(v, folder) for v in cast('tuple[Any, ...]', value))}]"
    if isinstance(value, Expr):
        start = IDENTIFIER.match(str(value).lstrip("-"))
        plain = str(value)[0] != '"' and not (
            start and start[0] in {*KEYWORDS, *registry().weights}
        )
        return str(value) if plain else f"({value})"
    if isinstance(value, Path):
        inside = folder is not None and value.is_relative_to(folder)
        return quote((value.relative_to(folder) if inside and folder else value).as_posix())
    if isinstance(value, Weight):
        return format_weight(value, folder)
    if isinstance(value, Sharding):
        return format_sharding(value)
    if isinstance(value, TensorType | ContainerType):
        return format_type(value)
    return format_mapping(value, folder)


def format_mapping(items: Mapping[str, Any], folder: Path | None) -> str:
    entries = (f"{format_key(k)} = {format_literal(v, folder)}" for k, v in items.items())
    return f"{{{', '.join(entries)}}}"


def format_weight(weight: Weight, folder: Path | None, *, typed: bool = True) -> str:
    """Without `typed`, a leaf leaves its element type and shape to the op's result."""
    words = [format_literal(v, folder) for v in weight.arguments[:2]]
    if isinstance(weight, Dense):
        elements = _format_elements(weight)
        return f"dense({', '.join(words)}, {elements})" if typed else elements
    words = words if typed or not isinstance(weight, Leaf) else []
    words += [format_literal(v, folder) for v in weight.arguments[2:]]
    return f"{weight.kind}({', '.join(words)})"


def _format_elements(weight: Dense) -> str:
    """A scalar, a flat list, or for long data and whatever numbers cannot spell, `"0x..."`."""
    dtype = weight.dtype
    if isinstance(weight.data, tuple):
        return format_literal(weight.data)
    if math.prod(weight.dims) <= _LISTED_ELEMENTS and dtype not in (DType.C64, DType.C128):
        flat = weight.array().reshape(-1)
        if dtype.is_float:
            with np.errstate(invalid="ignore"):  # A signalling NaN.
                words = [format_float(v, dtype) for v in flat.astype(np.float64).tolist()]
            spelled = Dense.of([float(word) for word in words], dtype)
        else:
            numbers = flat.astype(np.int64).tolist() if dtype.bits < 8 else flat.tolist()
            words, spelled = [str(v).lower() for v in numbers], Dense.of(numbers, dtype)
        if spelled.data == weight.data:
            return f"[{', '.join(words)}]" if weight.dims else words[0]
    return f'"0x{weight.data.hex()}"'
