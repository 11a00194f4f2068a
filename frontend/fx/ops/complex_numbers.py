"""Complex tensors, as rotary embeddings use them: real ones with a last axis of 2.

A node that touches a complex tensor is looked up under `complex.` and its op's name.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Final

from ..call import Call, Operand, Value, rank, shape
from ..importer import ImporterCall
from ..program import COMPLEX_PARTS, Ref
from ..registry import CONVERTERS, Alias, Converter, register_converter
from . import creation, slicing
from . import layout as layout  # Its converters are reused below.

_MOVES: Final = """view reshape flatten squeeze expand contiguous clone alias detach lift_fresh_copy
    unsqueeze slice select transpose cat concat concatenate stack split split_with_sizes chunk
    flip"""
"""The ops that only move elements. Their axes count from the front, so the last one stays."""


def _parts(c: Call, x: Value) -> list[Value]:
    return [c.reshape(part, shape(x)[:-1]) for part in c.split(x, -1, [1, 1])]


def _is_complex(c: ImporterCall, position: int) -> bool:
    argument = c.node.args[position]
    return isinstance(argument, Ref) and c.importer.meta[argument.name].dtype in COMPLEX_PARTS


@register_converter("complex.complex")
def join(c: Call, real: Value, imaginary: Value) -> Value:
    parts = [c.expand(c.cast(part, c.dtype), c.shape[:-1]) for part in (real, imaginary)]
    return slicing.stack(c, parts, len(c.shape) - 1)


@register_converter("complex.polar")
def polar(c: Call, length: Value, angle: Value) -> Value:
    return join(c, c.mul(length, c.op("Cos", angle)), c.mul(length, c.op("Sin", angle)))


@register_converter("complex.mul")
def multiply(c: ImporterCall, x: Operand, y: Operand) -> Value:
    if isinstance(y, complex):
        raise c.refuse("complex constants are not supported")
    if isinstance(x, Value) and isinstance(y, Value) and _is_complex(c, 0) and _is_complex(c, 1):
        (a, b), (p, q) = _parts(c, x), _parts(c, y)
        return join(c, c.sub(c.mul(a, p), c.mul(b, q)), c.add(c.mul(a, q), c.mul(b, p)))
    pairs, factor = (x, y) if _is_complex(c, 0) else (y, x)
    return c.mul(pairs, c.unsqueeze(factor, rank(factor)) if isinstance(factor, Value) else factor)


def _convert(c: ImporterCall, x: Value, *_: Any, **__: Any) -> Value:
    if not _is_complex(c, 0) or shape(x) != c.shape:
        raise c.refuse("converting between real and complex is not supported")
    return x


CONVERTERS["complex.view_as_complex"] = Converter(creation.unchanged, Alias.ALWAYS)
CONVERTERS["complex.view_as_real"] = Converter(creation.unchanged, Alias.ALWAYS)
CONVERTERS["complex.to"] = Converter(_convert, Alias.IF_UNCHANGED)
CONVERTERS["complex._to_copy"] = Converter(_convert)
for _name in _MOVES.split():
    CONVERTERS[f"complex.{_name}"] = replace(CONVERTERS[f"aten.{_name}"], write_back=None)
