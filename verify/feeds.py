"""Makes up feeds that a model accepts.

Feeds are seeded. An input that indexes a table gets random indices, a mask gets padded rows,
positions follow the past, a state is what the source itself makes of random tokens, and any other
float is normal noise. Symbolic dims get distinct sizes above 1, which are tried until the source
accepts them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Literal

import numpy as np
import onnx

from ..base.dtypes import Array, DType
from ..base.errors import MeshwrightError
from ..base.plan import Generation, Role
from ..base.port_names import recognise_decoder
from ..runtime.interface import Interface, Port
from ..runtime.plan import Plan
from ..runtime.session import LoadError
from ..runtime.steps import Values
from .comparison import has_nan
from .roles import InputRole, InputUse, Roles, as_stated
from .symbols import SIZES, Symbols, dim_names

_WAY_OUT: Final = "give feeds with --inputs FEEDS.npz"


@dataclass(frozen=True)
class Sample:
    """Feeds, and what the source model makes of them."""

    feeds: Values
    expected: Values
    description: str
    filling: Values | None = None
    """The feeds of the run that has filled the caches among `feeds`."""
    is_partial: bool = False
    """Whether only some of the outputs are expected."""


def made_up_samples(
    graph: onnx.GraphProto,
    interface: Interface,
    source: Callable[[Values], Values],
    described: Plan | None = None,
) -> Iterator[Sample]:
    """A short sample and, if the model has symbolic dims and accepts one, a longer one.

    The source model is the judge of what is valid: guesses are tried until it runs one. What the
    plan `described` says of the inputs comes before what the graph suggests.
    """
    required = [port for port in interface.inputs.values() if not port.optional]
    for port in required:
        if port.dtype in (None, DType.STRING) or port.shape is None:
            raise MeshwrightError(f"cannot make up a value for the input {port}; {_WAY_OUT}")
    search = _FeedSearch(graph, required, interface, source, described)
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
        interface: Interface,
        source: Callable[[Values], Values],
        described: Plan | None,
    ) -> None:
        roles, generation = _description(described, ports, interface)
        states = generation.states if generation else ()
        required = {port.name for port in ports}
        self._states = [s for s in states if s.input in required and s.output in interface.outputs]
        self._ports, self._source = ports, source
        self._symbols = Symbols(ports, roles, self._states)
        flow, scores = Roles(graph), interface.outputs.get(generation.logits if generation else "")
        width = scores.shape[-1] if scores and scores.shape else None
        self._roles = {
            value.name: as_stated(flow.of(value), roles.get(value.name), width)
            for value in graph.input
        }
        self._conditions = interface.conditions
        self._pads_left = generation is not None and generation.padding == "left"
        self.faults: list[str] = []

    def find(self, long: bool) -> Sample | None:
        for plain in (False, True):
            for sizes in map(self._within_conditions, self._symbols.guesses(long)):
                random = np.random.default_rng(int(long))
                side = "left" if long and self._pads_left and self._symbols.past else "right"
                maker = _Maker(sizes, self._symbols, plain, random, side, long != plain)
                noise, filling = self._feeds(maker), self._filling(maker)
                feeds = noise | (self._real_caches(filling, noise) if filling else {})
                if (expected := self._run(feeds)) is None and filling:
                    expected = self._run(feeds := noise)
                if expected is None:
                    continue
                if any(map(has_nan, expected.values())):
                    self.faults.append("its outputs hold NaN")
                    break
                where = ", ".join(f"{name}={size}" for name, size in sizes.items())
                description = f"made-up feeds ({where})".removesuffix(" ()")
                return Sample(feeds, expected, description, filling)
        return None

    def _within_conditions(self, sizes: dict[str, int]) -> dict[str, int]:
        """The sizes, each moved where that satisfies more of the model's conditions."""

        def unmet(sizes: Mapping[str, int]) -> int:
            shapes = {port.name: _shape(port, sizes) for port in self._ports}
            return sum(not condition.holds(shapes) for condition in self._conditions)

        bounds = {n + step for c in self._conditions for n in c.numbers for step in (-1, 0, 1)}
        candidates = sorted({*SIZES, *(n for n in bounds if n > 1)})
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

    def _filling(self, maker: _Maker) -> Values | None:
        """For a decoder, feeds with an empty past whose results are as long as the maker's past."""
        past = self._symbols.past
        if (past is None and not self._states) or (past and not maker.sizes[past]):
            return None
        padding = "left" if maker.padding == "left" else None
        feeds = self._feeds(
            replace(maker, sizes=self._symbols.filling(maker.sizes), padding=padding)
        )
        return feeds | {s.input: np.zeros_like(feeds[s.input]) for s in self._states}

    def _real_caches(self, filling: Values, feeds: Values) -> Values:
        """A decoder's caches as it fills them itself.

        On noise a trained model is ill-conditioned, which would widen the tolerances.
        """
        results, past = self._run(filling) or {}, self._symbols.past
        if self._states:
            return {s.input: results[s.output] for s in self._states if results}
        presents, caches = list(results.values()), Values()
        for name in (port.name for port in self._ports if past in dim_names(port)):
            fits = (i for i, present in enumerate(presents) if _alike(present, feeds[name]))
            if (index := next(fits, None)) is not None:
                caches[name] = presents.pop(index)
        return caches


