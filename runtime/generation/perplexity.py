"""Measures how well a decoder predicts a text."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Final, NamedTuple

import numpy as np

from ...base.companions import TokenRules
from ...base.dtypes import Array
from ...base.plan import Role
from ..steps import Values
from .budget import planned_sizes
from .decoder import Decoder
from .encoder import Encoder
from .request import DecoderRequest, prepare

_ROWS: Final = 16
"""The windows that run together where each run gives one token's scores and reads all weights."""


class Perplexity(NamedTuple):
    """The exponential of the mean loss, and the number of tokens that were predicted."""

    value: float
    tokens: int


def measure(
    decoder: Decoder,
    encoder: Encoder | None,
    rules: TokenRules,
    windows: Array,
    chunk: int | None,
    inputs: Values,
) -> Perplexity:
    """Each token is predicted from those before it in its window.

    An encoder of text reads the first half of a window, and only the second is predicted.
    """
    shape = decoder.outputs[decoder.generation.logits].shape or ()
    scores_all = shape[1:2] != (1,) and decoder.generation.step is None
    chunk = decoder.chunk_size(chunk, decoder.fixed_batch or 1) if scores_all else 1
    has_source = encoder is not None and encoder.takes_tokens
    source = windows.shape[1] // 2 * has_source
    is_alone = scores_all or bool(inputs) or bool(planned_sizes(decoder))
    rows = decoder.fixed_batch or (1 if is_alone else _ROWS)
    total, count = 0.0, 0
    for start in range(0, len(windows), rows):
        real = windows[start : start + rows]
        batch = np.resize(real, (decoder.fixed_batch or len(real), real.shape[1]))
        prompts: list[list[int]] = (batch[:, :source] if has_source else batch).tolist()
        request = prepare(decoder, encoder, rules, prompts, inputs)
        grid = np.array(request.prompts)
        grid = np.hstack([grid, batch[:, source:]]) if has_source else grid
        if (limit := decoder.generation.max_length) is not None and grid.shape[1] > limit + 1:
            raise decoder.plan.error(
                f"the model is right for up to {limit} tokens, and a window has "
                f"{grid.shape[1]}; ask for a shorter one"
            )
        try:
            losses = np.hstack([np.zeros((len(grid), 0)), *_losses(decoder, request, grid, chunk)])
        finally:
            decoder.reset()
        wanted = losses[: len(real), source - real.shape[1] :]  # An opening is not predicted.
        total, count = total + float(wanted.sum()), count + wanted.size
    total, count = decoder.of_scoring_stage((total, count))
    return Perplexity(math.exp(total / count) if not total / count > 700 else math.inf, count)


def _losses(decoder: Decoder, request: DecoderRequest, grid: Array, chunk: int) -> Iterator[Array]:
    """The loss of each column but the first, a few at a time, in the processes that have scores."""
    rows, length = len(grid), grid.shape[1] - 1
    has_states = bool(decoder.generation.states)
    chunk = chunk if has_states or chunk == 1 else length
    decoder.expect(rows, min(chunk, length), length)
    states = decoder.start(rows, request.fixed)
    for done in range(0, length, chunk):
        start, stop = done * has_states, min(done + chunk, length)
        arrays: dict[Role, Array] = {
            "tokens": grid[:, start:stop],
            "mask": np.ones((rows, stop)),
            "positions": np.tile(np.arange(start, stop), (rows, 1)),
        }
        if request.features is not None:
            arrays["features"] = request.features
        if (logits := decoder.logits(states, arrays)) is None:
            continue
        if logits.shape[1] < stop - done:
            raise decoder.plan.error("the model scores only its last token; ask for a chunk of 1")
        scores = logits[:, done - stop :].astype(np.float32)
        scores -= scores.max(-1, keepdims=True)
        right = np.take_along_axis(scores, grid[:, done + 1 : stop + 1, None], -1)[..., 0]
        yield np.log(np.exp(scores, out=scores).sum(-1, np.float64)) - right
