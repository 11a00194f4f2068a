"""Finds, for each symbol, a value whose shape tells its size."""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.ir import SSAValue

from ..base.dims import Dim, Polynomial, as_symbol, symbol, symbols
from ..ir.op import Op
from ..ir.types import stated_dims
from .sizes import Source


class SymbolFinder:
    """Works within one block, whose writer adds to `visible` as it goes."""

    def __init__(
        self, first: Mapping[str, tuple[SSAValue, int]], visible: Mapping[SSAValue, str]
    ) -> None:
        self._first, self._visible = first, visible
        self.sources: dict[str, Source] = {}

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
            self.sources[name] = Source(self._visible[first[0]], first[1])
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
                linear = (
                    count
                    for atoms, count in dim.terms.items()
                    if as_symbol(Polynomial({atoms: 1})) == name
                )
                factor = next(linear, 0)
                rest = dim - factor * symbol(name)
                if all(self._find(other, pending) for other in sorted(symbols(rest))):
                    self.sources[name] = Source(written, axis, rest, factor)
                    return True
        return False
