"""How partial sums, and all else that belongs to no axis, pass through an op."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...base.parts import Classes, Parts
from ...base.reshaping import Axes
from .findings import Fault
from .step import Step
from .values import Value, Zeros, implies, own_values, product, settled


class Linear(NamedTuple):
    """The operands in which an op is linear."""

    adds: Collection[int] = ()
    """In all of these together, as Add is."""
    multiplies: Collection[int] = ()
    """In any one of these, as Mul is."""


NOT_LINEAR = Linear()
FIRST = Linear(multiplies=[0])


def facts_of(step: Step, operands: Mapping[int, Value], linear: Linear) -> Value:
    """A result of `operands`, so far without a type and axes."""
    for index, value in operands.items():
        if value.partial and index not in (*linear.adds, *linear.multiplies):
            raise unreduced(value, f"{step.kind} is not linear in it")
    terms = [operands[index] for index in linear.adds if index in operands]
    factors = [operands[index] for index in linear.multiplies if index in operands]
    others = [value for index, value in operands.items() if index not in linear.adds]
    partial, zeros = None, Zeros.NOWHERE
    if terms:
        terms, partial, zeros = _sum(terms)
    for factor in factors:
        if partial and factor.partial:
            raise unreduced(factor, "it is multiplied by another")
        partial, zeros = partial or factor.partial, max(zeros, factor.zeros, key=lambda z: z.value)
    values = [*terms, *others]
    if zeros is Zeros.EVERYWHERE:
        return Value(step.results[0].dtype, None, zeros=zeros, stored=all(v.stored for v in values))
    return Value(
        step.results[0].dtype,
        None,
        own=tuple(parts for value in values for parts in value.own),
        partial=partial,
        of_weights=any(value.of_weights for value in values),
        looked_up=any(value.looked_up for value in values),
        zeros=zeros,
        stored=all(value.stored for value in values),
    )


def unreduced(value: Value, why: str) -> Fault:
    return Fault(f"reads a partial sum that is not reduced, and {why}", certain=value.of_weights)


def _sum(values: Sequence[Value]) -> tuple[list[Value], Classes | None, Zeros]:
    terms = [value for value in values if value.zeros is not Zeros.EVERYWHERE]
    if not terms:
        return [*values], None, Zeros.EVERYWHERE
    if partial := product(*(term.partial for term in terms)):
        certain = any(term.of_weights for term in terms)
        terms = [_as_term(term, partial, certain=certain) for term in terms]
    masked = all(term.zeros is Zeros.OTHERS_ROWS for term in terms)
    return terms, partial, Zeros.OTHERS_ROWS if masked else Zeros.NOWHERE


def _as_term(term: Value, partial: Classes, *, certain: bool) -> Value:
    """Whatever is added to a partial sum must itself be another term on each of its ranks."""
    if term.partial == partial:
        return term
    is_masked = term.zeros is Zeros.OTHERS_ROWS
    own = [] if term.looked_up and not is_masked else [parts.classes for parts in term.own]
    if not ((differing := product(term.partial, *own)) and implies(differing, partial)):
        message = (
            "adds a value that several ranks hold to a partial sum: if the sum is reduced later, "
            "the value counts once for each rank"
        )
        raise Fault(message, certain=certain)
    if (route := term.route) and implies(partial, route.classes):
        others = tuple(parts for parts in term.own if parts is not route)
        return term._replace(own=others, looked_up=False, zeros=Zeros.NOWHERE)
    return term


def typed(facts: Value, kind: Value, axes: Axes | None = None, *loose: Parts) -> Value:
    """The result of the type `kind` that has these facts and axes."""
    value = facts._replace(
        dtype=kind.dtype,
        sizes=kind.sizes,
        axes=kind.axes if axes is None else axes,
        own=facts.own + loose,
        numbers=None,
        pieces=(),
    )
    return settled(value, certain=facts.of_weights)


def as_own(value: Value) -> Value:
    """A partial sum as a result of each rank's own, which may be reduced or used as it is."""
    if value.partial is None:
        return value
    own = (*value.own, own_values(value.partial))
    return settled(value._replace(own=own, partial=None, of_weights=False))


def opaque(step: Step, why: str) -> list[Value]:
    """The results of an op that cannot be followed. That is no loss unless it is given parts."""
    operands = step.operands
    loose = [parts for value in operands.values() for parts in value.placed]
    if loose or any(value.partial for value in operands.values()):
        step.doubt(f"it works on the ranks' parts, and {why}")
    facts = facts_of(step, {i: v._replace(partial=None) for i, v in operands.items()}, NOT_LINEAR)
    facts = facts._replace(partial=product(*(value.partial for value in operands.values())))
    unordered = [Parts(parts.size, parts.held, "own") for parts in loose]
    return [typed(facts, kind, None, *unordered) for kind in step.results]
