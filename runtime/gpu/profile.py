"""The shapes that a TensorRT engine is built for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...base.dims import read_formula, substitute
from ...base.errors import MeshwrightError
from ..backend import on_host
from ..interface import Port, Span, round_up


@dataclass
class Profile:
    """Spans only widen, and then to a power of two, so that few requests need a new engine."""

    ports: Sequence[Port]
    spans: dict[str, Span] = field(default_factory=dict[str, Span])
    """By the name of a dim. An unnamed dim, or an element that is a size, is named by its place."""
    size_inputs: dict[str, int] = field(default_factory=dict[str, int])
    """The inputs whose elements TensorRT takes for sizes, and how many each has."""

    def expect(self, spans: Mapping[str, Span]) -> None:
        """If one span widens, all take their new usual sizes, which must fit each other."""
        if all(self._holds(name, span.least, span.most) for name, span in spans.items()):
            return
        for name, new in spans.items():
            old = self.spans.get(name, new)
            self.spans[name] = Span(min(old.least, new.least), new.usual, max(old.most, new.most))

    def _holds(self, name: str, least: int, most: int) -> bool:
        span = self.spans.get(name)
        return span is not None and span.least <= least and most <= span.most

    def cover(self, feeds: Mapping[str, Any]) -> None:
        spans: dict[str, Span] = {}
        for port in self.ports:
            sizes = dict(zip(dims_of(port), feeds[port.name].shape, strict=True))
            if port.name in self.size_inputs:
                elements: list[int] = on_host(feeds[port.name]).reshape(-1).tolist()
                sizes |= {f"{port.name}[{i}]": size for i, size in enumerate(elements)}
            for name, size in sizes.items():
                if isinstance(name, int) or self._formula(name) is not None:
                    continue
                if name not in self.spans or self._holds(name, size, size):
                    spans[name] = Span(size, size, size)
                else:
                    spans[name] = Span(min(size, 1), size, round_up(size))
        self.expect(spans)

    def request(self) -> dict[str, Any]:
        """The least, usual and greatest of each input, as the builder takes them."""
        elements = {n: [f"{n}[{i}]" for i in range(count)] for n, count in self.size_inputs.items()}
        return {
            "shapes": {port.name: self._bounds(dims_of(port)) for port in self.ports},
            "values": {name: self._bounds(names) for name, names in elements.items()},
        }

    def _bounds(self, dims: Iterable[int | str]) -> list[list[int]]:
        spans = [*map(self._span, dims)]
        return [[span[which] for span in spans] for which in range(3)]

    def _span(self, dim: int | str) -> Span:
        if isinstance(dim, int):
            return Span(dim, dim, dim)
        if (formula := self._formula(dim)) is not None:
            ends = ({name: span[which] for name, span in self.spans.items()} for which in range(3))
            sizes = [size for end in ends if isinstance(size := substitute(formula, end), int)]
            if len(sizes) == 3:
                return Span(*sorted(sizes))
        if dim not in self.spans:
            raise MeshwrightError(f"TensorRT needs a bound on {dim}; give it as --sizes {dim}=N")
        return self.spans[dim]

    def _formula(self, name: str) -> Any:
        """What a name such as `past + length` says, if each of its terms is a dim by itself."""
        if name.isidentifier():
            return None
        plain = {dim for port in self.ports for dim in port.shape or () if isinstance(dim, str)}
        return read_formula(name, plain - {name})


def dims_of(port: Port) -> list[int | str]:
    """A dim without a name is named by its place."""
    if port.shape is None or port.dtype is None:
        raise MeshwrightError(f"TensorRT takes only tensors of a known rank, and not {port}")
    return [f"{port.name}:{axis}" if d is None else d for axis, d in enumerate(port.shape)]
