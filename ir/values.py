"""Attribute values, and the names of SSA values."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Final, cast

import numpy as np
from immutabledict import immutabledict
from xdsl.ir import Data, SSAValue

from ..base import dims
from ..base.weights import Dense, Leaf, Weight
from .types import TensorType, tensor

if TYPE_CHECKING:
    from xdsl.parser import AttrParser
    from xdsl.printer import Printer


@dataclass(frozen=True, eq=False)
class ValueAttr(Data[Any]):
    """Every attribute of every op.

    It holds an int, a float (of ONNX's 32 bits), a string, a `DType`, a dim, a type, a `Weight`,
    a `Sharding`, or a tuple or mapping of these.
    """

    name = "onnx.value"

    @cached_property
    def _key(self) -> object:
        return _identity(self.data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ValueAttr) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Any:
        from .text.grammar import Grammar

        with parser.in_angle_brackets():
            return freeze(Grammar(parser).literal())

    def print_parameter(self, printer: Printer) -> None:
        from .text.literals import format_literal

        printer.print_string(f"<{format_literal(self.data, getattr(printer, 'folder', None))}>")


def _identity(value: Any) -> object:
    """Tells apart what Python's `==` does not: 1 from 1.0, and 0.0 from -0.0."""
    if isinstance(value, tuple):
        return tuple(map(_identity, cast("tuple[Any, ...]", value)))
    return ("float", value.hex()) if isinstance(value, float) else value


def freeze(value: Any) -> Any:
    """`value` in the one hashable form that attributes hold."""
    if type(value) in (int, str):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(freeze, cast("list[Any]", value)))
    if isinstance(value, float | np.floating):
        with np.errstate(over="ignore"):
            return float(np.float32(cast("float", value)))
    if isinstance(value, bool | np.integer | np.bool_):
        return int(cast("int", value))
    if isinstance(value, np.ndarray):
        return Dense.of(cast("Any", value))
    if isinstance(value, Mapping):
        return immutabledict({k: freeze(v) for k, v in cast("Mapping[str, Any]", value).items()})
    return value


def depends_on_rank(value: Any) -> bool:
    """Whether `for_rank` would change an attribute value, weight or type."""
    if isinstance(value, tuple):
        return any(map(depends_on_rank, cast("tuple[Any, ...]", value)))
    if isinstance(value, Weight):
        return not isinstance(value, Leaf) and depends_on_rank(value.arguments)
    if isinstance(value, TensorType):
        return depends_on_rank(value.shape)
    return isinstance(value, dims.PerRank)


def for_rank(value: Any, position: Mapping[str, int]) -> Any:
    """An attribute value, weight or type with its rank-dependent dims resolved."""
    if isinstance(value, dims.PerRank):
        return dims.on_rank(value, position)
    if isinstance(value, tuple):
        return tuple(for_rank(item, position) for item in cast("tuple[Any, ...]", value))
    if isinstance(value, Weight) and not isinstance(value, Leaf):
        arguments = for_rank(value.arguments, position)
        # A view that is the same on all ranks keeps what it has cached.
        return value if arguments == value.arguments else type(value)(*arguments)
    if isinstance(value, TensorType) and value.shape is not None:
        return tensor(value.dtype, for_rank(value.shape, position), value.sharding)
    return value


# xDSL rejects most ONNX names as hints and strips a `_12` ending, so those are held in hex.
_SAFE_HINT: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_NUMBERED: Final = re.compile(r"_[0-9]+\Z")


def set_name(value: SSAValue, name: str | None) -> None:
    """Name a value. Names need not be unique: the printer and the writer make them so."""
    if name and (not _SAFE_HINT.fullmatch(name) or _NUMBERED.search(name)):
        name = "$" + name.encode(errors="surrogateescape").hex()
    value._name = name or None  # pyright: ignore[reportPrivateUsage]


def name_of(value: SSAValue) -> str | None:
    hint = value.name_hint
    if hint and hint[0] == "$":
        return bytes.fromhex(hint[1:]).decode(errors="surrogateescape")
    return hint
