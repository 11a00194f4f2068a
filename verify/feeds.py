"""Makes up feeds that a model accepts."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np
import onnx

from ..base.conditions import Condition
from ..base.dims import read_formula, substitute
from ..base.dtypes import Array, DType
from ..base.errors import MeshwrightError
from ..runtime.interface import Interface, Port
from ..runtime.session import LoadError
from ..runtime.steps import Values
from .comparison import has_nan
from .roles import InputRole, InputUse, Roles

_WAY_OUT: Final = "give feeds with --inputs FEEDS.npz"
_SHORT: Final = (7, 5, 4, 9, 6, 8, 10, 11)
_LONG: Final = (37, 14, 19, 23, 11, 29, 17, 13)
_ROUND: Final = (8, 16, 32, 64, 128, 224)
"""For models that need all lengths equal, or a multiple of a patch or block size."""
_MAX_RELATIONS: Final = 12


@dataclass(frozen=True)
class Sample:
    """Feeds, and what the source model makes of them."""

    feeds: Values
    expected: Values
    description: str


def made_up_samples(
    graph: onnx.GraphProto, interface: Interface, source: Callable[[Values], Values]
) -> Iterator[Sample]:
    """A short sample and, if the model has symbolic dims and accepts one, a longer one.

    The source model is the judge of what is valid: guesses are tried until it runs one.
    """
    required = [port for port in interface.inputs.values() if not port.optional]
    for port in required:
        if port.dtype in (None, DType.STRING) or port.shape is None:
            raise MeshwrightError(f"cannot make up a value for the input {port}; {_WAY_OUT}")
    search = _FeedSearch(graph, required, interface.conditions, source)
    first = search.find(long=False)
    if first is None:
        raise MeshwrightError(
            f"the source model accepts none of {len(search.faults)} made-up feeds; {_WAY_OUT}. "
            f"On the first, {search.faults[0]}"
        )
    yield first
    can_vary = any(port.dtype is DType.BOOL for port in required) or any(
        isinstance(dim, str) for port in required for dim in dim_names(port)
    )
    if can_vary and (second := search.find(long=True)):
        yield second


class _FeedSearch:
    def __init__(
        self,
        graph: onnx.GraphProto,
        ports: Sequence[Port],
        conditions: Sequence[Condition],
        source: Callable[[Values], Values],
    ) -> None:
        flow = Roles(graph)
        self._ports, self._source, self._symbols = ports, source, Symbols(ports)
        self._roles = {value.name: flow.of(value) for value in graph.input}
        self._conditions = conditions
        self.faults: list[str] = []

    def find(self, long: bool) -> Sample | None:
        for plain in (False, True):
            for sizes in map(self._within_conditions, self._symbols.guesses(long)):
                maker = _Maker(sizes, self._symbols, plain, np.random.default_rng(int(long)))
                feeds = self._feeds(maker)
                if (expected := self._run(feeds)) is None:
                    continue
                if caches := self._real_caches(maker, feeds):
                    refined = self._run(feeds | caches)
                    feeds, expected = (feeds | caches, refined) if refined else (feeds, expected)
                if any(map(has_nan, expected.values())):
                    self.faults.append("its outputs hold NaN")
                    break
                where = ", ".join(f"{name}={size}" for name, size in sizes.items())
                return Sample(feeds, expected, f"made-up feeds ({where})".removesuffix(" ()"))
        return None

    def _within_conditions(self, sizes: dict[str, int]) -> dict[str, int]:
        """The sizes, each moved where that satisfies more of the model's conditions."""

        def unmet(sizes: Mapping[str, int]) -> int:
            shapes = {port.name: _shape(port, sizes) for port in self._ports}
            return sum(not condition.holds(shapes) for condition in self._conditions)

        bounds = {n + step for c in self._conditions for n in c.numbers for step in (-1, 0, 1)}
        candidates = sorted({*_SHORT, *_LONG, *_ROUND, *(n for n in bounds if n > 1)})
        for name in [*sizes] * 2 if self._conditions else ():
            if unmet(sizes):
                nearest = sorted(candidates, key=lambda n, size=sizes[name]: abs(n - size))
                sizes = min((sizes | {name: n} for n in (sizes[name], *nearest)), key=unmet)
        return sizes

    def _feeds(self, maker: _Maker) -> Values:
        return {port.name: maker.make(port, self._roles[port.name]) for port in self._ports}

    def _run(self, feeds: Values) -> Values | None:
        try:
            return self._source(feeds)
        except LoadError:
            raise
        except MeshwrightError as error:
            self.faults.append(error.message)
            return None

    def _real_caches(self, maker: _Maker, feeds: Values) -> Values:
        """A decoder's caches as it fills them itself, from an empty past.

        On noise a trained model is ill-conditioned, and rounding alone can exceed the tolerance.
        """
        past = self._symbols.past
        if past is None:
            return {}
        lengths = dict.fromkeys(self._symbols.lengths, maker.sizes[past])
        prefill = replace(maker, sizes={**maker.sizes, **lengths, past: 0}, padded=False)
        presents = list((self._run(self._feeds(prefill)) or {}).values())
        caches: Values = {}
        for name in (port.name for port in self._ports if past in dim_names(port)):
            fits = (i for i, present in enumerate(presents) if _alike(present, feeds[name]))
            if (index := next(fits, None)) is not None:
                caches[name] = presents.pop(index)
        return caches


def _alike(value: Any, array: Array) -> bool:
    return getattr(value, "shape", None) == array.shape and value.dtype == array.dtype


