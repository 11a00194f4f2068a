"""Weights and attribute values as text: writing them, and reading them back."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, Final, cast

import numpy as np
from xdsl.utils.mlir_lexer import MLIRTokenKind

from ..base import dims
from ..base.dims import Expr, PerRank
from ..base.dtypes import DTYPE_NAMES, DType
from ..base.errors import MeshwrightError
from ..base.registry import registry
from ..base.strings import quote
from ..base.weights import Dense, Leaf, Weight
from .sharding import Sharding, format_sharding, read_sharding
from .tokens import IDENTIFIER, STRINGS, Tokens, format_key
from .types import CONTAINERS, ContainerType, TensorType, format_type, read_type

KEYWORDS: Final = frozenset({*DTYPE_NAMES, *CONTAINERS, "inf", "nan", "true", "false", "shard"})

_LISTED_ELEMENTS: Final = 64
_FIELD_TYPES: Final[dict[str, type | tuple[type, ...]]] = {
    "int": int,
    "int | float": (int, float),
    "str": str,
    "Path": str,
    "DType": DType,
    "Weight": Weight,
}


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


def read_mapping(tokens: Tokens) -> dict[str, Any]:
    items: dict[str, Any] = {}

    def entry() -> None:
        token, key = tokens.token, tokens.key()
        if key in items:
            tokens.fail(f"'{key}' is given twice", token)
        tokens.expect("=")
        items[key] = read_literal(tokens)

    tokens.sequence("{}", entry)
    return items


def read_literal(tokens: Tokens) -> Any:
    text = tokens.token.text
    if text == "[":
        return tuple(tokens.sequence("[]", partial(read_literal, tokens)))
    if text == "{":
        return read_mapping(tokens)
    if tokens.token.kind in STRINGS:
        return tokens.string()
    if text in ("true", "false"):
        return int(tokens.advance().text == "true")
    if text == "shard":
        return read_sharding(tokens)
    if text in DTYPE_NAMES and tokens.following() != "[":
        return DTYPE_NAMES[tokens.advance().text]
    if text in DTYPE_NAMES or text in CONTAINERS:
        return read_type(tokens)
    if tokens.following() == "(" and text.isidentifier() and text not in dims.FUNCTIONS:
        return read_weight(tokens)(None)
    sign = -1 if tokens.accept("-") else 1
    if tokens.token.kind is MLIRTokenKind.FLOAT_LIT or tokens.token.text in ("inf", "nan"):
        return math.copysign(float(tokens.advance().text), sign)
    return tokens.dim(sign)


def read_weight(tokens: Tokens) -> Callable[[TensorType | None], Weight]:
    """Read a weight whose type, if it does not state one, comes later in the line."""
    token = tokens.token
    kind: type[Weight] | None = Dense
    if token.kind is MLIRTokenKind.BARE_IDENT and tokens.following() == "(":
        kind = registry().weights.get(tokens.advance().text)
        arguments = tokens.sequence("()", partial(read_literal, tokens))
    else:
        arguments = [read_literal(tokens)]
    if kind is None:
        tokens.fail(f"unknown kind of weight '{token.text}'", token)

    def finish(result: TensorType | None) -> Weight:
        short = issubclass(kind, Leaf) and len(arguments) == len(fields(kind)) - 2
        given = [result.dtype, result.shape, *arguments] if short and result else arguments
        try:
            return _make_weight(tokens, kind, given)
        except MeshwrightError as error:
            tokens.fail(error.message, token)
        except (TypeError, ValueError, OverflowError, AttributeError):
            names = ", ".join(field.name for field in fields(kind))
            tokens.fail(f"expected {kind.kind}({names}) with values that fit the type", token)

    return finish


def _make_weight(tokens: Tokens, kind: type[Weight], arguments: list[Any]) -> Weight:
    for index, (field, value) in enumerate(zip(fields(kind), arguments, strict=True)):
        if not isinstance(value, _FIELD_TYPES.get(str(field.type), object)):
            raise TypeError
        if field.type == "Path":
            folder: Path = getattr(tokens.parser, "folder", Path.cwd())
            arguments[index] = folder / cast("str", value)
    if issubclass(kind, Leaf) and not all(type(n) is int for n in arguments[1] or ()):
        raise MeshwrightError("a constant needs a static shape")
    if kind is not Dense:
        return kind(*arguments)
    dtype, shape, data = arguments
    if dtype is DType.STRING:
        return Dense(dtype, shape, tuple(map(str.__str__, data)))
    if isinstance(data, str):
        return Dense(dtype, shape, bytes.fromhex(data.removeprefix("0x")))
    with np.errstate(over="ignore"):
        array = np.array(data, dtype.numpy)
    if not dtype.is_float and array.astype(object).tolist() != np.array(data, object).tolist():
        raise ValueError
    if array.ndim == 0 and math.prod(shape) <= 1 << 20:
        return Dense.of(np.broadcast_to(array, shape))
    if array.size != math.prod(shape):
        raise MeshwrightError(f"{array.size} values do not fill {dtype}{list(shape)}")
    return Dense.of(array.reshape(shape))
