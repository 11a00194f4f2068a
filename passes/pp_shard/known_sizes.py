"""Where the size of each symbol can be read while a graph runs."""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.ir import SSAValue

from ...base.dims import Atom, Polynomial, symbol, symbols
from ...ir.edit import used_symbols
from ...ir.graph import GraphOp, nested_ops
from ...ir.op import Op
from ...ir.types import stated_dims


class KnownSizes:
    """The symbols that the shapes of some values tell. With S, a dim `2*P + S` tells P."""

    def __init__(self, values: Iterable[SSAValue], given: Iterable[str] = ()) -> None:
        self.names = set(given)
        self._open: set[Polynomial] = set()
        self.add(values)

    def add(self, values: Iterable[SSAValue]) -> set[str]:
        """Take in more values, and return the symbols that they add."""
        dims = {
            dim for value in values for dim in stated_dims(value) if isinstance(dim, Polynomial)
        }
        added: set[str] = set()
        if any(not symbols(dim) <= self.names for dim in dims):
            self._open |= dims
            while told := {name for dim in self._open if (name := self._told_by(dim))}:
                self.names |= told
                added |= told
            self._open = {dim for dim in self._open if not symbols(dim) <= self.names}
        return added

    def _told_by(self, dim: Polynomial) -> str | None:
        if len(unknown := symbols(dim) - self.names) != 1:
            return None
        [name] = unknown
        rest = dim - dim.terms.get((Atom(name),), 0) * symbol(name)
        return None if name in symbols(rest) else name


class SizeSources:
    """Which symbols the inputs of a graph tell, and which op first tells each other one."""

    def __init__(self, graph: GraphOp) -> None:
        known = KnownSizes(graph.block.args)
        self.of_inputs = frozenset(known.names)
        self.maker: dict[str, Op] = {}
        self.used: dict[Op, set[str]] = {}
        """For each op, the symbols that it mentions and that are known before it."""
        for op in graph.ops:
            self.used[op] = {
                n for each in (op, *nested_ops(op)) for n in used_symbols(each)
            } & known.names
            self.maker |= dict.fromkeys(known.add(op.results), op)

    def makers_for(self, op: Op) -> list[Op]:
        return [self.maker[name] for name in self.used[op] if name in self.maker]
