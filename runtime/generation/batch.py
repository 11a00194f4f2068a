"""Feeds the rows of a batch to a decoder, run after run, until all have ended.

The rows lie in a grid, and each run takes the next few columns. If the decoder takes padding,
shorter prompts start in later columns, so that all end together. Otherwise all start in column 0,
and a short row generates while the longer ones still read their prompts.

A run is started and finished apart, so that the stages of a pipeline can work on other batches
in between.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...base.dtypes import Array
from ...base.plan import Role
from .decoder import Decoder
from .request import DecoderRequest, filler_token
from .row import Row


def run_in_turns(batches: Sequence[Batch], chunk: int) -> Iterator[tuple[int, str]]:
    """Yield a row's index and its new text for each token that is chosen."""
    turns = deque(batch.run(chunk) for batch in batches)
    while turns:
        for piece in (turn := turns.popleft()):
            if piece is None:
                turns.append(turn)
                break
            yield piece


class Batch:
    def __init__(self, decoder: Decoder, request: DecoderRequest, rows: Mapping[int, Row]) -> None:
        """`rows` are those of `request`, by the index that each has for the caller."""
        self._decoder, self._indices, self._rows = decoder, list(rows), list(rows.values())
        self._filler, self._features = filler_token(decoder), request.features
        self._states = decoder.start(len(rows), request.fixed)
        lengths = np.array([len(row) for row in self._rows])
        self._starts = (lengths.max() - lengths) * decoder.takes_padding
        self._grid = np.full((len(rows), lengths.max()), self._filler)
        for line, start, row in zip(self._grid, self._starts, self._rows, strict=True):
            line[start : start + len(row)] = row.prompt
        self._feature_of = np.full(self._grid.shape, -1)
        """For each placeholder in the grid, its row of `features`."""
        if self._features is not None:
            places = self._grid == decoder.generation.placeholder
            self._feature_of[places] = np.arange(len(self._features))

    def run(self, chunk: int) -> Iterator[tuple[int, str] | None]:
        """Yield rows' new text, and None where a run has begun and another batch may begin one."""
        decoder, rows, done = self._decoder, self._rows, 0
        while ends := {i: self._end(i) for i, row in enumerate(rows) if row.reason is None}:
            stop = min(ends.values())
            if decoder.generation.states:
                stop = min(stop, done + chunk, *self._starts[self._starts > done].tolist())
            stop = done + 1 if done and decoder.reads_once(len(rows)) else stop
            arrays = self._columns(done, stop)
            done = stop if decoder.generation.states else 0  # Without states, it reads all again.
            if not (due := [index for index, end in ends.items() if end == stop]):
                decoder.read(self._states, arrays)
                yield None
                continue
            scores = decoder.scores(self._states, arrays)
            own = [] if scores is None else [rows[index].choose(scores[index]) for index in due]
            chosen = decoder.announce(own)
            yield None
            for index, token in zip(due, chosen(), strict=True):
                self._put(index, stop, token)
                text = rows[index].append(token, None if scores is None else scores[index])
                yield self._indices[index], text

    def _end(self, index: int) -> int:
        return int(self._starts[index]) + len(self._rows[index])

    def _put(self, index: int, column: int, token: int) -> None:
        if column == self._grid.shape[1]:
            self._grid = np.hstack([self._grid, np.full_like(self._grid, self._filler)])
        self._grid[index, column] = token

    def _columns(self, start: int, stop: int) -> dict[Role, Array]:
        """The inputs of a run over these columns.

        A token that may attend to nothing gives NaN in many models, which no later mask removes
        from the cache. So runs end where a row starts, and until then its padding is not masked.
        """
        starts = np.where(self._starts < stop, self._starts, 0)[:, None]
        arrays: dict[Role, Array] = {
            "tokens": self._grid[:, start:stop],
            "mask": np.arange(stop) >= starts,
            "positions": np.arange(start, stop) - starts,
        }
        if self._features is not None:
            indices = self._feature_of[:, start:stop]
            arrays["features"] = self._features[indices[indices >= 0]]
        return arrays
