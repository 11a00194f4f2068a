"""Turns tokens into text as they come, giving out only what later tokens cannot change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Final, TypeAlias

Decode: TypeAlias = Callable[[Sequence[int]], str]

_INCOMPLETE: Final = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """The text that follows a prompt, up to the first stop string.

    A token's text depends on its neighbours: a character may span several tokens, and some
    tokenizers drop the space that starts a text. So new tokens are decoded together with those
    of the previous piece, whose text is then taken off.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int], stops: Sequence[str] = ()) -> None:
        self._decode, self._stops = decode, stops
        self._context, self._pending = list(prompt), list[int]()
        self._held = ""
        """Decoded text that may be the start of a stop string."""
        self.has_stopped = False

    def push(self, token: int) -> str:
        """The text that `token` makes certain."""
        self._pending.append(token)
        piece = self._pending_text()
        certain = piece.rstrip(_INCOMPLETE)
        if certain and (certain == piece or self._stop_in(self._held + certain) is not None):
            self._context, self._pending = self._pending, []
            return self._release(certain)
        return ""

    def finish(self) -> str:
        """The text that was held back."""
        if self.has_stopped:
            return ""
        return self._release(self._pending_text()) + self._held

    def _pending_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        same = (old == new for old, new in zip(before, after, strict=False))
        return after[sum(takewhile(bool, same)) :]

    def _stop_in(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stops if stop in text), default=None)

    def _release(self, piece: str) -> str:
        text = self._held + piece
        if (end := self._stop_in(text)) is not None:
            self.has_stopped, self._held = True, ""
            return text[:end]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        end = next(starts, len(text))
        self._held = text[end:]
        return text[:end]


def spell_ids(tokens: Sequence[int]) -> str:
    """The text of a model that has no tokenizer."""
    return ",".join(map(str, tokens))
