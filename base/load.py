"""The traffic that a model is planned for: the value of `--load`, and how prompts are read."""

from __future__ import annotations

import re
from typing import Final, NamedTuple

from .errors import UsageError

DEFAULT_CHUNK: Final = 512
"""The most tokens of a prompt in one run. Attention scores take memory in proportion to it, and
larger chunks are no faster."""
_PROMPT_PIECES: Final = 8
_WORTH_A_RUN: Final = 128
"""Tokens, over all rows."""
_MOST_SCORES: Final = 1 << 21
"""For one head, over all rows: 8 MiB."""
_LEAST_CHUNK: Final = 32
_LARGEST: Final = 10**8


class Load(NamedTuple):
    requests: int = 1
    """Those in flight at any time."""
    prompt: int = 1024
    output: int = 512
    """The tokens that a request brings, and those that it gets."""

    @staticmethod
    def parse(text: str) -> Load:
        given: dict[str, int] = {}
        for part in re.split(r",\s*|(?<=\d)\s+(?=[a-z]+=)", text):
            key, _, value = map(str.strip, part.partition("="))
            if key not in Load._fields:
                raise UsageError(f'--load: cannot read "{part}"; write it as {Load()}')
            if key in given:
                raise UsageError(f"--load: {key} is given twice")
            if not re.fullmatch(r"[0-9]{1,9}", value) or not 1 <= int(value) <= _LARGEST:
                raise UsageError(
                    f'--load: {key} must be from 1 to {_LARGEST}, in digits, not "{value}"'
                )
            given[key] = int(value)
        return Load(**given)

    def __str__(self) -> str:
        return ",".join(f"{key}={value}" for key, value in self._asdict().items())


def chunk_for_stages(chunk: int, longest: int, rows: int) -> int:
    """A smaller chunk for micro-batches of `rows`, since later stages wait for the first one.

    Each run reads all the weights, so it keeps enough tokens to be worth that.
    """
    return min(chunk, max(-(-longest // _PROMPT_PIECES), -(-_WORTH_A_RUN // rows)))


def chunk_for_scores(chunk: int, keys: int, rows: int) -> int:
    """A smaller chunk where attention is written out, so that its scores stay small."""
    return min(chunk, max(_MOST_SCORES // (keys * rows), _LEAST_CHUNK))
