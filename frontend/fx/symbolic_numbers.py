"""Turns the sympy expressions of a recording into nodes.

Arithmetic on sizes runs in Python, where no op is seen. Only its result reaches an op, as an
expression, so the nodes that compute it are made afterwards.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from .program import Graph, Node, NumberMeta, Ref, TensorMeta

_OPERATORS: Final = {
    **{
        name: f"operator.{name.lower()}" for name in ("Add", "Mul", "Pow", "Mod", "FloorDiv", "Abs")
    },
    **dict.fromkeys(("FloatPow", "PowByNatural"), "operator.pow"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "operator.truediv"),
    "PythonMod": "operator.mod",
    "CleanDiv": "operator.floordiv",
    "Max": "torch.sym_max",
    "Min": "torch.sym_min",
    "ToFloat": "torch.sym_float",
    "TruncToInt": "math.trunc",
    "FloorToInt": "math.floor",
    "CeilToInt": "math.ceil",
    "OpaqueUnaryFn_sqrt": "torch.sym_sqrt",
}
"""The node that computes each of sympy's functions."""


class SymbolicNumbers:
    """`add_node(target, args, kwargs)` appends a node to `graph`."""

    def __init__(
        self, graph: Graph, add_node: Callable[[str, list[Any], dict[str, Any]], Node]
    ) -> None:
        self._graph, self._add_node = graph, add_node
        self._computed: dict[Any, Ref] = {}
        self._axes: dict[int | str, tuple[str, int]] = {}
        """For each size, the first tensor and axis that have it."""

    def note_tensor(self, name: str, meta: TensorMeta) -> None:
        for axis, size in enumerate(meta.sizes):
            self._axes.setdefault(size, (name, axis))

    def note_number(self, name: str, expression: Any) -> None:
        """An op has given the value of `expression`, as `item` does."""
        self._computed.setdefault(expression, Ref(name))

    def argument(self, expression: Any) -> Ref | float:
        """A constant, or a node's result. The importer skips the nodes that are just sizes."""
        if expression.is_number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression not in self._computed:
            node = self._add_node(*self._call(expression), {})
            node.results.append(node.name)
            is_size = expression.is_integer
            meta = NumberMeta(DType.I64, str(expression)) if is_size else NumberMeta(DType.F64)
            self._graph.meta[node.name], self._computed[expression] = meta, Ref(node.name)
        return self._computed[expression]

    def _call(self, expression: Any) -> tuple[str, list[Any]]:
        """The target and arguments of the expression's last step."""
        if expression.is_Symbol:
            name, axis = self._axes.get(str(expression), (None, 0))
            return "aten.sym_size.int", [name and Ref(name), axis]
        if (target := _OPERATORS.get(type(expression).__name__)) is None:
            raise MeshwrightError(f"cannot record the computation of {expression}")
        first, *rest = expression.args
        operands = [first, expression.func(*rest)] if len(rest) > 1 else expression.args
        return target, [*map(self.argument, operands)]
