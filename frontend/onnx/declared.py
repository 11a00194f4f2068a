"""The types and names that a model declares."""

from __future__ import annotations

from typing import Final

from onnx import TypeProto

from ...base import dims
from ...base.dims import Dim
from ...dialects.tensor.protos import type_from_proto
from ...ir.types import ValueType

_ANONYMOUS: Final = frozenset({"", "None", "none", "-1", "*"})


def text(word: str | bytes) -> str:
    """protobuf hands over a string that is not UTF-8 as bytes."""
    return word if isinstance(word, str) else word.decode(errors="surrogateescape")


def declared_type(proto: TypeProto) -> ValueType:
    """Each named dim is one symbol, even if its name is a formula. Other dims are None."""
    return type_from_proto(proto, _symbol)


def _symbol(name: str) -> Dim | None:
    name = text(name)
    return None if name in _ANONYMOUS or name[0] == "?" else dims.symbol(name)
