"""The sizes that a load gives to a model's symbols."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...base.dims import Shape, as_symbol, estimate, symbols
from ...base.load import Load
from ...base.plan import Generation
from ...base.port_names import recognise_decoder
from ...ir.graph import GraphOp
from ...ir.per_rank import for_rank
from ...ir.stages import input_types, output_types
from ...ir.types import TensorType, ValueType


class Point(NamedTuple):
    """One run of a model."""

    rows: int
    length: int
    """The new tokens of each row."""
    past: int = 0


def sequence_length(load: Load, generation: Generation) -> int:
    """The tokens that a decoder sees of a request. An encoder may take the prompt instead."""
    reads_prompt = generation.encoder is None or generation.placeholder is not None
    return load.output + load.prompt * reads_prompt


def default_load(generation: Generation | None) -> Load:
    """It is shortened for a model that takes fewer tokens."""
    load = Load()
    if generation is None or not generation.max_length:
        return load
    part = min(generation.max_length / sequence_length(load, generation), 1)
    return Load(1, max(int(load.prompt * part), 1), max(int(load.output * part), 1))


class Ports:
    """What a model's inputs hold.

    Of a model that does not generate, each first dim is the requests and any other the prompt.
    """

    def __init__(self, stages: Sequence[GraphOp], given: Mapping[str, int]) -> None:
        """`given` has sizes from sample inputs, for the symbols that the load does not decide."""
        first, self._given = stages[0], given
        at = first.mesh.position(0)
        inputs = _shapes({name: kind for g in stages for name, kind in input_types(g).items()}, at)
        if first.stage is not None:
            inputs = {name: inputs[name] for name in first.stage.inputs}
        roles, self.generation = first.roles or {}, first.generation
        if first.roles is None and self.generation is None:
            outputs = _shapes({n: kind for g in stages for n, kind in output_types(g).items()}, at)
            ports = recognise_decoder(inputs, outputs)
            if ports is not None and ports.generation.states:
                roles, self.generation = ports
        self.states = (self.generation or Generation("")).states
        names = {name: [*map(as_symbol, shape or ())] for name, shape in inputs.items()}
        self._firsts = {n for shape in inputs.values() if shape for n in symbols(shape[0])}
        firsts = [shape[0] for shape in inputs.values() if shape]
        self.fixed_rows = None if self._firsts or not firsts else max(estimate(firsts[0], 1), 1)
        """The rows of every run, if the model leaves no choice."""
        self._lengths, self._totals = (
            {each for name, role in roles.items() if role in kinds for each in names[name][1:2]}
            for kinds in (("tokens", "positions"), ("mask",))
        )
        self._features = {names[name][0] for name, role in roles.items() if role == "features"}
        self._pasts = {
            symbol
            for state in self.states
            if state.grows is not None
            for dim in (inputs.get(state.input) or ())[state.grows : state.grows + 1]
            for symbol in symbols(dim)
        }

    def sizes(self, point: Point) -> dict[str, int]:
        rows = dict.fromkeys(self._firsts, point.rows)
        if self.generation is None:
            return {**rows, **self._given}
        groups = (
            (self._features, 1),
            (self._totals, point.past + point.length),
            (self._pasts, point.past),
            (self._lengths, point.length),
        )
        return {**self._given, **rows, **{n: size for names, size in groups for n in names if n}}


def _shapes(ports: Mapping[str, ValueType], first: Mapping[str, int]) -> dict[str, Shape | None]:
    """Those on the first rank, where a number of heads is a number again."""
    shapes = {n: kind.shape if isinstance(kind, TensorType) else None for n, kind in ports.items()}
    return {name: for_rank(shape, first) for name, shape in shapes.items()}
