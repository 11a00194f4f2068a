"""The parts that `tp-shard` would give to any number of ranks, found without rewriting."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...base.dtypes import Array
from ...base.shares import Shares
from ...ir.graph import GraphOp
from ...ir.sharding import Cut
from ...ir.types import stated_dims
from ..analysis.cuts import Cuts
from ..analysis.division import Division
from ..sharding.axis_facts import AxisFacts
from ..tp_shard.region import Region
from ..tp_shard.search import Search
from ..tp_shard.seeds import choose_regions
from .layout import TENSOR_AXIS


class Held(NamedTuple):
    """How two ranks hold a value. It is the same for a weight and its transpose, in any layer."""

    cuts: tuple[Cut, ...]
    dims: frozenset[Hashable] = frozenset()

    @staticmethod
    def of(value: SSAValue, cuts: Cuts) -> Held:
        return Held(tuple(cut for _, cut in cuts), frozenset(stated_dims(value)))


def fractions_of(cuts: tuple[Cut, ...], ranks: int) -> Array:
    """The part of a value that each rank holds."""
    each = (1 / ranks if cut.parts is None else cut.mask.mean(axis=1) for cut in cuts)
    return np.ones(ranks) * math.prod(each)


class TensorParts:
    """Only one block of each form is searched again. That tells where heads and blocks end."""

    def __init__(self, graph: GraphOp) -> None:
        self._graph = graph
        self._known: dict[tuple[int, Shares], dict[Held, Array]] = {}

    @cached_property
    def _samples(self) -> list[Region]:
        facts = AxisFacts(self._graph, TENSOR_AXIS).with_ranks(2)
        regions, _ = choose_regions(facts, vocabulary=True)
        forms = ([v.type for op in (*r.matmuls, r.seed.op) for v in op.operands] for r in regions)
        return list(dict(zip(map(tuple, forms), regions, strict=True)).values())

    def of(self, held: Held, ranks: int, shares: Shares) -> Array:
        """Each rank's part of a value. Outside the blocks, that is simply its share."""
        if ranks == 1:
            return np.ones(1)
        if (ranks, shares) not in self._known:
            self._known[ranks, shares] = self._table(ranks, shares)
        table = self._known[ranks, shares]
        is_weighted = shares and all(cut.parts is not None for cut in held.cuts)
        plain = np.array(shares if is_weighted else [1] * ranks)
        known = (table[key] for key in (held, Held(held.cuts)) if key in table)
        return next(known, plain / plain.sum())

    def _table(self, ranks: int, shares: Shares) -> dict[Held, Array]:
        table: dict[Held, Array] = {}
        for region in self._samples:
            search, seed = Search(region.facts.with_ranks(ranks, shares)), region.seed
            axes = [axis for axis, _ in seed.needs[seed.first_divided]]
            if region.kind == "block":
                offer = search.block(seed.op)
            else:
                offer = search.search(region.kind, seed.op, seed.first_divided, axes)
            for op, division in region.divisions.items():
                new = offer.region.divisions.get(op) if offer else None
                parts = dict(_holdings(new)) if new else {}
                for value, cuts in _holdings(division):
                    part = fractions_of(Held.of(value, parts.get(value, ())).cuts, ranks)
                    held = Held.of(value, cuts)
                    table.setdefault(held, part)
                    table.setdefault(Held(held.cuts), part)
        return table


def _holdings(division: Division) -> Iterator[tuple[SSAValue, Cuts]]:
    values = (*division.op.inputs, *division.op.results)
    for value, cuts in zip(values, (*division.needs, *division.gives), strict=True):
        if value is not None and cuts:
            yield value, cuts
