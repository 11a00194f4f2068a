"""Finds the class of an op in the registered dialects."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, cast

from xdsl.ir import OpTraits, Region, SSAValue

from ..base.errors import MeshwrightError
from ..base.registry import registry
from .op import Op
from .types import ValueType

_FOUND: Final[dict[str, type[Op]]] = {}


def find_op(kind: str) -> type[Op] | None:
    """The class for a kind (`MatMul`, `trt::Plugin`) or for a name in the text (`onnx.MatMul`)."""
    if kind in _FOUND:
        return _FOUND[kind]
    if "::" in kind:
        # Each custom op has a class of its own, so that it can have traits.
        base, members = op_class("onnx.custom"), {"kind": kind, "traits": OpTraits(lambda: ())}
        return _FOUND.setdefault(kind, cast("type[Op]", type(base.__name__, (base,), members)))
    name = kind if "." in kind else f"onnx.{kind}"
    if name not in _FOUND:
        for cls in dialect_ops(name.partition(".")[0].removeprefix("mw_")):
            _FOUND[cls.name] = _FOUND[cls.spelling()] = cls
    return _FOUND.setdefault(kind, _FOUND[name]) if name in _FOUND else None


def op_class(kind: str) -> type[Op]:
    """As `find_op`, for an op that must exist."""
    if (cls := find_op(kind)) is None:
        raise MeshwrightError(f"there is no op named {kind}")
    return cls


def dialect_ops(*prefixes: str) -> Iterator[type[Op]]:
    """The ops of some dialects, or with no prefix of all."""
    dialects = registry().dialects
    for prefix in prefixes or dialects:
        yield from dialects[prefix].operations if prefix in dialects else ()


def create_op(
    kind: str,
    inputs: Sequence[SSAValue | None],
    types: Sequence[ValueType],
    attributes: Mapping[str, Any] | None = None,
    regions: Mapping[str, Region] | None = None,
) -> Op:
    """A new op of any kind, in no block."""
    return op_class(kind).make(inputs, types, attributes, regions)
