"""Sizes that follow from the model running at all.

`x[B, S] + y[B, T]` has `broadcast(S, T)` columns. If a later op needs that to be `S`, it is `S`
everywhere, because the model fails otherwise. Deductions assume that tensors are not empty.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Final

from ....base import dims
from ....base.dims import Atom, Dim, Polynomial
from ....ir.core_ops import DimsOp
from ....ir.graph import GraphOp, ReturnOp, input_symbols, walk
from ....ir.op import Op
from ....ir.types import ValueType, dtype_of, map_dims, shape_of, stated_dims, value_type
from ....ir.xdsl_internals import set_type

_MAX_ROUNDS: Final = 8


class Equalities:
    """Atoms whose values are known in simpler terms."""

    def __init__(self) -> None:
        self.values: dict[Atom, Dim] = {}
        self._simplified: dict[Dim, Dim] = {}

    def add(self, atom: Atom, value: Dim) -> None:
        self.values[atom] = value
        self._simplified.clear()

    def dim(self, dim: Dim) -> Dim:
        if not isinstance(dim, Polynomial):
            return dim
        if dim not in self._simplified:
            self._simplified[dim] = dim  # Ends the search if facts refer to one another.
            terms = (dims.product([n, *map(self._atom, atoms)]) for atoms, n in dim.terms.items())
            self._simplified[dim] = sum(term or 0 for term in terms)
        return self._simplified[dim]

    def _atom(self, atom: Atom) -> Dim:
        if atom in self.values:
            return self.dim(self.values[atom])
        if not atom.args:
            return _as_dim(atom)
        a, b = map(self.dim, atom.args)
        if atom.name == "floordiv" and b == 0:
            return _as_dim(atom)
        # The shorter of two sizes can win a broadcast only by being empty.
        if atom.name == "broadcast" and (dims.is_nonnegative(a - b) or dims.is_nonnegative(b - a)):
            return dims.maximum(a, b)
        applied = dims.FUNCTIONS[atom.name](a, b)
        return applied if (a, b) == atom.args else self.dim(applied)

    def type(self, kind: ValueType) -> ValueType:
        return _mapped(kind, self.dim)


def _mapped(kind: ValueType, function: Callable[[Dim], Dim]) -> ValueType:
    return map_dims(kind, lambda dim: None if dim is None else function(dim))


def _as_dim(atom: Atom) -> Dim:
    return Polynomial({(atom,): 1})


def apply_equalities(graph: GraphOp) -> None:
    """Simplify every size in the graph by what its ops require. Named symbols are kept."""
    pairs = (pair for op in graph.ops for pair in _required(op))
    gaps = dict.fromkeys(a - b for a, b in pairs if a is not None and b is not None and a != b)
    if not gaps:
        return
    inputs, facts = {name: index for index, name in enumerate(input_symbols(graph))}, Equalities()
    for _ in range(_MAX_ROUNDS):
        known = len(facts.values)
        for gap in gaps:
            if solution := _solve(facts.dim(gap), inputs):
                facts.add(*solution)
        if len(facts.values) == known:
            break
    if facts.values:
        map_sizes(graph, facts.dim)


def fix_cache_widths(graph: GraphOp) -> None:
    """Give a number to a cache's head size that an input leaves open and an attention fixes.

    onnxruntime-genai's builder names that size. Generation needs it, to make the empty cache.
    """
    sizes: dict[str, Dim] = {}
    for op in graph.ops:
        if (
            op.kind != "com.microsoft::GroupQueryAttention"
            or (past := op.input("past_key")) is None
        ):
            continue
        cache, result = stated_dims(past), stated_dims(op.results[0])
        # A quantized cache may be packed, and so be narrower than a head.
        if len(cache) == 4 and result and dtype_of(past) == dtype_of(op.results[0]):
            name, width, heads = dims.as_symbol(cache[3]), result[-1], op.attr("num_heads")
            if name is not None and isinstance(width, int) and isinstance(heads, int):
                sizes.setdefault(name, width // heads)
    if sizes:
        map_sizes(graph, lambda dim: dims.substitute(dim, sizes))


def _required(op: Op) -> Iterator[tuple[Dim | None, Dim | None]]:
    """Pairs of sizes that must be equal for `op` to run."""
    kind = op.kind
    if kind not in ("Reshape", "MatMul", "Gemm", "Concat", "Attention"):
        return
    shapes = [shape for shape in map(shape_of, op.operands) if shape]
    if len(shapes) != len(op.operands):
        return
    if kind == "Reshape" and (target := shape_of(op.results[0])) is not None:
        yield dims.product(shapes[0]), dims.product(target)
    elif kind in ("MatMul", "Gemm") and min(map(len, shapes[:2])) > 1:
        yield shapes[0][-2 if op.attr("transA") else -1], shapes[1][-1 if op.attr("transB") else -2]
    elif kind == "Concat":
        axis = op.attr("axis") % len(shapes[0])
        for shape in shapes[1:]:
            yield from (p for i, p in enumerate(zip(shapes[0], shape, strict=False)) if i != axis)
    elif kind == "Attention":
        yield from ((shapes[0][0], shape[0]) for shape in shapes[1:3])


def _solve(gap: Dim, inputs: Mapping[str, int]) -> tuple[Atom, Dim] | None:
    """An atom that `gap = 0` determines, and its value. The least plain atom is tried first."""
    if not isinstance(gap, Polynomial):
        return None
    atoms = sorted({atom for term in gap.terms for atom in term})
    for atom in sorted(
        atoms, key=lambda a: (-len(a.args and a.text), -inputs.get(a.name, 1 << 30))
    ):
        terms = {term: count for term, count in gap.terms.items() if atom in term}
        if len(terms) != 1 or not (atom.args or atom.name.startswith("?")):
            continue
        factor = dims.exact_div(Polynomial(terms), _as_dim(atom))
        value = None if factor is None else dims.exact_div(Polynomial(terms) - gap, factor)
        if value is not None and _can_replace(atom, value, inputs):
            return atom, value
    return None


def _can_replace(atom: Atom, value: Dim, inputs: Mapping[str, int]) -> bool:
    """The value must be computable wherever the atom is, and an input's dim must stay a symbol."""
    if atom.text in str(value) and (atom.args or atom.name in dims.symbols(value)):
        return False
    if atom.args:
        is_simpler = len(str(value)) < len(atom.text)
        return is_simpler and dims.symbols(value) <= inputs.keys() | dims.symbols(_as_dim(atom))
    if atom.name in inputs:
        name = dims.as_symbol(value)
        return name is not None and name.startswith("?") and name in inputs
    return dims.symbols(value) <= inputs.keys()


def map_sizes(graph: GraphOp, function: Callable[[Dim], Dim]) -> None:
    """Replace every size in the graph by one that is known to equal it."""
    mapped = partial(_mapped, function=function)
    for argument in graph.block.args:
        set_type(argument, mapped(value_type(argument)))
    for op in walk(graph.block):
        for value in (*op.results, *(arg for region in op.regions for arg in region.block.args)):
            set_type(value, mapped(value_type(value)))
        if isinstance(op, DimsOp):
            op.set_attr("values", list(map(function, op.values)))
        elif isinstance(op, ReturnOp):
            op.set_attr("types", list(map(mapped, op.types)))
