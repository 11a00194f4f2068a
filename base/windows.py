"""Cuts a text into windows of tokens, for calibrating a model or for measuring its perplexity."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Final

import numpy as np

from .dtypes import Array
from .errors import MeshwrightError, Place
from .files import decode, read_bytes

DEFAULT_WINDOW: Final = 512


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
    encoding = tokenizer.encode(text)
    added: list[int] = encoding.special_tokens_mask
    ids: list[int] = encoding.ids
    opening = ids[: [*added, 0].index(0)][: length - 1]
    own = [token for token, is_added in zip(ids, added, strict=True) if not is_added]
    rows = token_windows(own, length - len(opening), count)
    return np.hstack([np.tile(np.array(opening, np.int64), (len(rows), 1)), rows])


def token_windows(tokens: Sequence[int], length: int, count: int | None) -> Array:
    """Rows of `length` consecutive tokens that do not overlap, or one row if there are fewer.

    If that gives more than `count`, so many are taken, evenly from all over.
    """
    if len(tokens) < 2:
        raise MeshwrightError(f"the text needs at least 2 tokens, and has {len(tokens)}")
    length = min(length, len(tokens))
    rows = np.array(tokens[: len(tokens) // length * length], np.int64).reshape(-1, length)
    if count is None or count >= len(rows):
        return rows
    return rows[np.arange(count) * len(rows) // count]
