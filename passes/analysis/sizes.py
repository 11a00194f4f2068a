"""The sizes of values, once the symbols have sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping

from xdsl.ir import SSAValue

from ...base.dims import Dim, estimate, on_rank, substitute
from ...base.dtypes import DType
from ...dialects.memory import ops as memory
from ...ir.query import producer
from ...ir.types import NONE, TensorType, ValueType, stated_dims, value_type


class Sizes:
    """The bytes of values at given sizes of the symbols, on the rank that holds most."""

    def __init__(
        self,
        known: Mapping[str, int],
        others: int | None = None,
        position: Mapping[str, int] | None = None,
    ) -> None:
        """`others` is the size of the symbols that are not known: by default the largest known.

        With a `position` in the mesh, the sizes are those on that rank.
        """
        self.known, self._position = dict(known), position or {}
        self._other = others or max(known.values(), default=1)
        self._dims: dict[Dim | None, int] = {}
        self._types: dict[ValueType, int | None] = {}
        self._by_identity: dict[int, tuple[object, int]] = {}
        """Spares hashing a type, which is most of the cost."""
        self._guesses: dict[SSAValue, int] = {}

    def dim(self, dim: Dim | None) -> int:
        """A size that only the data decides counts as a symbol that is not known."""
        if (size := self._dims.get(dim)) is None:
            given = None if dim is None else substitute(on_rank(dim, self._position), self.known)
            size = self._dims[dim] = max(estimate(given, self._other), 0)
        return size

    def elements(self, value: SSAValue) -> int:
        return math.prod(map(self.dim, stated_dims(value)))

    def of_type(self, kind: ValueType) -> int | None:
        if kind not in self._types:
            size = 0 if kind == NONE else None
            if isinstance(kind, TensorType) and kind.shape is not None:
                bits = 32 if kind.dtype is DType.UNKNOWN else kind.dtype.bits
                size = (math.prod(map(self.dim, kind.shape)) * bits + 7) // 8
            self._types[kind] = size
        return self._types[kind]

    def __call__(self, value: SSAValue) -> int:
        """A value of unknown rank counts as the largest operand of its op that is no constant."""
        kind = value.type
        if (known := self._by_identity.get(id(kind))) is not None:
            return known[1]
        size = self.of_type(memory.stored_type(value) or value_type(value))
        if size is not None:
            self._by_identity[id(kind)] = kind, size
        if size is None and value not in self._guesses:
            op = producer(value)
            operands = [v for v in op.reads() if not producer(v, "Constant")] if op else []
            sizes = (self.of_type(value_type(v)) or self._guesses.get(v, 0) for v in operands)
            self._guesses[value] = max(sizes, default=0)
        return self._guesses[value] if size is None else size
