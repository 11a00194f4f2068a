"""Reads weights and attribute values from text."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, Final, cast

import numpy as np
from xdsl.utils.mlir_lexer import MLIRTokenKind

from ..base import dims
from ..base.dtypes import DTYPE_NAMES, DType
from ..base.errors import MeshwrightError
from ..base.registry import registry
from ..base.weights import Dense, Leaf, Weight
from .sharding_text import read_sharding
from .tokens import STRINGS, Tokens
from .types import CONTAINERS, TensorType, read_type

_FIELD_TYPES: Final[dict[str, type | tuple[type, ...]]] = {
    "int": int,
    "int | float": (int, float),
    "str": str,
    "Path": str,
    "DType": DType,
    "Weight": Weight,
}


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
