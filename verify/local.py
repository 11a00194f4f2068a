"""Compares a run with a reference's, value by value, feeding it the reference's own values.

Passes keep the names of values. Where a value agrees with its namesake, or with a part of it, the
run goes on from the reference's, so rounding does not pile up and a flipped choice does not spread.

A name is only a hint, since a pass may give it to another value. So a namesake that disagrees is
no more than a suspect, and is left as it is. It is at fault if a later value that is known to have
the reference's meaning comes much closer to it once the suspect is replaced.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, Final, NamedTuple

import numpy as np

from ..base.dtypes import Array
from ..base.errors import MeshwrightError
from ..lowering.program import is_made_up
from ..runtime.model import label
from ..runtime.on_demand import OnDemandRank
from ..runtime.plan import Plan
from ..runtime.steps import RankStep, Values
from .comparison import difference, distances, is_inexact, relative_gap, same, scale_of, tensors_in
from .likeness import Likeness
from .parts import Part, PartFinder, resolution, take
from .rounding import LARGEST_RATIO, Expected, excess
from .trace import Key, Trace, fingerprint

_UNLIKE: Final = 0.15
"""From this relative gap on, a namesake is most likely another value, and no trials are spent."""
_MUCH_CLOSER: Final = 3
_CLOSER: Final = 1.25
"""Enough for a value that is beyond its estimated noise, since it may add a fault of its own."""
_EARLIEST: Final = 3
"""How many of a chain of suspects are given trials. The later ones only inherit their error."""


class Fault(NamedTuple):
    """A value that is further from the reference's than rounding explains."""

    rank: int
    name: str
    op: str | None
    node: str | None
    error: float
    """As for an output. That of an exact type is the share of elements that differ."""
    is_exact: bool
    excess: float
    """How many times its tolerance that is."""

    @staticmethod
    def of(key: Key, step: RankStep | None, actual: Array, expected: Array, excess: float) -> Fault:
        node = step.nodes[-1] if step else None
        error, is_exact = difference(actual, expected, scale_of(expected)), not is_inexact(actual)
        return Fault(*key, node and node.op_type, node and label(node), error, is_exact, excess)


