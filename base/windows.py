"""Cuts a text into windows of tokens, for calibrating a model or for measuring its perplexity."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Final

import numpy as np

from .dtypes import Array
from .errors import MeshwrightError, Place
from .files import decode, read_bytes

DEFAULT_WINDOW: Final = 512
_LONGEST_PIECE: Final = 1 << 21
"""In characters. A tokenizer takes over 100 bytes of memory for each."""
_CHARACTERS_FOR_A_TOKEN: Final = 16
"""Prose has about four, so this leaves room."""


def parse_tokenizer(content: bytes, path: Path) -> Any:
    """The tokenizer in the bytes of a `tokenizer.json`."""
    library = import_module("tokenizers")
    try:
        tokenizer = library.Tokenizer.from_str(decode(content))
    except Exception as error:  # The library raises nothing more specific.
        raise MeshwrightError(f"this is not a tokenizer: {error}", Place(str(path))) from None
    # A file keeps the settings of its last use, which would cut or pad a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def read_text(path: Path) -> str:
    try:
        return decode(read_bytes(path, "the text"))
    except UnicodeError:
        raise MeshwrightError("this is not UTF-8 text", Place(str(path))) from None


def text_windows(tokenizer: Any, text: str, length: int, count: int | None) -> Array:
    """As `token_windows`. Each starts with the tokens that the tokenizer puts before any text."""
    opening, parts = list[int](), list[Array]()
    for piece in _pieces(text, length, count):
        encoding = tokenizer.encode(piece)
        added: list[int] = encoding.special_tokens_mask
        ids: list[int] = encoding.ids
        if own := [token for token, is_added in zip(ids, added, strict=True) if not is_added]:
            opening = ids[: added.index(0)][: length - 1]
        size = length - len(opening)  # No window is to span the gap between two pieces.
        parts.append(np.array(own[: len(own) // size * size or None], np.int64))
    rows = token_windows(np.concatenate(parts), length - len(opening), count)
    return np.hstack([np.tile(np.array(opening, np.int64), (len(rows), 1)), rows])


def _pieces(text: str, length: int, count: int | None) -> Iterator[str]:
    """A long text in parts, and only those that `count` windows need."""
    if len(text) <= _LONGEST_PIECE:
        yield text
        return
    size = _LONGEST_PIECE if count is None else length * _CHARACTERS_FOR_A_TOKEN
    for start in _evenly(np.arange(0, len(text), size), count).tolist():
        yield text[start : start + size]


def token_windows(tokens: Sequence[int] | Array, length: int, count: int | None) -> Array:
    """Rows of `length` consecutive tokens that do not overlap, or one row if there are fewer.

    If that gives more than `count`, so many are taken, evenly from all over.
    """
    if len(tokens) < 2:
        raise MeshwrightError(f"the text needs at least 2 tokens, and has {len(tokens)}")
    length = min(length, len(tokens))
    rows = np.array(tokens[: len(tokens) // length * length], np.int64).reshape(-1, length)
    return _evenly(rows, count)


def _evenly(rows: Array, count: int | None) -> Array:
    if count is None or count >= len(rows):
        return rows
    return rows[np.arange(count) * len(rows) // count]
