"""Keeps the syntax trees of the package's own rule files beside its bytecode.

Importing lark and building its tables would otherwise add a fifth of a second to every run.
"""

from __future__ import annotations

import os
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from .syntax import Definition


@cache
def _parser_version() -> int:
    names = ("grammar.lark", "parser.py", "syntax.py")
    return zlib.crc32(b"".join(Path(__file__).with_name(name).read_bytes() for name in names))


def cached_parse(path: Path, text: str, parse: Callable[[], list[Definition]]) -> list[Definition]:
    store = path.parent / "__pycache__" / f"{path.name}.pickle"
    key = f"{_parser_version()} {path} {len(text)}\n{text}".encode(errors="replace")
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        if (data := store.read_bytes()).startswith(key):
            return pickle.loads(data[len(key) :])
    definitions = parse()
    with suppress(OSError):  # A read-only installation parses every time.
        store.parent.mkdir(exist_ok=True)
        draft = store.with_suffix(f".{os.getpid()}")
        draft.write_bytes(key + pickle.dumps(definitions))
        draft.replace(store)
    return definitions
