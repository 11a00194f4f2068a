"""Chooses which matmuls to divide, from dataflow and sizes alone.

Each weight matmul is tried with its contraction divided. It becomes a row-parallel seed if that
division carries back to the columns of other weights, so that a whole block costs one all-reduce.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import estimate
from ...ir.declined import Declined
from ...ir.factors import Axis, Factor, Role, Sum, axes_with, factors_in, size_of
from ...ir.op import Op
from ...ir.query import known_shape
from ...ir.types import stated_dims
from ..analysis.cuts import Cuts
from ..analysis.division import ANY_ROLE, layout_at
from ..analysis.graph_facts import elements
from ..sharding.annotations import annotation_of, describe, open_axis, requested
from ..sharding.axis_facts import AxisFacts
from .candidates import candidates
from .region import WIDENING, Region, RegionKind, Trial, matmuls_behind

_UNPAIRED: Final = "it pairs with no other matmul, so it would need a collective of its own"
_NARROWEST: Final = 16
"""A contraction this many times narrower than its result saves less than its all-reduce costs."""


def choose_regions(facts: AxisFacts, *, vocabulary: bool) -> tuple[list[Region], dict[Op, str]]:
    """The regions to divide, and for each matmul that was tried in vain, the reason."""
    chooser = _Chooser(facts)
    # A matmul that widens its input is usually a block's first, so it waits for the others.
    widths = {op: chooser.widths(op) for op in facts.weight_index}
    chooser.add_blocks([op for op, (k, n) in widths.items() if n < WIDENING * k])
    largest = max((k * n for k, n in widths.values()), default=0)
    heads = [op for op in chooser.final_matmuls() if _is_head(*widths[op], largest)]
    if vocabulary:
        chooser.add_heads(heads)
        chooser.add_embeddings()
    else:
        chooser.reasons |= dict.fromkeys(chooser.unpaired(heads), "the option vocabulary is off")
    late = [op for op, (k, n) in widths.items() if WIDENING * k <= n < _NARROWEST * k]
    chooser.add_blocks([op for op in late if vocabulary or op not in heads])
    if vocabulary and not chooser.regions:
        chooser.add_heads(chooser.unpaired(chooser.final_matmuls()))
    return sorted(chooser.regions, key=lambda r: facts.order[r.seed.op]), chooser.reasons


def _is_head(inner: int, width: int, largest: int) -> bool:
    """Whether a last matmul repays a gather, as a pooler, classifier or adapter does not."""
    is_pooler = inner == width
    is_classifier = width < inner / 2
    is_small = inner * width < largest / 8
    return not (is_pooler or is_classifier or is_small)


class _Chooser:
    def __init__(self, facts: AxisFacts) -> None:
        self.facts = facts
        self.regions: list[Region] = []
        self.taken: set[Op] = set()
        self.reasons: dict[Op, str] = {}
        self.origins: dict[tuple[SSAValue, int], Axis] = {}

    def weight_axes(self, op: Op) -> tuple[list[int], list[int]]:
        """The weight's contracted axes, and those that only it brings to the result."""
        factors, index = self.facts.factors(op), self.facts.weight_index[op]
        assert factors is not None
        shared = {f for axis in factors.operands[1 - index] or () for f in factors_in(axis)}
        layout = factors.operands[index] or ()
        own = [i for i, axis in enumerate(layout) if shared.isdisjoint(factors_in(axis))]
        return axes_with(layout, Role.REDUCED), own

    def widths(self, op: Op) -> tuple[int, int]:
        """The sizes of a matmul's contraction and of its result, per row."""
        sizes = [estimate(dim) for dim in known_shape(self.facts.weight(op))]
        inner, width = (math.prod(sizes[axis] for axis in axes) for axes in self.weight_axes(op))
        return inner, width

    def unpaired(self, matmuls: list[Op]) -> list[Op]:
        """Those that are not the end of a block which failed to divide."""
        return [op for op in matmuls if self.reasons.get(op, _UNPAIRED) == _UNPAIRED]

    def accept(self, region: Region | None) -> None:
        if region is not None:
            self.regions.append(region)
            self.taken.update(region.divisions)

    def add_blocks(self, seeds: list[Op]) -> None:
        """Accept the largest regions first, and try a seed again if one has taken its ops."""
        regions = [r for op in seeds if op not in self.taken and (r := self.block(op))]
        ends = {r.seed.op for r in regions if (size := self.widths(r.seed.op))[0] >= size[1]}
        # A classifier can reach back to the last layer's blocks, and must not take their ends.
        for first in sorted(regions, key=lambda r: (not ends.isdisjoint(r.columns), -r.gain)):
            op = first.seed.op
            if op not in self.taken:
                self.accept(first if self.taken.isdisjoint(first.divisions) else self.block(op))
        # Only a matmul with undivided weights behind it is the end of a block that failed.
        for op in (op for op in seeds if op not in self.taken):
            annotated = annotation_of(self.facts.weight(op), self.facts.mesh_axis)
            if not annotated and self.taken.issuperset(matmuls_behind(self.facts, op)):
                self.reasons[op] = _UNPAIRED

    def block(self, op: Op) -> Region | None:
        index, (contracted, _) = self.facts.weight_index[op], self.weight_axes(op)
        best = self.search("block", op, index, contracted, statistics=False)
        if best is None or best.stops:
            other = self.search("block", op, index, contracted, statistics=True)
            if other is not None and (best is None or other.gain > best.gain):
                best = other
        if best is not None and not best.columns:
            self.reasons[op] = str(best.stops[0]) if best.stops else _UNPAIRED
            return None
        return best

    def search(
        self, kind: RegionKind, op: Op, index: int, axes: list[int], *, statistics: bool = False
    ) -> Region | None:
        """The best balanced cut of an operand that carries back furthest."""
        facts, best = self.facts, None
        note = annotation_of(op.operands[index], facts.mesh_axis)
        small = f"its weight is too small for {facts.ranks} ranks"
        self.reasons.setdefault(op, f"an annotation asks for {describe(note)}" if note else small)
        for cuts in self.choices(op, index, axes):
            try:
                seed = facts.push(op, index, cuts, ANY_ROLE)
                region = Trial(Region(facts, kind, seed), self.taken, statistics=statistics).grow()
            except Declined as error:
                self.reasons[op] = str(error)
                if error.final:
                    break
                continue
            if best is None or region.gain > best.gain:
                best = region
            if all(stop.final for stop in region.stops):
                break
        return best

    def choices(self, op: Op, index: int, axes: list[int]) -> Iterator[Cuts]:
        facts, value = self.facts, op.operands[index]
        note = annotation_of(value, facts.mesh_axis)
        if note is not None and open_axis(note) is None:
            cuts = requested(note, facts.ranks)
            if cuts and all(axis in axes for axis, _ in cuts):
                yield cuts
            return
        for axis in axes:
            size = known_shape(value)[axis]
            if isinstance(size, int):
                segments = self.segments(op, index, axis) or (size,)
                yield from (((axis, cut),) for cut in candidates(segments, facts.ranks))

    def segments(self, op: Op, index: int, axis: int) -> tuple[int, ...] | None:
        """The sizes of the pieces, if a contraction runs over a concatenation."""
        factors = self.facts.factors(op)
        assert factors is not None
        factor = (factors.operands[index] or ())[axis]
        value: SSAValue | None = op.operands[1 - index]
        layout = factors.operands[1 - index] if factors.is_matmul else None
        # The walk may run down the whole residual stream, so its end is noted for every step.
        steps: list[tuple[SSAValue, int]] = []
        while isinstance(factor, Factor) and layout and factor in layout and value is not None:
            steps.append((value, list(layout).index(factor)))
            if steps[-1] in self.origins:
                factor = self.origins[steps[-1]]
                break
            source = self.facts.top_producer(value)
            factors = source and self.facts.factors(source)
            if source is None or factors is None or factors.is_matmul or len(source.results) != 1:
                break
            factor = (factors.results[0] or ())[steps[-1][1]]
            value, layout = source.input(0), layout_at(factors.operands, 0)
        self.origins.update(dict.fromkeys(steps, factor))
        sizes = [size_of(piece) for piece in factor.segments] if isinstance(factor, Sum) else []
        static = tuple(size for size in sizes if isinstance(size, int))
        return static if static and len(static) == len(sizes) else None

    def final_matmuls(self) -> list[Op]:
        """The undivided weight matmuls that no other matmul follows."""
        before_matmul: set[SSAValue] = set()
        matmuls: list[Op] = []
        for op in reversed(self.facts.ops):
            last = before_matmul.isdisjoint(op.results)
            if op in self.facts.weight_index and last and op not in self.taken:
                matmuls.append(op)
            if op in self.facts.weight_index or not last:
                before_matmul.update(op.operands)
        return matmuls

    def add_heads(self, heads: Collection[Op]) -> None:
        for op in heads:
            columns = self.weight_axes(op)[1][-1:]
            self.accept(self.search("head", op, self.facts.weight_index[op], columns))

    def add_embeddings(self) -> None:
        """Divide the largest tables that are looked up by an input. Small ones are not worth it."""
        facts = self.facts
        from_inputs = facts.downstream(facts.graph.block.args)
        tables: dict[Op, list[int]] = {}
        for op in (op for op in facts.ops if not from_inputs.isdisjoint(op.operands)):
            table, factors = op.operands[0], facts.factors(op)
            if factors and table in facts.static and len(stated_dims(table)) == 2:
                rows = axes_with(layout_at(factors.operands, 0), Role.LOOKUP)
                if rows and op.operands[1] not in facts.projected:
                    tables[op] = rows
        largest = max((elements(op.operands[0]) for op in tables), default=0)
        weights = [elements(facts.weight(op)) for op in facts.weight_index]
        for op, rows in tables.items():
            size = elements(op.operands[0])
            is_minor = size <= largest / 2  # Positions or token types, beside the vocabulary.
            is_small = size < min(weights, default=0)
            if not (is_minor or is_small or op in self.taken):
                self.accept(self.search("embedding", op, 0, rows))
