"""torch's symbolic sizes as dims, and the equalities between them.

Expressions and guards are parsed as Python syntax and interpreted here; they are never evaluated.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from itertools import chain, product
from typing import Any, Final, TypeAlias

from ...base import dims
from ...base.dims import Dim
from ...base.errors import MeshwrightError
from .program import Graph, Node, Program, Ref, TensorMeta

Comparison: TypeAlias = tuple[Dim, str, Dim]
"""Two sizes with a relation such as `<=` between them."""

_RELATIONS: Final[Mapping[type, str]] = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
_MAX_POWER: Final = 16
_MAX_CLAUSES: Final = 64
_SEVERAL: Final = 7
_OPERATORS: Final[Mapping[type, Callable[[Any, Any], Dim]]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: dims.floor_div,
    ast.Mod: operator.mod,
}
_FUNCTIONS: Final[Mapping[str, Callable[[Any, Any], Dim]]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": dims.floor_div,
    "cleandiv": dims.floor_div,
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
        self._names = program.symbols
        self.hints = {self._names.get(name, name): n for name, n in program.hints.items()}
        self._parsed: dict[str, Dim] = {}
        self._anonymous: dict[str, Dim] = {}
        self._solved: dict[str, Dim] = {}
        self._fresh = 0
        self.unread_guards: list[str] = []
        """The guards on the inputs' sizes that are more than comparisons of integer arithmetic."""
        self._guards = list(self._read_guards(program))
        for gap in [*self._guarded(), *self._implied(program.graph)]:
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
        return dims.estimate(dims.substitute(self.dim(size), self.hints), _SEVERAL)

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
                is_input = re.fullmatch(r"s\d+", name)
                return dims.symbol(self._names.get(name, name)) if is_input else self._name(name)
            case ast.Call(ast.Name("Integer" | "Identity"), [inner]):
                return self._convert(inner)
            case ast.UnaryOp(ast.USub(), inner):
                return -self._convert(inner)
            case ast.BinOp(base, ast.Pow(), power) | ast.Call(
                ast.Name("Pow" | "PowByNatural"), [base, power]
            ):
                count = self._convert(power)
                if isinstance(count, int) and 0 <= count <= _MAX_POWER:
                    return dims.product([self._convert(base)] * count) or 0
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._convert(left), self._convert(right))
            case ast.Call(ast.Name(name), [_, *_] as args) if name.lower() in _FUNCTIONS:
                function: Any = _FUNCTIONS[name.lower()]
                return reduce(function, map(self._convert, args))
            case ast.Call(ast.Name(name), [ast.Call(ast.Name("IntTrueDiv"), [a, b])]) if (
                name.lower() in _ROUNDINGS
            ):
                return _ROUNDINGS[name.lower()](self._convert(a), self._convert(b))
            case _:
                pass
        raise _OpaqueError

    def _read_guards(self, program: Program) -> Iterator[list[Comparison]]:
        def input_size(match: re.Match[str]) -> str:
            name = "_".join(re.findall(r"\w+", match[1])).lower()
            meta = program.graph.meta[name]
            return f"({meta.sizes[int(match[2])]})" if isinstance(meta, TensorMeta) else match[0]

        for guard in program.guards:
            try:
                tree = ast.parse(_INPUT_SIZE.sub(input_size, guard), mode="eval").body
                yield from self._clauses(tree)
            except (LookupError, SyntaxError, ValueError, RecursionError, MemoryError):
                self.unread_guards += [guard[:200]] * bool(_INPUT_SIZE.search(guard))

    def _clauses(self, tree: ast.expr) -> list[list[Comparison]]:
        """Lists that must all hold, each by one of its comparisons. It reads sympy's form too."""

        def comparison(left: ast.expr, relation: str, right: ast.expr) -> Comparison:
            a, b = self.dim(ast.unparse(left)), self.dim(ast.unparse(right))
            if any(name.startswith("?") for name in dims.symbols(a - b)):
                raise ValueError
            return a, relation, b

        match tree:
            case ast.Compare(first, ops, rest):
                steps = zip([first, *rest], ops, rest, strict=False)
                return [[comparison(a, _RELATIONS[type(op)], b)] for a, op, b in steps]
            case ast.Call(ast.Name("Eq" | "Ne" as name), [left, right]):
                return [[comparison(left, "==" if name == "Eq" else "!=", right)]]
            case ast.BoolOp(op, parts):
                is_both = isinstance(op, ast.And)
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as op, right):
                is_both, parts = isinstance(op, ast.BitAnd), [left, right]
            case _:
                raise ValueError
        each = [*map(self._clauses, parts)]
        if is_both:
            return [*chain(*each)]
        if math.prod(map(len, each)) > _MAX_CLAUSES:
            raise ValueError
        return [[*chain(*choice)] for choice in product(*each)]

    def _guarded(self) -> Iterator[Dim]:
        """The differences that the guards make zero: `a == b`, or `a <= b` with `b <= a`."""
        certain = [guard[0] for guard in self._guards if len(guard) == 1]
        at_most_zero = {a - b for a, relation, b in certain if relation == "<="}
        at_most_zero |= {b - a for a, relation, b in certain if relation == ">="}
        for a, relation, b in certain:
            if relation == "==" or {a - b, b - a} <= at_most_zero:
                yield a - b

    def guards(self) -> Iterator[list[Comparison]]:
        """The guards on the inputs' sizes, each of which holds if one of its comparisons does."""
        for guard in self._guards:
            solved = [
                (
                    dims.substitute(left, self._solved),
                    relation,
                    dims.substitute(right, self._solved),
                )
                for left, relation, right in guard
            ]
            names = {name for left, _, right in solved for name in dims.symbols(left - right)}
            if names and names <= self.hints.keys():
                yield solved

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
