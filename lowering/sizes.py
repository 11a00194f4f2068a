"""Computes symbolic sizes at run time: finds a shape that tells each symbol, and writes nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from onnx import GraphProto
from xdsl.ir import SSAValue

from ..base.dims import Atom, Dim, Polynomial, is_nonnegative, symbol, symbols
from ..base.dtypes import DType
from ..base.weights import Dense
from ..dialects.tensor.protos import attribute, inline_tensor
from ..ir.op import Op
from ..ir.types import stated_dims


class SymbolSource(NamedTuple):
    """Where a symbol is read: it is `(shape(value)[axis] - rest) / factor`."""

    value: str
    axis: int
    rest: Dim = 0
    factor: int = 1


class SymbolFinder:
    """Works within one block, whose writer adds to `visible` as it goes."""

    def __init__(
        self, first: Mapping[str, tuple[SSAValue, int]], visible: Mapping[SSAValue, str]
    ) -> None:
        self._first, self._visible = first, visible
        self.sources: dict[str, SymbolSource] = {}

    def require(self, op: Op, dim: Dim) -> None:
        """Make sure that `dim` can be computed just before `op`."""
        for name in sorted(symbols(dim)):
            if not self._find(name, frozenset()):
                raise op.error(
                    f"needs the size {symbol(name)}, which no input or earlier value has as a dim"
                )

    def _find(self, name: str, pending: frozenset[str]) -> bool:
        if name in self.sources:
            return True
        if name in self._first and (first := self._first[name])[0] in self._visible:
            self.sources[name] = SymbolSource(self._visible[first[0]], first[1])
            return True
        return name not in pending and self._solve(name, pending | {name})

    def _solve(self, name: str, pending: frozenset[str]) -> bool:
        """Read P off a dim such as `2*P + S`."""
        tried: set[Dim] = set()
        for value, written in self._visible.items():
            for axis, dim in enumerate(stated_dims(value)):
                if not isinstance(dim, Polynomial) or name not in symbols(dim) or dim in tried:
                    continue
                tried.add(dim)
                factor = dim.terms.get((Atom(name),), 0)
                rest = dim - factor * symbol(name)
                if all(self._find(other, pending) for other in sorted(symbols(rest))):
                    self.sources[name] = SymbolSource(written, axis, rest, factor)
                    return True
        return False


class SizeWriter:
    """Adds to one rank's graph. Sizes are i64 vectors of one element.

    It uses only ops that TensorRT evaluates on shape tensors.
    """

    def __init__(self, graph: GraphProto, prefix: str, sources: Mapping[str, SymbolSource]) -> None:
        self._graph, self._prefix, self._sources = graph, prefix, sources
        self._written: dict[tuple[Any, ...], str] = {}
        self._sizes: dict[Dim, str] = {}

    def write(self, name: str, dims: Sequence[Dim], dtype: DType, scalar: bool) -> None:
        """Define `name` as a vector, or a scalar, of `dims`."""
        if all(isinstance(dim, int) for dim in dims):
            values: Any = dims[0] if scalar else dims
            self._graph.initializer.append(inline_tensor(Dense.of(values, dtype), name))
            return
        last = name if dtype is DType.I64 else None
        if scalar:
            value = self._node("Squeeze", self._size(dims[0]), self._size(0), name=last)
        else:
            value = self._node("Concat", *map(self._size, dims), name=last, axis=0)
        if last is None:
            self._node("Cast", value, name=name, to=dtype)

    def _node(self, kind: str, *inputs: str, name: str | None = None, **attributes: int) -> str:
        key = (kind, inputs, name, *attributes.items())
        if key not in self._written:
            self._written[key] = output = name or f"{self._prefix}{kind}_{len(self._written)}"
            listed = [attribute(*item) for item in attributes.items()]
            self._graph.node.add(
                op_type=kind, name=output, input=inputs, output=[output], attribute=listed
            )
        return self._written[key]

    def _size(self, dim: Dim) -> str:
        if dim not in self._sizes:
            if isinstance(dim, Polynomial):
                self._sizes[dim] = self._fold("Add", [*self._terms(dim)])
            else:
                assert isinstance(dim, int)
                self._sizes[dim] = name = f"{self._prefix}{dim}"
                self._graph.initializer.append(inline_tensor(Dense.of([dim], DType.I64), name))
        return self._sizes[dim]

    def _terms(self, dim: Polynomial) -> Iterator[str]:
        for atoms, count in dim.terms.items():
            scale = [self._size(count)] if count != 1 or not atoms else []
            yield self._fold("Mul", [*map(self._atom, atoms), *scale])

    def _fold(self, kind: str, values: Sequence[str]) -> str:
        return reduce(lambda a, b: self._node(kind, a, b), values)

    def _atom(self, atom: Atom) -> str:
        if not atom.args:
            return self._symbol(self._sources[atom.name])
        a, b = map(self._size, atom.args)
        if atom.name == "broadcast":
            return self._node("Where", self._node("Equal", a, self._size(1)), b, a)
        if atom.name != "floordiv":
            return self._node(atom.name.capitalize(), a, b)
        if not all(map(is_nonnegative, atom.args)):
            # Div rounds towards zero; Mod has the divisor's sign, as flooring needs.
            a = self._node("Sub", a, self._node("Mod", a, b))
        return self._node("Div", a, b)

    def _symbol(self, source: SymbolSource) -> str:
        size = self._node("Shape", source.value, start=source.axis, end=source.axis + 1)
        if source.rest != 0:
            size = self._node("Sub", size, self._size(source.rest))
        return size if source.factor == 1 else self._node("Div", size, self._size(source.factor))
