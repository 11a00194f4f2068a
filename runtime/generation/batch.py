"""Feeds the rows of a batch to a decoder, run after run, until all have ended.

The rows lie in a grid, and each run takes the next few columns. If the decoder takes padding,
shorter prompts start in later columns, so that all end together. Otherwise all start in column 0,
and a short row generates while the longer ones still read their prompts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...base.dtypes import Array
from ...base.errors import MeshwrightError
from ...base.plan import Role
from ...base.wording import counted
from .decoder import Decoder
from .row import Row


class Batch:
    def __init__(
        self, decoder: Decoder, rows: Sequence[Row], filler: int, features: Array | None = None
    ) -> None:
        """`filler` stands where a row has no token, and `features` for the placeholders."""
        self._decoder, self._rows, self._filler, self._features = decoder, rows, filler, features
        width = max(map(len, rows))
        self._starts = np.array([width - len(row) if decoder.takes_padding else 0 for row in rows])
        self._grid = np.full((len(rows), width), filler)
        for line, start, row in zip(self._grid, self._starts, rows, strict=True):
            line[start : start + len(row)] = row.prompt
        self._feature_of = np.full(self._grid.shape, -1)
        """For each placeholder in the grid, its row of `features`."""
        if features is not None:
            places = self._grid == decoder.generation.placeholder
            if (count := int(places.sum())) != len(features):
                raise MeshwrightError(
                    f"the prompts have {counted(count, 'placeholder')} (token "
                    f"{decoder.generation.placeholder}), but the encoder gave "
                    f"{counted(len(features), 'row')} of features; each row needs one"
                )
            self._feature_of[places] = np.arange(count)

    def run(self, chunk: int) -> Iterator[tuple[int, str]]:
        """Yield a row's index and its new text for each token that is chosen."""
        decoder, rows, done = self._decoder, self._rows, 0
        while ends := {i: self._end(i) for i, row in enumerate(rows) if row.reason is None}:
            stop = min(ends.values())
            if decoder.generation.states:
                stop = min(stop, done + chunk, *self._starts[self._starts > done].tolist())
            arrays = self._columns(done, stop)
            done = stop if decoder.generation.states else 0  # Without states, it reads all again.
            if not (due := [index for index, end in ends.items() if end == stop]):
                decoder.read(arrays)
                continue
            scores = decoder.scores(arrays)
            chosen = decoder.agreed([rows[index].choose(scores[index]) for index in due])
            for index, token in zip(due, chosen, strict=True):
                self._put(index, stop, token)
                yield index, rows[index].append(token, scores[index])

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
