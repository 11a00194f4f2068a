"""torch's symbolic sizes as dims, and the equalities between them.

Expressions and guards are parsed as Python syntax and interpreted here; they are never evaluated.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Final

from ...dialects import dims
from ...dialects.dims import Dim
from ...dialects.errors import MeshwrightError
from .program import Graph, Node, Program, Ref, TensorMeta

_MAX_POWER: Final = 16
_OPERATORS: Final[Mapping[type, Callable[[Dim, Dim], Dim]]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: Final[Mapping[str, Callable[[Dim, Dim], Dim]]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "cleandiv": operator.floordiv,
    "ceildiv": dims.ceil_div,
    "mod": operator.mod,
    "pythonmod": operator.mod,
    "min": dims.minimum,
    "max": dims.maximum,
}
_ROUNDINGS: Final = {"ceiltoint": dims.ceil_div, "floortoint": dims.floor_div}
_INPUT_SIZE: Final = re.compile(r"L((?:\[[^\]]+\]|\.\w+)+)\.size\(\)\[(\d+)\]")


class _OpaqueError(Exception):
    """The expression is not integer arithmetic that dims can hold."""


class Sizes:
    """Converts the sizes of one program.

    A symbol that the inputs determine keeps its name. One that depends on data, and an expression
    that dims cannot hold, becomes a fresh `?N`.
    """

    def __init__(self, program: Program) -> None:
        self.hints = program.hints
        self._parsed: dict[str, Dim] = {}
        self._anonymous: dict[str, Dim] = {}
        self._solved: dict[str, Dim] = {}
        self._fresh = 0
        for gap in [*self._guarded(program), *self._implied(program.graph)]:
            self._solve(gap)
        self._parsed.clear()

    def fresh(self) -> Dim:
        self._fresh += 1
        return dims.symbol(f"?{self._fresh - 1}")

    def dim(self, size: int | str) -> Dim:
        if isinstance(size, int):
            return size
        if size not in self._parsed:
            try:
                tree = ast.parse(size, mode="eval").body
                self._parsed[size] = dims.substitute(self._convert(tree), self._solved)
            except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
                raise MeshwrightError(f"the size {size[:80]!r} is malformed") from None
        return self._parsed[size]

    def shape(self, meta: TensorMeta) -> tuple[Dim, ...]:
        return tuple(map(self.dim, meta.sizes))

    def example(self, size: int | str) -> int:
        """The size in the traced example; a size that depends on data is taken to be several."""
        return dims.estimate(dims.substitute(self.dim(size), self.hints), 7)

    def _name(self, key: str) -> Dim:
        if key not in self._anonymous:
            self._anonymous[key] = self.fresh()
        return self._anonymous[key]

    def _convert(self, tree: ast.expr) -> Dim:
        try:
            return self._arithmetic(tree)
        except _OpaqueError:
            return self._name(ast.dump(tree))

    def _arithmetic(self, tree: ast.expr) -> Dim:
        match tree:
            case ast.Constant(int() as value):
                return value
            case ast.Name(name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str() as name)]):
                return dims.symbol(name) if re.fullmatch(r"s\d+", name) else self._name(name)
            case ast.Call(ast.Name("Integer" | "Identity"), [inner]):
                return self._convert(inner)
            case ast.UnaryOp(ast.USub(), inner):
                return -self._convert(inner)
            case ast.BinOp(base, ast.Pow(), power) | ast.Call(
                ast.Name("Pow" | "PowByNatural"), [base, power]
            ):
                count = self._convert(power)
                if isinstance(count, int) and 0 <= count <= _MAX_POWER:
                    return reduce(operator.mul, [self._convert(base)] * count, 1)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._convert(left), self._convert(right))
            case ast.Call(ast.Name(name), [_, *_] as args) if name.lower() in _FUNCTIONS:
                return reduce(_FUNCTIONS[name.lower()], map(self._convert, args))
            case ast.Call(ast.Name(name), [ast.Call(ast.Name("IntTrueDiv"), [a, b])]) if (
                name.lower() in _ROUNDINGS
            ):
                return _ROUNDINGS[name.lower()](self._convert(a), self._convert(b))
            case _:
                pass
        raise _OpaqueError

    def _guarded(self, program: Program) -> Iterator[Dim]:
        """The differences that the guards make zero: `a == b`, or `a <= b` with `b <= a`."""

        def input_size(match: re.Match[str]) -> str:
            name = "_".join(re.findall(r"\w+", match[1])).lower()
            meta = program.graph.meta[name]
            return f"({meta.sizes[int(match[2])]})" if isinstance(meta, TensorMeta) else match[0]

        at_most_zero: set[Dim] = set()
        for guard in program.guards:
            try:
                tree = ast.parse(_INPUT_SIZE.sub(input_size, guard), mode="eval").body
            except (LookupError, SyntaxError, ValueError, RecursionError, MemoryError):
                continue
            if not isinstance(tree, ast.Compare) or len(tree.ops) != 1:
                continue
            gap = self.dim(ast.unparse(tree.left)) - self.dim(ast.unparse(tree.comparators[0]))
            if isinstance(tree.ops[0], ast.LtE | ast.GtE):
                gap = gap if isinstance(tree.ops[0], ast.LtE) else -gap
                at_most_zero.add(gap)
            if isinstance(tree.ops[0], ast.Eq) or {gap, -gap} <= at_most_zero:
                yield gap

    def _implied(self, graph: Graph) -> Iterator[Dim]:
        """torch does not record that attention has as many keys as values."""
        for node in graph.nodes:
            if node.target.startswith("aten.scaled_dot_product_attention"):
                keys, values = (_meta(graph, node, index) for index in (1, 2))
                if keys and values:
                    yield self.dim(keys.sizes[-2]) - self.dim(values.sizes[-2])

    def _solve(self, gap: Dim) -> None:
        """Use `gap == 0` to write one symbol in terms of the others."""
        gap = dims.substitute(gap, self._solved)
        # Guards name inputs by their Python source, so check the reading against the example.
        if dims.substitute(gap, self.hints) != 0:
            return
        order = {name: index for index, name in enumerate(self.hints)}
        for name in sorted(dims.symbols(gap), key=lambda name: -order.get(name, 0)):
            for value in (dims.symbol(name) - gap, dims.symbol(name) + gap):
                if name not in dims.symbols(value) and dims.is_nonnegative(value):
                    known = self._solved.items()
                    self._solved = {k: dims.substitute(v, {name: value}) for k, v in known}
                    self._solved[name] = value
                    return


def _meta(graph: Graph, node: Node, index: int) -> TensorMeta | None:
    value = node.args[index] if index < len(node.args) else None
    meta = graph.meta.get(value.name) if isinstance(value, Ref) else None
    return meta if isinstance(meta, TensorMeta) and len(meta.sizes) > 1 else None