def _description(
    plan: Plan | None, inputs: Sequence[Port], interface: Interface
) -> tuple[Mapping[str, Role], Generation | None]:
    """A lone model has no plan, and is taken for a decoder as it would be to generate."""
    if plan is not None and plan.roles:
        return plan.roles, plan.generation
    outputs = {name: port.shape for name, port in interface.outputs.items()}
    return recognise_decoder({port.name: port.shape for port in inputs}, outputs) or ({}, None)


def _alike(value: Any, array: Array) -> bool:
    return getattr(value, "shape", None) == array.shape and value.dtype == array.dtype


@dataclass(frozen=True)
class _Maker:
    """`plain` keeps to values that nearly any op accepts: positive floats, and ones."""

    sizes: Mapping[str, int]
    symbols: Symbols
    plain: bool
    random: np.random.Generator
    padding: Literal["left", "right"] | None
    switch: bool
    """Each lone boolean. The two samples differ in it, so that both branches of an If run."""

    def make(self, port: Port, role: InputRole) -> Array:
        assert port.dtype is not None
        shape = _shape(port, self.sizes)
        return np.asarray(self._values(port.dtype, shape, role)).astype(port.dtype.numpy)

    def _values(self, dtype: DType, shape: tuple[int, ...], role: InputRole) -> Array:
        random, lengths = self.random, [self.sizes[name] for name in self.symbols.lengths]
        if role.use is InputUse.HAS_PAST:
            return np.full(shape, self.sizes.get(self.symbols.past or "", 0) > 0)
        if dtype is DType.BOOL and np.prod(shape) == 1:
            return np.full(shape, self.switch)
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
            past = self.symbols.past
            start = self.sizes[past] if past else max([*lengths, shape[-1]]) - shape[-1]
            return np.broadcast_to(start + np.arange(shape[-1]), shape)
        if self.plain:
            return np.ones(shape)
        if len(shape) <= 1 and lengths:  # One number a sequence: most often its length.
            return np.full(shape, lengths[0])
        if np.prod(shape) == 1:  # It may count the turns of a loop, and 0 or 1 would prove little.
            return np.full(shape, 3)
        return random.integers(0, 128 if dtype.bits == 8 else 4, shape)

    def _mask(self, shape: tuple[int, ...]) -> Array:
        """Ones, with every sequence but the first padded."""
        mask = np.ones(shape)
        if len(shape) > 1 and shape[-1] > 2 and self.padding and not self.plain:
            places = slice(2) if self.padding == "left" else slice(-1 - (shape[-1] > 16), None)
            mask[1:, ..., places] = 0
        return mask


def _shape(port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[d] if isinstance(d, str) else d for d in dim_names(port))
