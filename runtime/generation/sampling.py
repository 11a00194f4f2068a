"""Chooses the next token from its scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...base.dtypes import Array
from ...base.errors import UsageError


@dataclass(frozen=True)
class Sampling:
    """Greedy, unless one of the first three is given. They apply in order, as in transformers."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise UsageError(f"the temperature must be 0 or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise UsageError(f"top-k must be 1 or more, not {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UsageError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if self.seed is not None and self.seed < 0:
            raise UsageError(f"the seed must be 0 or more, not {self.seed}")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None,) * 3

    def draws_for(self, prompt: Sequence[int]) -> np.random.Generator:
        """A row's own random numbers, so that the rest of its batch cannot change its tokens."""
        return np.random.default_rng(None if self.seed is None else [self.seed, *prompt])

    def choose(self, scores: Array, draws: np.random.Generator) -> int:
        if self.is_greedy:
            return int(scores.argmax())
        cumulative = np.cumsum(self.weights(scores))
        return int(np.searchsorted(cumulative, draws.random() * float(cumulative[-1]), "right"))

    def weights(self, scores: Array) -> Array:
        """Numbers in proportion to each token's probability."""
        with np.errstate(over="ignore"):
            weights = np.exp((scores.astype(np.float64) - scores.max()) / (self.temperature or 1))
        if self.top_k is not None and self.top_k < len(scores):
            weights[scores < np.partition(scores, -self.top_k)[-self.top_k]] = 0
        if self.top_p is not None and self.top_p < 1:
            candidates = np.flatnonzero(weights)
            order = candidates[np.argsort(-weights[candidates], kind="stable")]
            cumulative = np.cumsum(weights[order])
            weights[order[np.searchsorted(cumulative, self.top_p * cumulative[-1]) + 1 :]] = 0
        return weights
