"""Writes the nodes that compute symbolic sizes at run time, each size once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from onnx import GraphProto

from ..base.dims import Atom, Dim, Polynomial, is_nonnegative
from ..base.dtypes import DType
from ..base.weights import Dense
from .protos import attribute, inline_tensor


class Source(NamedTuple):
    """Where a symbol is read: it is `(shape(value)[axis] - rest) / factor`."""

    value: str
    axis: int
    rest: Dim = 0
    factor: int = 1


class SizeWriter:
    """Adds to one rank's graph. Sizes are i64 vectors of one element.

    It uses only ops that TensorRT evaluates on shape tensors.
    """

    def __init__(self, graph: GraphProto, prefix: str, sources: Mapping[str, Source]) -> None:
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

    def _symbol(self, source: Source) -> str:
        size = self._node("Shape", source.value, start=source.axis, end=source.axis + 1)
        if source.rest != 0:
            size = self._node("Sub", size, self._size(source.rest))
        return size if source.factor == 1 else self._node("Div", size, self._size(source.factor))
