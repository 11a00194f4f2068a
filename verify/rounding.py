"""How far rounding alone can move a value: its noise, element by element.

A first estimate comes from the element types and the lengths of the sums that lead to the value.
That misses cancellation, steep functions and flipped choices, so where it is exceeded the reference
is run again with each of its roundings made to fall another way, and the spread is measured.

The first estimate is an element's magnitude plus the mean magnitude in its row, times one rounding
of the coarsest type on the way plus (32 + 2 sqrt(n)) roundings of f32, for sums of n terms. Values
that stand far above the rest, as masked scores do, are averaged apart.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final, cast

import ml_dtypes
import numpy as np
import onnx

from ..base.dtypes import Array, DType
from ..base.errors import MeshwrightError
from ..ir.lookup import find_op
from ..ir.traits import Elementwise, MovesData
from ..runtime.model import all_nodes, subgraphs
from ..runtime.steps import RankStep, Values
from .comparison import as_numbers, distances, typical
from .trace import Event, Key, Stretch, Trace

LARGEST_RATIO: Final = 4
"""One element may be this many times its noise off. Their root mean square may be 1."""
TIMES_TRIALS: Final = 2
"""An output may be off by this many times what a trial of the whole model moves it by.

A trial already rounds a little worse than two right programs differ by.
"""
_KERNEL_ROUNDINGS: Final = 32
"""What two right kernels for a function such as erf may differ by, in roundings of f32."""
MOST_TRIALS: Final = 32
_TRIALS: Final = (4, 8, 16, MOST_TRIALS)
"""After this many trials the spread is looked at. Only many can show that a value is wrong."""
_SHARE_MOVED: Final = 0.25
"""Moving this share of 16-bit values by one step is a little more than two roundings do."""
_ROUNDED: Final = (DType.BF16, DType.F16, DType.F32, DType.F64)
"""Coarsest first. Narrower floats hold quantized codes, which are exact."""
_ADDITIONS: Final = ("Add", "Sub", "Sum", "Mean")


def excess(actual: Array, expected: Array, noise: Array) -> float:
    """The differences as a share of what `noise` allows: above 1 they are more than rounding."""
    ratios = distances(actual, expected, noise)
    with np.errstate(over="ignore"):
        spread = math.sqrt(np.square(ratios).mean()) if ratios.size > LARGEST_RATIO**2 else 0
    return max(float(ratios.max(initial=0)) / LARGEST_RATIO, spread)


@dataclass
class Expected:
    """What the reference says that a value is: a `view` of its own values at `keys`.

    The values in `exact` are those that both sides were given alike.
    """

    trace: Trace
    keys: Sequence[Key]
    view: Callable[[Mapping[Key, Any]], Array]
    exact: Container[Key]

    def value(self) -> Array:
        return self.view({key: self.trace[key] for key in self.keys})

    @cached_property
    def stretch(self) -> Stretch:
        return self.trace.stretch(self.keys, self.exact)

    def estimated_noise(self, value: Array) -> Array:
        """By the reference's own types, so that narrowing does not widen its own tolerance."""
        if _rounded_type(value.dtype) is None:
            return np.zeros((), np.float32)
        trace, events = self.trace, self.stretch.events
        results = ((e.rank, name) for e in events for name in trace.step(e).writes)
        types = {_rounded_type(trace.dtypes.get(key)) for key in results} | {DType.of(value.dtype)}
        types.update(t for event in events for t in _types_within(trace.step(event)))
        coarsest = next(dtype for dtype in _ROUNDED if dtype in types)
        terms = sum(_terms(trace, event) for event in events)
        share = _unit(coarsest) + _summing(coarsest, terms)
        sizes = np.abs(as_numbers(value))
        noise = typical(sizes) * share + np.nan_to_num(sizes * share, posinf=0)
        return noise + float(_limits(coarsest).smallest_subnormal)

    def judge(self, actual: Array) -> float:
        """The `excess` of `actual`, over the measured noise if it is over the estimated one."""
        value = self.value()
        estimate = self.estimated_noise(value)
        found = excess(actual, value, estimate)
        is_rounded = _rounded_type(value.dtype) is not None
        if found <= 1 or (is_rounded and found == math.inf):
            return found
        # Changes count in units of the estimate, since squares of the values could overflow.
        unit = estimate if is_rounded else np.ones((), np.float32)
        squares = largest = np.zeros(value.shape, np.float32)
        for count in range(1, MOST_TRIALS + 1):
            moved = self.within(trial(self.trace, self.stretch, self.keys, count - 1))
            if moved is not None:
                change = np.nan_to_num(distances(moved, value, unit), posinf=0)
                with np.errstate(over="ignore"):
                    squares = squares + np.square(change)
                largest = np.maximum(largest, change)
            if count in _TRIALS:
                noise = largest * unit  # A choice that flips in few trials adds little to squares.
                if is_rounded:
                    spread = np.sqrt(squares / count) * unit
                    noise = np.maximum(np.maximum(estimate, noise / 2), spread + typical(spread))
                found = excess(actual, value, noise)
                if found <= 1:
                    break
        return found

    def within(self, values: Mapping[Key, Any] | None) -> Array | None:
        """The value in a trial's results, unless a flipped choice has changed a shape."""
        try:
            moved = self.view({key: values[key] for key in self.keys}) if values else None
        except (MeshwrightError, ValueError, IndexError):
            return None
        return moved if moved is not None and moved.shape == self.value().shape else None


