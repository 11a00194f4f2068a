"""Rows for the ops that plugins describe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from ....base.dims import Shape
from ....base.dtypes import DTYPE_NAMES
from ....base.errors import MeshwrightError
from ....base.plugins import with_plugins
from ....base.registry import OpDescription
from ....ir.factors import (
    Axis,
    Factor,
    FactorMap,
    HasFactors,
    NoFactorsError,
    Role,
    Row,
    aligned,
    broadcast_shapes,
    factors_for,
    fresh,
    ranked,
    unify,
)
from ....ir.lookup import op_class
from ....ir.op import Op
from ....ir.traits import Elementwise, attach
from .elementwise import elementwise

LEADING: Final = "..."
_DEFINED: Final[set[str]] = set()


def define_described_ops() -> None:
    """Give the registry's custom ops their rows, once."""
    ops = with_plugins().ops
    for kind in [kind for kind in ops if kind not in _DEFINED]:
        try:
            if (row := _row(ops[kind])) is not None:
                if op_class(kind).has_trait(HasFactors):
                    raise MeshwrightError("Meshwright itself has factors for it")
                factors_for(kind)(ops.guarded(kind, row, NoFactorsError))
                if ops[kind].factors == "elementwise":
                    attach(Elementwise(), kind)
        except MeshwrightError as error:
            raise ops.error(kind, f"cannot be defined: {error.message}") from None
        _DEFINED.add(kind)


def _row(description: OpDescription) -> Row | None:
    factors = description.factors
    if unknown := [name for name in description.dtypes if name not in DTYPE_NAMES]:
        raise MeshwrightError(f"{unknown[0]} is no element type")
    if isinstance(factors, str) and factors != "elementwise":
        row = Signature(factors, description.whole, description.summed).row
    elif description.whole or description.summed:
        raise MeshwrightError("whole and summed name the dims of a signature, and it has none")
    elif factors is None:
        return None
    else:
        row = elementwise if isinstance(factors, str) else factors
    dtypes = [DTYPE_NAMES[name] for name in description.dtypes]
    return (lambda op: replace(row(op), dtypes=dtypes)) if dtypes else row


class Signature:
    """A dim that some result lacks is needed whole, unless it is summed over."""

    def __init__(self, text: str, whole: Sequence[str], summed: Sequence[str]) -> None:
        self._text = text
        sides = [[term.split() for term in side.split(",")] for side in text.split("->")]
        words = [word for side in sides for term in side for word in term[term[:1] == [LEADING] :]]
        if len(sides) != 2 or not all(word.isidentifier() for word in words):
            example = '"elementwise" or as in "... k, k n -> ... n"'
            raise MeshwrightError(f'its factors must be {example}, not "{text}"')
        self.operands, self.results = sides
        given = {word for term in self.operands for word in term}
        kept = given.intersection(*self.results)
        anywhere = {word for term in self.results for word in term}
        for name in (name for name in (*whole, *summed) if name not in given):
            raise MeshwrightError(f'no operand in "{text}" has the dim {name}')
        for name in anywhere.intersection(summed):
            raise MeshwrightError(f"{name} is summed over, so no result can have it")
        self._roles = dict.fromkeys(kept, Role.PARALLEL) | dict.fromkeys(summed, Role.REDUCED)
        self._roles |= dict.fromkeys(whole, Role.WHOLE)

    def row(self, op: Op) -> FactorMap:
        if len(op.inputs) > len(self.operands) or len(op.results) > len(self.results):
            raise op.error(f'has more operands or results than its signature "{self._text}"')
        named: dict[str, Factor] = {}
        leading: dict[int, Shape] = {}
        pairs = [(i, self.operands[i], ranked(x)) for i, x in enumerate(op.inputs) if x is not None]
        for index, term, shape in pairs:
            names = [word for word in term if word != LEADING]
            extra = len(shape) - len(names)
            if extra < 0 or (extra and LEADING not in term):
                raise op.error(
                    f'operand {index} has {len(shape)} axes, which is not "{" ".join(term)}"'
                )
            leading[index] = shape[:extra]
            for name, size in zip(names, shape[extra:], strict=True):
                factor = named.setdefault(name, Factor(size, self.role(name)))
                factor.size = unify(op, factor.size, size)
        batch = fresh(broadcast_shapes(op, [*leading.values()]), self.role(LEADING))

        def layout(term: Sequence[str], first: Sequence[Axis]) -> list[Axis]:
            names = [word for word in term if word != LEADING]
            own = (named.setdefault(name, Factor(None, Role.WHOLE)) for name in names)
            return [*(first if LEADING in term else ()), *own]

        operands = {i: layout(term, aligned(leading[i], batch)) for i, term, _ in pairs}
        results = [layout(term, batch) for term in self.results]
        return FactorMap([operands.get(index) for index in range(len(op.inputs))], results)

    def role(self, name: str) -> Role:
        return self._roles.get(name, Role.WHOLE)
