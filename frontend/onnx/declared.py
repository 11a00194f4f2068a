"""The types and names that a model declares, and what they may add to inference.

`value_info` never overrides inference. It gives the types of ops that cannot be inferred, and
chooses a side of a `broadcast`. If it contradicts inference anywhere, only its element types and
ranks are used.
"""

from __future__ import annotations

from typing import Final

from onnx import TypeProto

from ...base import dims
from ...base.dims import Dim, Expr, read_formula
from ...base.dtypes import DType
from ...dialects.tensor.protos import type_from_proto
from ...ir.types import UNKNOWN, TensorType, ValueType, map_dims, tensor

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


class Hints:
    """What a model's `value_info` adds to inference. It is often missing, and sometimes stale.

    Declared sizes count only while `trusted`. One that is `stale` discredits them all.
    """

    def __init__(self, symbols: frozenset[str], *, trusted: bool) -> None:
        self.symbols, self.trusted = symbols, trusted
        self.stale = self.used = False
        self._types: dict[bytes, ValueType] = {}

    def read(self, proto: TypeProto) -> ValueType:
        """The declared type, with only the sizes that the graph's inputs determine."""
        key = proto.SerializeToString()
        if key not in self._types:
            self._types[key] = map_dims(declared_type(proto), self._size)
        return self._types[key]

    def _size(self, dim: Dim | None) -> Dim | None:
        if not self.trusted:
            return None
        name = dims.as_symbol(dim)
        return dim if name is None else read_formula(name, self.symbols)

    def refine(self, inferred: ValueType, hint: ValueType, *, opaque: bool) -> ValueType:
        """`inferred` with its gaps filled. Only an `opaque` op takes its sizes from the hint."""
        if not isinstance(hint, TensorType):
            return hint if inferred == UNKNOWN else inferred
        if not isinstance(inferred, TensorType) or inferred == hint:
            return inferred
        dtype = inferred.dtype or hint.dtype
        self.stale |= hint.dtype not in (dtype, DType.UNKNOWN)
        if hint.shape is None:
            return tensor(dtype, inferred.shape)
        shape = (None,) * len(hint.shape) if inferred.shape is None else inferred.shape
        if len(shape) != len(hint.shape):
            self.stale = True
            return inferred
        pairs = zip(shape, hint.shape, strict=True)
        return tensor(dtype, [self._dim(dim, declared, opaque) for dim, declared in pairs])

    def _dim(self, dim: Dim | None, declared: Dim | None, opaque: bool) -> Dim | None:
        if declared is None or dim == declared:
            return dim
        if (dim is None and opaque) or declared in alternatives(dim):
            self.used = True
            return declared
        fixed = isinstance(declared, int) and dims.as_symbol(dim) in self.symbols
        self.stale |= fixed or dims.differ(dim, declared)
        return dim


def alternatives(dim: Dim | None) -> list[Dim]:
    """The sizes that an unresolved `broadcast(a, b)` may be."""
    atom = dims.as_atom(dim) if isinstance(dim, Expr) else None
    if atom is None or atom.name != "broadcast":
        return []
    return [size for arg in atom.args for size in alternatives(arg) or [arg]]
