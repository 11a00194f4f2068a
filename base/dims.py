"""Symbolic sizes.

A `Dim` is an int, a polynomial over symbols (`B*S`, `S + P`), or a value that depends on the rank.
All are kept in a normal form, so `==` means *provably equal* and `!=` only *not known to be*.
Symbols are never negative. A symbol whose name starts with `?` has no name in the model.
"""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Final, TypeAlias

from .strings import quote


class Expr:
    """A size that is not one known integer."""

    __slots__ = ("_text",)
    _text: str

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._text == other._text

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _mul(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return _mul(self, -1)

    def __sub__(self, other: Dim) -> Dim:
        return _add(self, -other)

    def __rsub__(self, other: Dim) -> Dim:
        return _add(-self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - floor_div(self, other) * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - floor_div(other, self) * self


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim | None, ...]
"""The dims of a tensor. None is unknown, and is not equal even to another unknown."""

_PLAIN_SYMBOL: Final = re.compile(r"(?!loc$)[A-Za-z_][A-Za-z0-9_]*|\?[0-9]+")


class Atom:
    """A symbol, or `floordiv`, `min`, `max` or `broadcast` of dims that does not simplify."""

    __slots__ = ("args", "name", "text")

    def __init__(self, name: str, args: tuple[Dim, ...] = ()) -> None:
        self.name, self.args = name, args
        if name == "floordiv" and args and _rounds_up(*args):
            self.text = f"ceildiv({args[0] - args[1] + 1}, {args[1]})"
        elif args:
            self.text = f"{name}({', '.join(map(str, args))})"
        else:
            plain = _PLAIN_SYMBOL.fullmatch(name)
            self.text = name if plain else quote(name)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __lt__(self, other: Atom) -> bool:
        return self.text < other.text


Monomial: TypeAlias = tuple[Atom, ...]


class Polynomial(Expr):
    """A sum of products of atoms, with integer coefficients."""

    __slots__ = ("terms",)

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        text = ""
        for atoms, count in self.terms.items():
            words = [str(abs(count))] if abs(count) != 1 or not atoms else []
            sign = (" - " if count < 0 else " + ") if text else "-" * (count < 0)
            text += sign + "*".join(words + [atom.text for atom in atoms])
        self._text = text


class PerRank(Expr):
    """A size with one value for each position on a mesh axis, written `tp[5, 4]`."""

    __slots__ = ("axis", "values")

    def __init__(self, axis: str, values: tuple[Dim, ...]) -> None:
        self.axis, self.values = axis, values
        self._text = f"{axis}[{', '.join(map(str, values))}]"


def symbol(name: str) -> Expr:
    return Polynomial({(Atom(name),): 1})


def per_rank(axis: str, values: Sequence[Dim]) -> Dim:
    """The dim that is `values[i]` at position i of a mesh axis."""
    values = [on_rank(value, {axis: i}) for i, value in enumerate(values)]
    for inner in values:
        # Axes nest in name order, which keeps the form normal.
        if isinstance(inner, PerRank) and inner.axis < axis:
            rows = [[on_rank(v, {inner.axis: i}) for v in values] for i in range(len(inner.values))]
            return per_rank(inner.axis, [per_rank(axis, row) for row in rows])
    return values[0] if len(set(values)) == 1 else PerRank(axis, tuple(values))


def on_rank(dim: Dim, position: Mapping[str, int]) -> Dim:
    """`dim` as the rank at `position` (mesh axis to index) sees it."""
    if not isinstance(dim, PerRank):
        return dim
    if dim.axis in position:
        return on_rank(dim.values[position[dim.axis]], position)
    return per_rank(dim.axis, [on_rank(value, position) for value in dim.values])


def _each_rank(function: Callable[[Dim, Dim], Dim | None], a: Dim, b: Dim) -> Dim | None:
    ranked = a if isinstance(a, PerRank) else b
    assert isinstance(ranked, PerRank)
    positions = [{ranked.axis: i} for i in range(len(ranked.values))]
    values = [function(on_rank(a, at), on_rank(b, at)) for at in positions]
    known = [value for value in values if value is not None]
    return per_rank(ranked.axis, known) if len(known) == len(values) else None


def _binary(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim]:
    """Extend a function of rank-independent dims to all dims, and cache it."""

    @lru_cache(maxsize=1 << 14)
    def extended(a: Dim, b: Dim) -> Dim:
        if isinstance(a, PerRank) or isinstance(b, PerRank):
            result = _each_rank(extended, a, b)
            assert result is not None
            return result
        return function(a, b)

    extended.__doc__ = function.__doc__
    return extended


def _terms(dim: Dim) -> Mapping[Monomial, int]:
    if isinstance(dim, Polynomial):
        return dim.terms
    assert isinstance(dim, int)
    return {(): dim} if dim else {}


def _rounds_up(a: Dim, b: Dim) -> bool:
    """Whether `a // b` reads better as the ceiling of a division."""
    return isinstance(b, int) and b > 1 and _terms(a).get(()) == b - 1


def _from_terms(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for atoms, count in terms:
        total[atoms] = total.get(atoms, 0) + count
    total = {atoms: count for atoms, count in total.items() if count}
    return Polynomial(total) if any(total) else total.get((), 0)


def _call(name: str, *args: Dim) -> Dim:
    return Polynomial({(Atom(name, args),): 1})


def as_atom(dim: Dim | None) -> Atom | None:
    """The atom that `dim` consists of, if it is exactly one."""
    if isinstance(dim, Polynomial) and len(dim.terms) == 1:
        [(atoms, count)] = dim.terms.items()
        if count == 1 and len(atoms) == 1:
            return atoms[0]
    return None


def as_symbol(dim: Dim | None) -> str | None:
    atom = as_atom(dim)
    return atom.name if atom and not atom.args else None


@_binary
def _add(a: Dim, b: Dim) -> Dim:
    return _from_terms([*_terms(a).items(), *_terms(b).items()])


@_binary
def _mul(a: Dim, b: Dim) -> Dim:
    left, right = _terms(a).items(), _terms(b).items()
    return _from_terms((tuple(sorted(x + y)), m * n) for x, m in left for y, n in right)


@lru_cache(maxsize=1 << 14)
def exact_div(a: Dim, b: Dim) -> Dim | None:
    """`a / b` if it provably leaves no remainder."""
    if b == 0:
        return None
    if isinstance(a, PerRank) or isinstance(b, PerRank):
        return _each_rank(exact_div, a, b)
    lead, lead_count = next(iter(_terms(b).items()))
    quotient: Dim = 0
    while a != 0:
        atoms, count = next(iter(_terms(a).items()))
        rest = list(atoms)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if count % lead_count:
            return None
        term = _from_terms([(tuple(rest), count // lead_count)])
        quotient, a = quotient + term, a - term * b
    return quotient


@_binary
def floor_div(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded down."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if (exact := exact_div(a, b)) is not None:
        return exact
    if not isinstance(b, int) or b == 0:
        return _call("floordiv", a, b)
    if b < 0:
        return floor_div(-a, -b)
    whole = _from_terms((m, n // b) for m, n in _terms(a).items() if not m or n % b == 0)
    rest = a - whole * b
    if isinstance(rest, int):
        return whole + rest // b
    common = math.gcd(b, *(n for m, n in _terms(rest).items() if m))
    reduced = _from_terms((m, n // common) for m, n in _terms(rest).items())
    return whole + _call("floordiv", reduced, b // common)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return floor_div(a + b - 1, b)


@lru_cache(maxsize=1 << 14)
def is_nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` is provable."""
    if isinstance(dim, int):
        return dim >= 0
    if isinstance(dim, PerRank):
        return all(map(is_nonnegative, dim.values))
    terms = _terms(dim)
    if all(n > 0 and all(map(_atom_is_nonnegative, atoms)) for atoms, n in terms.items()):
        return True
    # Replace one min or max by each of its arguments, which bound it on one side.
    for atoms, count in terms.items():
        if len(atoms) == 1 and atoms[0].args and atoms[0].name in ("min", "max"):
            rest = dim - _from_terms([(atoms, count)])
            cases = (is_nonnegative(rest + count * arg) for arg in atoms[0].args)
            if any(cases) if (atoms[0].name == "max") == (count > 0) else all(cases):
                return True
            if len(terms) > 4:  # Trying every order of replacement is exponential.
                break
    return False


def _atom_is_nonnegative(atom: Atom) -> bool:
    if atom.args and atom.name == "max":
        return any(map(is_nonnegative, atom.args))
    return (bool(atom.args) and atom.name == "broadcast") or all(map(is_nonnegative, atom.args))


def _choice(name: str, a: Dim, b: Dim) -> Dim:
    return _call(name, *sorted((a, b), key=str))


@_binary
def minimum(a: Dim, b: Dim) -> Dim:
    return a if is_nonnegative(b - a) else b if is_nonnegative(a - b) else _choice("min", a, b)


@_binary
def maximum(a: Dim, b: Dim) -> Dim:
    return b if is_nonnegative(b - a) else a if is_nonnegative(a - b) else _choice("max", a, b)


def matches(dim: Dim, full: Dim) -> bool:
    """Whether `dim`, if it broadcasts against `full` at all, is as long as `full`."""
    if dim == full:
        return True
    # A table sliced to the length: `min(S, 512)` is 1 only where S is.
    atom = as_atom(dim)
    if atom is None or atom.name != "min" or full not in atom.args:
        return False
    return all(arg == full or is_nonnegative(arg - 2) for arg in atom.args)


@_binary
def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that broadcasting gives: `b` where `a` is 1, and otherwise `a`."""
    for x, y in ((a, b), (b, a)):
        if x == 1 or matches(x, y):
            return y
    for x, y in ((a, b), (b, a)):
        atom = as_atom(y)
        if isinstance(y, int) or (atom and atom.name == "broadcast" and x in atom.args):
            return y
    return _choice("broadcast", a, b)


FUNCTIONS: Final[Mapping[str, Callable[[Dim, Dim], Dim]]] = {
    "floordiv": floor_div,
    "ceildiv": ceil_div,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}
_OPERATORS: Final[Mapping[type, Callable[[Dim, Dim], Dim]]] = {
    ast.Add: _add,
    ast.Sub: lambda a, b: a - b,
    ast.Mult: _mul,
    ast.FloorDiv: floor_div,
}


def read_formula(name: str, known: Container[str]) -> Dim | None:
    """The size that a dim's name spells, such as `past + length`, if all its symbols are known."""

    def value(node: ast.expr) -> Dim:
        match node:
            case ast.Name(id=word) if word in known:
                return symbol(word)
            case ast.Constant(value=int(number)):
                return int(number)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            case _:
                raise ValueError

    if name in known:
        return symbol(name)
    if len(name) > 200 or not all(c.isalnum() or c in "_+-*/() " for c in name):
        return None
    try:
        return value(ast.parse(name.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None


def product(dims: Iterable[Dim | None]) -> Dim | None:
    """The product, or None if a dim is unknown."""
    total: Dim = 1
    for dim in dims:
        if dim is None:
            return None
        total = total * dim
    return total


def same(a: Dim | None, b: Dim | None) -> bool:
    """Whether two dims are known and provably equal."""
    return a is not None and a == b


def differ(a: Dim | None, b: Dim | None) -> bool:
    """Whether two dims can never be equal."""
    if a is None or b is None:
        return False
    gap = a - b
    return isinstance(gap, int) and gap != 0


@lru_cache(maxsize=1 << 14)
def symbols(dim: Dim | None) -> frozenset[str]:
    if isinstance(dim, PerRank):
        return frozenset[str]().union(*map(symbols, dim.values))
    names: set[str] = set()
    for atoms in dim.terms if isinstance(dim, Polynomial) else ():
        for atom in atoms:
            names.update(*map(symbols, atom.args)) if atom.args else names.add(atom.name)
    return frozenset(names)


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """`dim` with the named symbols replaced."""
    if isinstance(dim, int):
        return dim
    if isinstance(dim, PerRank):
        return per_rank(dim.axis, [substitute(value, values) for value in dim.values])
    total: Dim = 0
    for atoms, count in _terms(dim).items():
        term: Dim = count
        for atom in atoms:
            if atom.args:
                term = term * FUNCTIONS[atom.name](*(substitute(a, values) for a in atom.args))
            else:
                term = term * (values[atom.name] if atom.name in values else symbol(atom.name))
        total = total + term
    return total


def estimate(dim: Dim | None, symbol_size: int = 64) -> int:
    """A typical value, for ranking costs: the largest over ranks, with every symbol alike."""
    if dim is None:
        return symbol_size
    if isinstance(dim, PerRank):
        return max(estimate(value, symbol_size) for value in dim.values)
    value = substitute(dim, dict.fromkeys(symbols(dim), symbol_size))
    assert isinstance(value, int)
    return value