@dataclass(frozen=True)
class _Maker:
    """`plain` keeps to values that nearly any op accepts: positive floats, and ones."""

    sizes: Mapping[str, int]
    symbols: Symbols
    plain: bool
    random: np.random.Generator
    padded: bool = True

    def make(self, port: Port, role: InputRole) -> Array:
        assert port.dtype is not None
        shape = _shape(port, self.sizes)
        return np.asarray(self._values(port.dtype, shape, role)).astype(port.dtype.numpy)

    def _values(self, dtype: DType, shape: tuple[int, ...], role: InputRole) -> Array:
        random, lengths = self.random, [self.sizes[name] for name in self.symbols.lengths]
        if dtype is DType.BOOL and np.prod(shape) == 1:
            return np.full(shape, self.random.random() < 0.6)
        if dtype is DType.BOOL or (role.use is InputUse.MASK and len(shape) > 1):
            return self._mask(shape)
        if not dtype.is_integer:
            return random.uniform(0.1, 0.9, shape) if self.plain else random.standard_normal(shape)
        if role.use in (InputUse.LAST_POSITION, InputUse.TOTAL_LENGTH):
            total = sum(lengths) if len(lengths) <= 2 else max(lengths)
            return np.full(shape, total - (role.use is InputUse.LAST_POSITION))
        if role.use is InputUse.INDEX:
            rows = role.bound or (1 if self.plain else 4)
            return random.integers(0, min(rows, 1 << (dtype.bits - 1)), shape)
        if role.use is InputUse.POSITION and shape:
            start = max([*lengths, shape[-1]]) - shape[-1]
            return np.broadcast_to(start + np.arange(shape[-1]), shape)
        if self.plain:
            return np.ones(shape)
        if len(shape) <= 1 and lengths:  # One number a sequence: most often its length.
            return np.full(shape, lengths[0])
        return random.integers(0, 128 if dtype.bits == 8 else 4, shape)

    def _mask(self, shape: tuple[int, ...]) -> Array:
        """Ones, with every sequence but the first padded on the right."""
        mask = np.ones(shape)
        if len(shape) > 1 and shape[-1] > 2 and self.padded and not self.plain:
            mask[1:, ..., -1 - (shape[-1] > 16) :] = 0
        return mask


def dim_names(port: Port) -> list[int | str]:
    """A port's dims, where unnamed dims on the same axis count as one symbol."""
    return [f"?{axis}" if d is None else d for axis, d in enumerate(port.shape or ())]


def _shape(port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[d] if isinstance(d, str) else d for d in dim_names(port))


class Symbols:
    """Guesses sizes for the inputs' symbols. Those that only ever lead a shape are batch sizes."""

    def __init__(self, ports: Sequence[Port]) -> None:
        shapes = [dim_names(port) for port in ports]
        self._mentions = Counter(d for shape in shapes for d in shape if isinstance(d, str))
        inner = {dim for shape in shapes for dim in shape[1:]}
        self.lengths = [name for name in self._mentions if name in inner]
        self.batches = [name for name in self._mentions if name not in inner]
        exact = (port for port in ports if not (port.dtype and port.dtype.is_float))
        of_tokens = {dim for port in exact for dim in dim_names(port)}
        own = [name for name in self.lengths if name not in of_tokens]
        likeliest = max(own, key=self._mentions.__getitem__, default=None)
        self.past = likeliest if len(self.lengths) > 1 else None
        """What may be the length of a cache: the commonest that only float inputs have."""

    def guesses(self, long: bool) -> Iterator[dict[str, int]]:
        """Distinct sizes above 1 come first, since equal ones would hide a mixed-up axis."""
        batch = dict(zip(self.batches, itertools.count(3 if long else 2)))
        free = dict(zip(self.lengths, itertools.cycle(_LONG if long else _SHORT)))
        related = list(self._relations(free))
        guesses = [
            sizes | lengths for sizes in (batch, dict.fromkeys(batch, 1)) for lengths in related
        ]
        guesses += [batch | dict.fromkeys(free, n) for n in (_ROUND[1:] if long else _ROUND)]
        if not long:
            guesses += [dict.fromkeys(self._mentions, n) for n in (2, 3, 4, *_ROUND)]
            for name in self.lengths:  # A decoder that takes one token at a time.
                guesses += [batch | lengths for lengths in self._relations(free | {name: 1})]
            guesses.append(dict.fromkeys(self._mentions, 1))
        return (dict(items) for items in dict.fromkeys(tuple(s.items()) for s in guesses))

    def _relations(self, free: dict[str, int]) -> Iterator[dict[str, int]]:
        """Sizes as the names' formulas say; with one as the sum of two; free; with two equal."""
        stated = {name: _evaluate(name, free) or size for name, size in free.items()}
        # A mask that is too long often goes unnoticed, so sums come before free sizes. The total
        # is the symbol that the fewest inputs have, and comes after the new tokens' length.
        totals = sorted(self.lengths, key=lambda n: (self._mentions[n], -self.lengths.index(n)))
        sums = (
            free | {total: free[a] + free[b]}
            for total in totals
            for a, b in itertools.combinations(self.lengths, 2)
            if total not in (a, b)
        )
        if stated != free:
            yield stated
        yield from itertools.islice(sums, _MAX_RELATIONS)
        yield free
        equal = (free | {b: free[a]} for a, b in itertools.combinations(self.lengths, 2))
        yield from itertools.islice(equal, _MAX_RELATIONS)


def _evaluate(formula: str, sizes: Mapping[str, int]) -> int | None:
    """The value of a name such as `past + length` or `2*s0`, if it is a positive size."""
    try:
        size = substitute(read_formula(formula, sizes.keys() - {formula}) or 0, sizes)
    except ZeroDivisionError:
        return None
    return size if isinstance(size, int) and size > 0 else None
