"""The names of SSA values."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Final

from xdsl.ir import SSAValue

from ..base.strings import writable
from .xdsl_internals import set_hint

# xDSL rejects most ONNX names as hints and strips a `_12` ending, so those are held in hex.
_SAFE_HINT: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_NUMBERED: Final = re.compile(r"_[0-9]+\Z")


def set_name(value: SSAValue, name: str | None) -> None:
    """Name a value. Names need not be unique: the printer and the writer make them so."""
    if name and (not _SAFE_HINT.fullmatch(name) or _NUMBERED.search(name)):
        name = "$" + name.encode(errors="surrogateescape").hex()
    set_hint(value, name or None)


def name_of(value: SSAValue) -> str | None:
    hint = value.name_hint
    if hint and hint[0] == "$":
        return bytes.fromhex(hint[1:]).decode(errors="surrogateescape")
    return hint


class Namer:
    """Grants a name as asked where it is free, and otherwise with a number after it."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = dict.fromkeys(reserved, 0)

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def fresh(self, wanted: str) -> str:
        name = wanted = writable(wanted)
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        self._taken[name] = 0
        return name
