"""Unique names for the values and nodes of a written model."""

from __future__ import annotations

from collections.abc import Iterable

from ..base.strings import writable


class Namer:
    """Grants a name as asked where it is free, and otherwise with a number after it."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = dict.fromkeys(reserved, 0)

    def fresh(self, wanted: str) -> str:
        name = wanted = writable(wanted)
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        self._taken[name] = 0
        return name


def unused_prefix(wanted: str, names: Iterable[str]) -> str:
    """`wanted`, lengthened until none of `names` starts with it."""
    rivals = [name for name in names if name.lstrip("_").startswith(wanted)]
    while any(name.startswith(wanted) for name in rivals):
        wanted = f"_{wanted}"
    return wanted
