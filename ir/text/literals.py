"""Writes types, shardings, weights and attribute values. `grammar` reads them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Final, cast

import numpy as np

from ...base.dims import Expr, PerRank
from ...base.dtypes import DTYPE_NAMES, DType
from ...base.strings import quote
from ...base.weights import WEIGHT_KINDS, Dense, Leaf, Weight
from ..sharding import Cut, Sharding
from ..types import ContainerType, TensorType, ValueType

CONTAINERS: Final = ("seq", "optional", "sparse", "map", "remote", "none")
KEYWORDS: Final = frozenset({*DTYPE_NAMES, *CONTAINERS, "inf", "nan", "true", "false", "shard"})

_IDENTIFIER: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_LISTED_ELEMENTS: Final = 64


def format_key(name: str) -> str:
    return name if _IDENTIFIER.fullmatch(name) else quote(name)


@lru_cache(maxsize=1 << 12)
def format_type(kind: ValueType) -> str:
    if isinstance(kind, ContainerType):
        name, elements = kind.data
        return f"{name}<{', '.join(map(format_type, elements))}>" if elements else name
    dims = (
        "*" if kind.shape is None else ", ".join("?" if d is None else str(d) for d in kind.shape)
    )
    return f"{kind.dtype}[{dims}]" + (f" {format_sharding(kind.sharding)}" if kind.sharding else "")


def format_sharding(sharding: Sharding) -> str:
    """`shard<tp, 2 = [0:1 | 1:2] of 2 x 64>`, `shard<cp, 0 = B x [2 chunks] of S>`."""
    words = [format_key(sharding.mesh_axis)]
    words += [f"{axis} = {_format_cut(cut)}" for axis, cut in sharding.cuts]
    words += [f"partial {sharding.partial}"] if sharding.partial else []
    return f"shard<{', '.join(words)}>"


def _format_cut(cut: Cut) -> str:
    parts = f"{cut.ranks} chunks"
    if cut.parts is not None:
        parts = " | ".join(", ".join(f"{a}:{b}" for a, b in ranges) for ranges in cut.parts)
    outer = "" if cut.outer == 1 else f"{cut.outer} x "
    return f"{outer}[{parts}] of {cut.extent}" + ("" if cut.inner == 1 else f" x {cut.inner}")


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
        start = _IDENTIFIER.match(str(value).lstrip("-"))
        plain = str(value)[0] != '"' and not (start and start[0] in {*KEYWORDS, *WEIGHT_KINDS})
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
