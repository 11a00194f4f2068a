"""One sequence of a batch: its prompt, the tokens chosen so far, and their text."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from ...base.companions import TokenRules
from ...base.dtypes import Array
from ...base.errors import MeshwrightError
from .sampling import Sampling
from .text import TextStream

Reason: TypeAlias = Literal["end", "stop", "length"]


@dataclass(frozen=True)
class Completion:
    """What was generated after one prompt."""

    text: str
    """Without special tokens, and cut before a stop string. Without a tokenizer, the ids."""
    tokens: list[int]
    """The new tokens, with the one that ended the text."""
    reason: Reason
    """Why it ended: `end` (an end token), `stop` (a stop string) or `length`."""
    logits: Array | None = field(default=None, repr=False, compare=False)
    """If asked for, the model's scores for each new token: f32 [tokens, vocabulary]."""
    prompt: Sequence[int] = field(default=(), repr=False, compare=False)
    """The tokens that the decoder started from."""


@dataclass(frozen=True)
class RowPolicy:
    """How the rows of a request choose their tokens, and when they end."""

    max_new_tokens: int
    sampling: Sampling
    rules: TokenRules
    stop_tokens: Collection[int] = ()
    placeholder: int | None = None
    """It is never chosen, since no features would stand for it."""
    keeps_logits: bool = False


class Row:
    def __init__(self, prompt: Sequence[int], policy: RowPolicy, stream: TextStream) -> None:
        self.prompt, self.tokens = list(prompt), list[int]()
        self.reason: Reason | None = None
        self._policy, self._stream = policy, stream
        self._draws = policy.sampling.draws_for(prompt)
        self._pieces = list[str]()
        self.logits = list[Array]()

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def choose(self, scores: Array) -> int:
        policy, rules = self._policy, self._policy.rules
        if len(self) == 1 and rules.forced_bos_token_id is not None:
            return rules.forced_bos_token_id
        barred = [*(rules.suppress_tokens or ()), policy.placeholder]
        if not self.tokens:
            barred.extend(rules.begin_suppress_tokens or ())
        scores = scores.copy()
        in_range = [token for token in barred if token is not None and 0 <= token < len(scores)]
        scores[in_range] = -np.inf
        if not np.isfinite(scores.max()):
            raise MeshwrightError(
                f"the scores for new token {len(self.tokens) + 1} are not finite; "
                "if the model is in f16, compile it in bf16 or f32"
            )
        return policy.sampling.choose(scores, self._draws)

    def append(self, token: int, scores: Array | None) -> str:
        """Take the next token, and return the text that it makes certain."""
        policy = self._policy
        self.tokens.append(token)
        if policy.keeps_logits and scores is not None:
            self.logits.append(scores)
        piece = self._stream.push(token)
        if token in policy.rules.end_tokens:
            self.reason = "end"
        elif self._stream.has_stopped or token in policy.stop_tokens:
            self.reason = "stop"
        elif len(self.tokens) == policy.max_new_tokens:
            self.reason = "length"
        if self.reason is not None:
            piece += self._stream.finish()
        self._pieces.append(piece)
        return piece

    def completion(self) -> Completion:
        logits = np.stack(self.logits) if self.logits else None
        text, reason = "".join(self._pieces), self.reason or "length"
        return Completion(text, self.tokens, reason, logits, self.prompt)
