"""The attribute that holds a plain Python value."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from immutabledict import immutabledict
from msgspec import Struct, to_builtins
from xdsl.ir import Data
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from ..base.weights import Dense
from .literals import format_literal, read_literal
from .tokens import Tokens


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
        with parser.in_angle_brackets():
            return freeze(read_literal(Tokens(parser)))

    def print_parameter(self, printer: Printer) -> None:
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
    return freeze(to_builtins(value)) if isinstance(value, Struct) else value