class FaultFound(Exception):
    """Stops a run from within."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


@dataclass
class _Suspect:
    expected: Expected
    order: int
    gap: float
    excess: float | None
    """None until it has been given trials."""


class LocalComparison:
    """`watch` is the `Watcher` of the written ranks, whose values go into `trace`."""

    def __init__(self, reference: Trace, of_plan: Plan, trace: Trace) -> None:
        self._reference, self._of_plan, self._trace = reference, of_plan, trace
        self._finders: dict[int, PartFinder] = defaultdict(PartFinder)
        self._likeness = Likeness(reference)
        self._given: set[Key] = set()
        """The reference's values that the run has gone on from, or has computed bit for bit."""
        self._matched: set[Key] = set()
        """The run's values that have a namesake."""
        self._guessed: set[Key] = set()
        """Those of them that only look like theirs."""
        self._suspects: dict[Key, _Suspect] = {}
        self.agreed = 0

    def watch(self, rank: OnDemandRank, names: Iterable[str], values: Values) -> None:
        self._trace.meet(rank)
        for name in names:
            value = values[name]
            if name not in rank.derived and hasattr(value, "dtype"):
                key = rank.index, name
                if expected := self._namesake(rank, name, value) or self._lookalike(key, value):
                    values[name] = self._compare(key, value, expected)
            self._trace.keep(rank, [name], values)

    def check_output(self, plan: Plan, rank: int, name: str, result: Any) -> None:
        """An output has the reference's meaning for certain, in the part that the plan states."""
        for index, actual in enumerate(tensors_in(result)):
            part = partial(plan.part, name, rank=rank)
            expected = expected_output(
                self._reference, self._of_plan, name, index, part, self._given
            )
            if same(actual, value := expected.value()):
                continue
            if isinstance(result, np.ndarray):
                is_far = excess(actual, value, expected.estimated_noise(value)) > 1
                self._blame((rank, name), expected, relative_gap(actual, value), is_far)
            if (found := expected.judge(actual)) > 1:
                raise self._fault((rank, name), actual, expected, found)

    def _namesake(self, rank: OnDemandRank, name: str, value: Any) -> Expected | None:
        """New mesh axes vary slowest, which gives each rank its counterpart in a divided source."""
        reference, plan = self._reference, rank.plan
        position = list(plan.stages[plan.stage_of[rank.index]]).index(rank.index)
        keys = ((stage[position % len(stage)], name) for stage in self._of_plan.stages)
        key = next((key for key in keys if key in reference.dtypes), None)
        if key is None or is_made_up(name) or reference.dtypes[key] != value.dtype:
            return None
        shape, part = reference.shapes[key], Part()
        if shape != value.shape:
            if len(shape) != value.ndim or 0 in (*shape, *value.shape) or value.dtype.kind in "OSU":
                return None
            if (part := self._part(rank.index, value, reference[key])) is None:
                return None
        return Expected(reference, [key], lambda values: take(values[key], part), self._given)

    def _lookalike(self, key: Key, value: Array) -> Expected | None:
        """For a value without a namesake. One that is a copy, bit for bit, needs no comparing."""
        copies = self._reference.copies.get(fingerprint(value), ())
        self._given.update(copies)
        if copies or (other := self._likeness.closest(value)) is None:
            return None
        self._guessed.add(key)
        return Expected(self._reference, [other], itemgetter(other), self._given)

    def _part(self, rank: int, value: Array, whole: Array) -> Part | None:
        finder, best = self._finders[rank], None
        least = math.inf
        for part in finder.guesses(value, whole) if is_inexact(value) else ():
            # A part that only fits a wrong value a little better does not displace a usual one.
            if _MUCH_CLOSER * (gap := relative_gap(value, take(whole, part))) < least:
                best, least = part, gap
            if gap <= resolution(value):
                break
        if best is not None and least < _UNLIKE:
            finder.remember(best, whole)
        return best

    def _compare(self, key: Key, actual: Array, expected: Expected) -> Array:
        """The value to go on from."""
        value = expected.value()
        if same(actual, value):
            return self._agree(key, expected, actual)
        gap, noise = relative_gap(actual, value), expected.estimated_noise(value)
        found: float | None = excess(actual, value, noise)
        if is_far := found > 1:
            # Trials grow with the stretch, which after a fault runs on to the end.
            inherits = any(
                self._suspects[each].gap < _UNLIKE for each in self._suspects_before(key)
            )
            found = expected.judge(actual) if gap < _UNLIKE and not inherits else None
        if found is not None and found <= 1:
            self._blame(key, expected, gap, is_far)
            return self._agree(key, expected, value)
        self._matched.add(key)
        self._suspects[key] = _Suspect(expected, len(self._suspects), gap, found)
        if found is not None or actual.ndim < 2 or not is_inexact(actual):
            return actual
        # A rank that has some of the experts has some of the rows.
        rows = distances(actual, value, noise).max(axis=-1, keepdims=True) <= LARGEST_RATIO
        return np.where(rows, value, actual) if rows.any() else actual

    def _agree(self, key: Key, expected: Expected, value: Array) -> Array:
        self.agreed += self._trace.maker(key) is not None
        self._matched.add(key)
        self._given.update(expected.keys)
        return value

    def _suspects_before(self, key: Key) -> list[Key]:
        if not self._suspects:
            return []
        starts = self._trace.stretch([key], self._matched).starts
        return [each for each in starts if each in self._suspects]

    def _blame(self, key: Key, expected: Expected, gap: float, is_far: bool) -> None:
        """Raise for the earliest suspect that `key`, whose meaning is certain, owes its gap to.

        A lookalike may differ by what does not matter, such as a factor before a norm. So it counts
        only if `key` is beyond its estimated noise.
        """
        implied: dict[Key, _Suspect] = {}
        todo = [(key, expected, gap / (_CLOSER if is_far else _MUCH_CLOSER))]
        while todo:
            for each in self._causes(*todo.pop()):
                if each not in implied and (is_far or each not in self._guessed):
                    implied[each] = suspect = self._suspects[each]
                    todo.append((each, suspect.expected, suspect.gap / _CLOSER))
        for count, each in enumerate(sorted(implied, key=lambda k: implied[k].order)):
            suspect = implied[each]
            if suspect.excess is None and count < _EARLIEST:
                suspect.excess = suspect.expected.judge(self._trace[each])
            if suspect.excess is not None and suspect.excess > 1:
                raise self._fault(each, self._trace[each], suspect.expected, suspect.excess)

    def _causes(self, key: Key, expected: Expected, gap: float) -> list[Key]:
        """The suspects whose replacement brings a value closest, if that is closer than `gap`."""
        if not (before := self._suspects_before(key)):
            return []
        stretch, value = self._trace.stretch([key], self._matched), expected.value()
        best: list[Key] = []
        for group in self._groups(before):
            changes = {each: self._suspects[each].expected.value() for each in group}
            with suppress(MeshwrightError, ValueError):  # It was another value, and does not fit.
                result = self._trace.repeat(stretch, [key], changes)[key]
                if result.shape == value.shape and (left := relative_gap(result, value)) < gap:
                    best, gap = group, left / _CLOSER
        return best

    def _groups(self, suspects: list[Key]) -> Iterator[list[Key]]:
        names = dict.fromkeys(name for _, name in suspects)
        groups = [(each,) for each in suspects]
        groups += [tuple(each for each in suspects if each[1] == name) for name in names]
        groups.append(tuple(each for each in suspects if self._suspects[each].gap < _UNLIKE))
        return (list(group) for group in dict.fromkeys([*groups, tuple(suspects)]) if group)

    def _fault(self, key: Key, actual: Array, expected: Expected, found: float) -> FaultFound:
        return FaultFound(Fault.of(key, self._trace.maker(key), actual, expected.value(), found))


def expected_output(
    reference: Trace,
    source: Plan,
    name: str,
    index: int,
    part: Callable[[Any], Any] = lambda whole: whole,
    exact: Container[Key] = (),
) -> Expected:
    """A part of one tensor of an output, which the source's own ranks may hold in parts."""
    keys = [(rank, name) for rank in range(len(source.ranks)) if (rank, name) in reference]
    keys = (keys if name in source.divided else keys[-1:]) or [(len(source.ranks) - 1, name)]

    def view(values: Mapping[Key, Any]) -> Array:
        whole = source.join(name, {rank: value for (rank, _), value in values.items()})
        return tensors_in(part(whole))[index]

    return Expected(reference, keys, view, exact)