def trial(
    trace: Trace, stretch: Stretch, keys: Sequence[Key], number: int
) -> dict[Key, Any] | None:
    """The values at `keys` if the roundings of the stretch fall other ways, and it still runs.

    Each pair of trials has opposite signs, so that one of the two tips a near tie.
    """
    random, sign = np.random.default_rng(number // 2), 1 - 2 * (number % 2)
    terms = {id(trace.step(event)): _terms(trace, event) for event in stretch.events}

    def disturb(step: RankStep, values: Values, is_result: bool) -> Values:
        # A computed sum is the exact sum of slightly changed terms.
        count, node = terms[id(step)], step.nodes[-1]
        if _has(node, MovesData) or not (is_result or count or node.op_type in _ADDITIONS):
            return values
        return {name: _nudged(x, count, random, sign) for name, x in values.items()}

    try:
        return trace.repeat(stretch, keys, disturb=disturb)
    except (MeshwrightError, ValueError, IndexError):
        return None


def _nudged(value: Any, terms: int, random: np.random.Generator, sign: int) -> Any:
    """`value` as other roundings might have left it. Whole numbers, such as sizes, are exact."""
    if (dtype := _rounded_type(getattr(value, "dtype", None))) is None:
        return value
    numbers = as_numbers(value)
    if np.array_equal(numbers, np.rint(numbers)):
        return value
    draw = random.random(numbers.shape, np.float32) * 2 - 1
    if dtype.bits == 16:
        change = np.sign(draw) * np.less(np.abs(draw), _SHARE_MOVED) * (1.5 * _unit(dtype))
    else:
        change = draw * _summing(dtype, terms)
    most = float(_limits(dtype).max)
    with np.errstate(all="ignore"):
        moved = np.clip(numbers + numbers * (sign * change), -most, most)
    return np.where(np.isfinite(numbers), moved, numbers).astype(value.dtype)


def _rounded_type(dtype: np.dtype[Any] | None) -> DType | None:
    if dtype is not None and dtype.kind == "c":
        return DType.F32 if dtype.itemsize == 8 else DType.F64
    return next((each for each in _ROUNDED if dtype is not None and each.numpy == dtype), None)


def _limits(dtype: DType) -> Any:
    return cast("Any", ml_dtypes).finfo(dtype.numpy)


def _unit(dtype: DType) -> float:
    """The most that one rounding changes a value by, as a share of it."""
    return float(_limits(dtype).eps) / 2


def _summing(dtype: DType, terms: int) -> float:
    """The same for kernels and sums, which keep at least 32 bits. Their errors add at random."""
    return _unit(dtype if dtype.bits > 16 else DType.F32) * (_KERNEL_ROUNDINGS + 2 * terms**0.5)


def _terms(trace: Trace, event: Event) -> int:
    """About how many terms a step adds up for each element of its results; 0 if it has no sum."""
    step = trace.step(event)
    node, shapes = step.nodes[-1], trace.operand_shapes(event)
    if _has(node, MovesData) or _has(node, Elementwise) or not shapes:
        return 0
    first = trace.shapes.get((event.rank, node.input[0]), ()) if node.input else ()
    result = max((math.prod(trace.shapes.get((event.rank, n), ())) for n in step.writes), default=1)
    if node.op_type == "MatMul" and first:
        return first[-1]
    if "Conv" in node.op_type:
        return max(math.prod(shape[1:]) for shape in shapes[1:] or shapes)
    longest = max(itertools.chain(first or shapes[0], [math.prod(first) // max(result, 1), 1]))
    return longest * max(len(_nodes_within(step)), 1)


def _nodes_within(step: RankStep) -> list[onnx.NodeProto]:
    return [node for graph in subgraphs(step.nodes[-1]) for node in all_nodes(graph)]


def _types_within(step: RankStep) -> set[DType | None]:
    """The types that the regions of a step cast to, whose values no trace holds."""
    numbers = {a.i for node in _nodes_within(step) for a in node.attribute if a.name == "to"}
    return {dtype for dtype in _ROUNDED if dtype in numbers}


def _has(node: onnx.NodeProto, trait: type[Any]) -> bool:
    cls = None if node.domain else find_op(node.op_type)
    return cls is not None and cls.has_trait(trait)
