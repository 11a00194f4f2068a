"""The ops that plugins describe. A description is the op's definition, and no pass's finding."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ....base.plugins import with_plugins
from ....dialects.tensor.factors.described import LEADING, Signature
from ....ir.factors import Role
from ..indices import follow
from ..step import Rule, Step
from ..values import Value
from .elementwise import broadcast


def described_rule(kind: str) -> Rule | None:
    """None unless the factors are text, since a function needs the op as IR."""
    description = with_plugins().ops.get(kind)
    if description is None or not isinstance(description.factors, str):
        return None
    if description.factors == "elementwise":
        return broadcast
    signature = Signature(description.factors, description.whole, description.summed)
    return partial(_by_signature, signature, description.summed)


def _by_signature(signature: Signature, summed: Sequence[str], step: Step) -> list[Value]:
    def indices(term: Sequence[str], value: Value) -> list[tuple[str, int] | None]:
        named = [(word, 0) for word in term if word != LEADING]
        leading = [(LEADING, axis) for axis in range(len(named) - value.ndim, 0)]
        return [None if signature.role(i[0]) is Role.WHOLE else i for i in (*leading, *named)]

    operands = {i: indices(signature.operands[i], x) for i, x in step.operands.items()}
    sums = [index for each in operands.values() for index in each if index and index[0] in summed]
    return follow(step, operands, [*map(indices, signature.results, step.results)], summed=sums)
