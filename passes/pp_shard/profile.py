"""What a stage would cost between any two places of the backbone, and what would cross each.

Place `i` lies just before the backbone's op `i`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Final

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import as_symbol
from ...base.dtypes import Array, DType
from ...base.plan import StatePair
from ...base.weights import Weight
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import producer
from ...ir.traits import MovesData
from ...ir.types import dtype_of, shape_of, stated_dims
from ..analysis.cost import TYPICAL_SIZE, Cost, Costs
from ..analysis.sizes import Sizes
from .backbone import Backbone

_SENDABLE: Final = (DType.F64, DType.F32, DType.F16, DType.BF16, DType.I64, DType.I32, DType.BOOL)
_LONG_PAST: Final = 1024
"""The length at which a cache counts, so that layers that share one stay together."""


class Profile:
    def __init__(self, backbone: Backbone, given: Mapping[str, int]) -> None:
        """`given` has the sizes of symbols, where sample inputs tell them."""
        self.backbone, ops = backbone, backbone.ops
        self._inputs = {name_of(value): value for value in backbone.graph.block.args}
        self.costs = Costs(backbone.facts, Sizes(given, TYPICAL_SIZE))
        self.elapsed: Array = np.cumsum([0.0, *map(self._seconds, ops)])
        """The time of all ops before each place."""
        self._readers: dict[object, list[int]] = defaultdict(list)
        self._last_read: dict[SSAValue, int] = {}
        for index, op in enumerate(ops):
            for source in backbone.sources[op]:
                self._readers[source].append(index)
            made = (v for v in backbone.reads[op] if backbone.maker.get(v) in backbone.position)
            self._last_read.update(dict.fromkeys(made, index))
        self._weights = {w: at for w, at in self._readers.items() if isinstance(w, Weight)}
        self.live = self._live_bytes(given)
        """The bytes that would pass at each place: infinite where something cannot."""
        self.widths = self._widths()
        """How unwelcome a cut is at each place, in bytes."""

    def _seconds(self, op: Op) -> float:
        """An op that takes indices and is no product reads next to nothing of its table."""
        cost, backbone = self.costs.of([op]), self.backbone
        given = (value for value in op.operands if value not in backbone.facts.static)
        is_read = op in backbone.products or not any(dtype_of(v).is_integer for v in given)
        return Cost(cost.stored * is_read, cost.work, cost.traffic, cost.calls).seconds()

    def stored(self, op: Op) -> int:
        return sum(each.nbytes for each in self.backbone.sources[op] if isinstance(each, Weight))

    def progress(self) -> Array:
        """The share of the whole cost that lies before each place."""
        first_held = np.zeros(len(self.elapsed))
        for weight, readers in self._weights.items():
            first_held[readers[0] + 1] += weight.nbytes
        return self._share(first_held.cumsum(), self.elapsed)

    def shares(self, places: Array) -> Array:
        """At [i, j], the share of the whole cost that a stage has from `places[i]` to `places[j]`.

        A weight counts on every stage that reads it, as a tied table does on the first and last.
        A stage receives while it sends, so only the slower of the two adds to its time.
        """
        steps = np.zeros((len(places) + 1,) * 2)
        for weight, readers in self._weights.items():
            after = np.unique(np.searchsorted(places, readers, side="right"))
            # A stage that starts after one reader holds the weight once it reaches the next.
            steps[np.append(0, after[:-1]), after] += weight.nbytes
            steps[after, after] -= weight.nbytes
        elapsed, passing = self.elapsed[places], self._passing_seconds()[places]
        seconds = elapsed - elapsed[:, None] + np.maximum(passing, passing[:, None])
        return self._share(steps.cumsum(0).cumsum(1)[:-1, :-1], seconds)

    def _passing_seconds(self) -> Array:
        """The time of the bytes at each place beyond those that any even cut would pass."""
        middle = self.live[(abs(self.progress() - 0.5) <= 0.25) & np.isfinite(self.live)]
        if not middle.size:
            return np.zeros(len(self.live))
        return np.maximum(self.live - middle.min(), 0) * Cost(traffic=1).seconds()

    def _share(self, stored: Array, seconds: Array) -> Array:
        """Memory and time count alike, since a pipeline is there to gain on both."""
        total = sum(weight.nbytes for weight in self._weights)
        return (stored / (total or 1) + seconds / (self.elapsed[-1] or 1)) / 2

    def _lives(self) -> Iterator[tuple[SSAValue, slice]]:
        position, maker = self.backbone.position, self.backbone.maker
        for value, last in self._last_read.items():
            yield value, slice(position[maker[value]] + 1, last + 1)

    def passing(self, place: int) -> list[SSAValue]:
        return [value for value, at in self._lives() if at.start <= place < at.stop]

    def _live_bytes(self, given: Mapping[str, int]) -> Array:
        pasts = [self._past(state) for state in self.backbone.states]
        sizes = Sizes({**given, **dict.fromkeys(filter(None, pasts), _LONG_PAST)}, TYPICAL_SIZE)
        live = np.zeros(len(self.elapsed))
        for value, places in self._lives():
            live[places] += np.inf if _obstacle(value) else sizes(value)
        return live

    def _widths(self) -> Array:
        """A state that two stages share would make all stages wait at every step."""
        is_shared = np.zeros(len(self.live), bool)
        for state in self.backbone.states:
            is_shared[self.span(state)] = True
        return np.where(is_shared, (self.live + 1) * _LONG_PAST, self.live)

    def _past(self, state: StatePair) -> str | None:
        shape = stated_dims(self._inputs[state.input]) if state.input in self._inputs else ()
        is_there = state.grows is not None and state.grows < len(shape)
        return as_symbol(shape[state.grows or 0]) if is_there else None

    def span(self, state: StatePair) -> slice:
        """The places that have some of a state's readers and its writer on either side."""
        backbone, end = self.backbone, self.backbone.graph.terminator
        touches = [*self._readers.get(self._inputs.get(state.input), ())]
        if state.output in end.names:
            writer = backbone.maker.get(end.operands[end.names.index(state.output)])
            if writer is not None and writer in backbone.position:
                touches.append(backbone.position[writer])
        return slice(min(touches, default=0) + 1, max(touches, default=0) + 1)

    def worst_obstacle(self) -> str | None:
        """Why the value that rules out most places cannot pass between stages."""
        stuck = [(at.stop - at.start, why) for v, at in self._lives() if (why := _obstacle(v))]
        return max(stuck)[1] if stuck else None


def _obstacle(value: SSAValue) -> str | None:
    op = producer(value)
    name = name_of(value) or (op and op.label)
    if shape_of(value) is None:
        return f"{name} is no tensor of known rank ({value.type})"
    while op is not None and op.has_trait(MovesData) and op.operands:
        op = producer(op.operands[0])
    # Targets fuse a product with the dequantization of its operands.
    is_rounded = op is not None and "dequantize" in op.kind.lower()
    if is_rounded or dtype_of(value) not in _SENDABLE:
        return f"{name} is {'quantized' if is_rounded else value.type}"
    return None
