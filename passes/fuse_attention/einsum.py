"""Rewrites the two products of attention from Einsum to MatMul."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import SSAValue

from ...dialects.tensor.factors.contraction import einsum_labels
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.op import Op
from ...ir.query import known_dims


class Term(NamedTuple):
    value: SSAValue
    labels: str


def scores_as_matmul(b: Builder, op: Op) -> SSAValue:
    """The last axis of the result counts the keys, and the one before it the queries."""
    first, second, out = _terms(op)
    q, k = (second, first) if out[-1:] in first.labels else (first, second)
    return _matmul(b, q, k, out)


def result_as_matmul(b: Builder, op: Op, weights: SSAValue) -> SSAValue:
    """The `weights` stay as they are, and the values and the result are transposed to suit."""
    first, second, out = _terms(op)
    p, v = (first, second) if first.value is weights else (second, first)
    order = p.labels[:-1] + "".join(label for label in v.labels if label not in p.labels)
    if sorted(order) != sorted(out):
        raise Declined("it does not sum over the keys alone")
    return b.transpose(_matmul(b, p, v, order), [order.index(label) for label in out])


def _terms(op: Op) -> tuple[Term, Term, str]:
    """The operands and the result's labels."""
    if "->" not in op.attr("equation"):
        raise Declined("the equation does not name its result")
    for value in (*op.operands, *op.results):
        known_dims(value)  # Declines if any dim is unknown.
    labels, out = einsum_labels(op)
    if any(len(set(each)) != len(each) for each in (*labels, out)):
        raise Declined("the equation takes a diagonal")
    first, second = map(Term, op.operands, labels)
    return first, second, out


def _matmul(b: Builder, left: Term, right: Term, out: str) -> SSAValue:
    outer, row, column = out[:-2], out[-2:-1], out[-1:]
    summed = set(left.labels + right.labels) - set(out)
    if len(out) < 2 or len(summed) != 1 or row in right.labels or column in left.labels:
        raise Declined("it is not a product of matrices in the last two axes")
    [inner] = summed
    a, c = _arranged(b, left, outer + row + inner), _arranged(b, right, outer + inner + column)
    if known_dims(a)[-1] != known_dims(c)[-2] and 1 in (known_dims(a)[-1], known_dims(c)[-2]):
        raise Declined("it broadcasts the axis that it sums over")
    return b.op("MatMul", a, c)


def _arranged(b: Builder, term: Term, order: str) -> SSAValue:
    """The operand with its axes in `order`, and of size 1 where it has no such label."""
    own = dict(zip(term.labels, known_dims(term.value), strict=True))
    x = b.transpose(term.value, [term.labels.index(label) for label in order if label in own])
    return b.reshape(x, [own.get(label, 1) for label in order])
