"""Turns files of text or of feeds into the runs that a graph is calibrated on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np

from ...base.dtypes import Array, DType
from ...base.errors import MeshwrightError, Place
from ...base.plan import Role
from ...base.port_names import ROLES
from ...base.windows import DEFAULT_WINDOW, read_text, text_windows, token_windows
from ...base.wording import some
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.stages import decoder_ports
from ...ir.types import dtype_of, stated_dims
from ...rewrite.host import Host, Running

DEFAULT_SAMPLES: Final = 64
_STEPPED_ROWS: Final = 32
"""The windows that run together in a model that takes a token at a time."""


class Sample(NamedTuple):
    """The feeds of runs that follow each other. Only the first has the states."""

    path: Path
    steps: list[dict[str, Any]]


@dataclass(frozen=True)
class Data:
    """Files of feeds or of text, and how many windows of which length are taken of each text."""

    paths: Sequence[Path]
    samples: int
    window: int | None

    def fault(self) -> str | None:
        if self.samples < 1:
            return f"samples must be 1 or more, not {self.samples}"
        if self.window is not None and self.window < 2:
            return f"window must be 2 or more, not {self.window}"
        return None


class Feeder:
    """Completes what a file gives: a mask, positions, empty states and an encoder's results."""

    def __init__(self, graph: GraphOp, host: Host) -> None:
        self._graph, self._host = graph, host
        self._inputs = {name_of(value) or "": value for value in graph.block.args}
        ports = decoder_ports(graph)
        named: dict[str, Role] = {name: ROLES[name] for name in self._inputs if name in ROLES}
        self._roles = graph.roles or (ports.roles if ports else named)
        self._generation = ports.generation if ports else None
        self.states = self._generation.states if self._generation else ()
        self._tokens = next((name for name, r in self._roles.items() if r == "tokens"), None)
        siblings = [op for op in (graph.parent.ops if graph.parent else ()) if op is not graph]
        self._others = [op for op in siblings if isinstance(op, GraphOp)]
        self._encoder: Running | None = None

    def samples(self, data: Data) -> Iterator[Sample]:
        """None come from a file that is for another graph of the model only."""
        with ExitStack() as stack:
            self._stack = stack
            for path in data.paths:
                try:
                    yield from (Sample(path, steps) for steps in self._runs(path, data))
                except MeshwrightError as error:
                    place = error.place if error.place.file else Place(str(path))
                    raise MeshwrightError(error.message, place) from None

    def _runs(self, path: Path, data: Data) -> Iterator[list[dict[str, Any]]]:
        if path.suffix.lower() != ".npz":
            text = read_text(path)
            if self._tokens is not None:
                yield from self._of_rows(list(self._windows(text, data)))
            elif not self._others:
                raise MeshwrightError("the model takes no input_ids, so it needs .npz feeds")
            return
        given = self._host.read_feeds(path)
        known = {name_of(value) for graph in self._others for value in graph.block.args}
        if unknown := [name for name in given if name not in self._inputs and name not in known]:
            inputs = some(list(self._inputs))
            raise MeshwrightError(f"the model has no input {some(unknown)}; it has {inputs}")
        if (rows := self._rows_in(given)) is not None:
            if not any(map(len, rows)):
                raise MeshwrightError(f"{self._tokens} has no tokens")
            yield from self._of_rows([part for row in rows for part in self._cut(row, data)])
        elif self._generation or not (self._others and given.keys().isdisjoint(self._inputs)):
            yield [self._completed(given)]

    def _fixed(self, axis: int) -> int | None:
        size = self._shape(self._tokens or "")[axis]
        return size if isinstance(size, int) else None

    def _windows(self, text: str, data: Data) -> Array:
        if len(self._shape(self._tokens or "")) != 2:
            raise MeshwrightError(f"text needs {self._tokens} to be [batch, length]; give feeds")
        if (tokenizer := self._host.tokenizer()) is None:
            raise MeshwrightError(
                "text needs a tokenizer, and there is no tokenizer.json beside the model; "
                "put one there, or give token ids as input_ids in an .npz file"
            )
        return text_windows(tokenizer, text, self._window(data), data.samples)

    @property
    def _limit(self) -> float:
        """The most tokens that the decoder is right for."""
        return (self._generation and self._generation.max_length) or np.inf

    def _window(self, data: Data) -> int:
        fixed = None if self.states else self._fixed(1)
        return fixed or int(min(data.window or DEFAULT_WINDOW, self._limit))

    def _cut(self, row: Array, data: Data) -> list[Array]:
        """A row that is too long for the model, or longer than all windows, is a whole text."""
        if self._generation is None:
            return [row]
        window = self._window(data)
        is_text = len(row) > min(self._limit, window * data.samples)
        return list(token_windows(row, window, data.samples)) if is_text else [row]

    def _rows_in(self, given: Mapping[str, Array]) -> list[Array] | None:
        """Feeds that are only tokens run a row at a time, without their padding."""
        by_role = {self._roles.get(name): array for name, array in given.items()}
        if self._generation is not None and len(self._shape(self._tokens or "")) == 2:
            by_role = {role: np.atleast_2d(array) for role, array in by_role.items()}
        tokens, mask = by_role.get("tokens"), by_role.get("mask")
        if tokens is None or tokens.ndim != 2 or by_role.keys() - {"tokens", "mask"}:
            return None
        if mask is None or len(self._shape(self._tokens or "")) != 2:
            return list(tokens) if mask is None else None
        if mask.shape != tokens.shape or (not self.states and self._fixed(1)) or self._fixed(0):
            return None
        return [row[real != 0] for row, real in zip(tokens, mask, strict=True) if real.any()]

    def _of_rows(self, rows: Sequence[Array]) -> Iterator[list[dict[str, Any]]]:
        step = self._fixed(1) if self.states else None
        size = self._fixed(0) or (_STEPPED_ROWS if step else 1)
        for length, group in itertools.groupby(rows, len):
            alike = np.stack([*group])
            for first in range(0, len(alike), size):
                grid = alike[first : first + size]
                grid = np.resize(grid, (self._fixed(0) or len(grid), length))
                run = step or length
                starts = range(0, length - run + 1, run)
                yield [
                    self._completed({self._tokens or "": grid[:, start : start + run]}, start)
                    for start in starts
                ]

    def _completed(self, given: Mapping[str, Array], start: int = 0) -> dict[str, Any]:
        feeds = {name: array for name, array in given.items() if name in self._inputs}
        tokens = feeds.get(self._tokens or "")
        if tokens is not None and tokens.ndim == 2:
            feeds = self._defaults(tokens, feeds, start) | feeds
        carried = {state.input for state in self.states} if start else set[str]()
        if self._inputs.keys() - feeds.keys() - carried:
            feeds = self._encoded(given) | feeds
        if missing := [name for name in self._inputs if name not in feeds and name not in carried]:
            raise MeshwrightError(f"the feeds lack {some(missing)}; give them in an .npz file")
        return {
            name: _in_type(array, dtype_of(self._inputs[name])) for name, array in feeds.items()
        }

    def _defaults(self, tokens: Array, given: Mapping[str, Array], start: int) -> dict[str, Array]:
        rows, length = tokens.shape
        feeds: dict[str, Array] = {}
        for state in self.states if not start else ():
            if state.input in given and state.grows is not None:
                start = given[state.input].shape[state.grows]
            shape = [
                {0: rows, state.grows: 0}.get(*at) for at in enumerate(self._shape(state.input))
            ]
            if all(isinstance(size, int) for size in shape):
                feeds[state.input] = np.zeros(shape, dtype_of(self._inputs[state.input]).numpy)
        for name, value in self._inputs.items():
            role, shape = self._roles.get(name), self._shape(name)
            if role in ("mask", "source_mask"):
                feeds[name] = np.ones((rows, start * (role == "mask") + length), np.int64)
            elif role == "positions":
                feeds[name] = np.indices(tokens.shape)[1] + start
            elif role == "features":
                feeds[name] = np.zeros((0, shape[-1]), np.float32)
            elif dtype_of(value).is_integer and shape == self._shape(self._tokens or ""):
                feeds.setdefault(name, np.zeros_like(tokens))  # Such as the types of tokens.
        return feeds

    def _encoded(self, given: Mapping[str, Array]) -> dict[str, Any]:
        """The encoder's results for the same feeds, if it has all that it needs in them."""
        name = self._generation and self._generation.encoder
        if (graph := next((each for each in self._others if each.sym_name == name), None)) is None:
            return {}
        feeds = Feeder(graph, self._host)._completed(given)
        if self._encoder is None:
            self._encoder = self._stack.enter_context(self._host.open(_alone(graph), {}))
        return {name: v for name, v in self._encoder.run(feeds).items() if name in self._inputs}

    def _shape(self, name: str) -> list[Any]:
        """That of the whole array, if the ranks divide it."""
        shape: list[Any] = list(stated_dims(self._inputs[name]))
        if split := self._graph.split.get(name):
            shape[split.axis] = max(stop for ranges in split.ranges for _, stop in ranges)
        return shape


def _alone(graph: GraphOp) -> GraphOp:
    twin = graph.clone()
    twin.roles, twin.unfused = None, 0
    return twin


def _in_type(array: Array, dtype: DType) -> Array:
    """Processors give f32 and i64, whatever the model's types."""
    kind = array.dtype.kind
    converts = dtype.is_float if kind == "f" else kind == "i" and dtype.numpy.kind in "biu"
    return array.astype(dtype.numpy, copy=False) if converts else array
