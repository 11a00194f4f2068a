"""Brings operands of any rank into Attention's [batch, heads, length, size]."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.ir import SSAValue

from ...base import dims
from ...base.dims import Dim
from ...ir.builder import Builder
from ...ir.query import known_dims, producer
from ...ir.types import shape_of
from .numbers import VIEWS

Dims: TypeAlias = tuple[Dim, ...]


def total(items: Iterable[Dim]) -> Dim:
    return math.prod(items, start=1)


def reshaped(b: Builder, x: SSAValue, shape: Sequence[Dim]) -> SSAValue:
    """`x` in another shape, taken from before any earlier reshaping."""
    while shape_of(x) != tuple(shape) and (view := producer(x, *VIEWS)) is not None:
        before = shape_of(view.operands[0])
        if before is None or None in before:
            break
        x = view.operands[0]
    return b.reshape(x, shape)


@dataclass(frozen=True)
class HeadLayout:
    """How the rows of the scores, whatever their own rank, are counted by Attention."""

    batch: Dim
    heads: Dim
    queries: Dim

    @classmethod
    def choose(cls, rows: Dims, hints: Iterable[Dims], grouped: bool) -> HeadLayout:
        """`rows` is the scores' shape less its last axis; `hints` are other shapes nearby."""
        *outer, queries = rows
        if len(outer) >= 2:
            has_two_head_axes = len(outer) > 2 and (grouped or not dims.symbols(outer[-2]))
            cut = -2 if has_two_head_axes else -1
            return cls(total(outer[:cut]), total(outer[cut:]), queries)
        merged = total(outer)
        for hint in hints:
            if len(hint) == 4 and hint[0] * hint[1] == merged and hint[2] == queries:
                return cls(hint[0], hint[1], queries)
        batch = total(map(dims.symbol, dims.symbols(merged)))
        heads = dims.exact_div(merged, batch)
        if batch == 1 or heads is None or dims.symbols(heads):
            return cls(merged, 1, queries)
        return cls(batch, heads, queries)

    def place(self, b: Builder, x: SSAValue, rows: Dims) -> SSAValue:
        """`x`, which broadcasts against scores with these `rows`, at rank 4."""
        return regrouped(b, x, rows, (self.batch, self.heads, self.queries), kept=1)


def regrouped(b: Builder, x: SSAValue, old: Dims, new: Dims, kept: int) -> SSAValue:
    """`x` broadcasts against the axes `old`; make it broadcast against `new`, of the same size.

    Its last `kept` axes lie beyond those. It is expanded only where axes of size 1 merge with
    others.
    """
    own = known_dims(x)
    own = (1,) * (len(old) + kept - len(own)) + own
    own, tail = own[-kept - len(old) : -kept], own[-kept:]
    expanded: Dims = ()
    result: Dims = ()
    for source, target in _runs(old, new):
        part = own[source]
        if len(part) == len(new[target]) == 1:
            expanded, result = part + expanded, part + result
        elif total(part) == 1:
            expanded, result = part + expanded, (1,) * len(new[target]) + result
        else:
            expanded, result = old[source] + expanded, new[target] + result
    if expanded != own:
        x = b.expand(reshaped(b, x, own + tail), expanded + tail)
    return reshaped(b, x, result + tail)


def _runs(old: Dims, new: Dims) -> Iterable[tuple[slice, slice]]:
    """From the right, the runs of axes in `old` and in `new` that hold the same elements."""
    stop, left = len(old), len(new)
    while left > 1:
        starts = (i for i in reversed(range(stop)) if total(old[i:stop]) == new[left - 1])
        if (start := next(starts, None)) is None:
            break
        yield slice(start, stop), slice(left - 1, left)
        stop, left = start, left - 1
    yield slice(0, stop), slice(0, left)
