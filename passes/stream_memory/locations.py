"""Where each tensor lives: overrides, annotations, class settings and their corrections."""

from __future__ import annotations

import re
from typing import Final, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ...base.errors import MeshwrightError

Storage: TypeAlias = Literal["on-chip", "off-chip", "auto"]
"""With `auto` the budget decides."""

_WORDS: Final = (
    "on-chip, off-chip, sharded, consecutive:K, orthogonal:K, preload, on-demand, "
    "min:ELEMENTS and min-sharded:ELEMENTS"
)


class Location(Struct, frozen=True, omit_defaults=True):
    """The location of a tensor, or the setting for a class of them."""

    storage: Storage = "on-chip"
    sharded: str | None = None
    """The groups of replicas that the tensor is divided over, as `Groups` reads them."""
    preload: bool = True
    min_off_chip: int = 2
    """The fewest elements for which a class's `storage` applies."""
    min_sharded: int = 8192
    reason: str = ""

    @property
    def is_remote(self) -> bool:
        return self.storage != "on-chip" or self.sharded is not None

    def __str__(self) -> str:
        return self.storage + (f", sharded over {self.sharded}" if self.sharded else "")

    def updated(self, *words: str) -> Location:
        location = self
        for word in filter(None, re.split(r"[+,\s]+", ",".join(words).lower().replace("_", "-"))):
            location = location._with(word)
        return location

    def _with(self, word: str) -> Location:
        if match := re.fullmatch(r"min:([0-9]{1,18})", word):
            return replace(self, min_off_chip=int(match[1]))
        if match := re.fullmatch(r"min-sharded:([0-9]{1,18})", word):
            return replace(self, min_sharded=int(match[1]))
        if word in ("on-chip", "off-chip"):
            return replace(self, storage=word)
        if word in ("preload", "on-demand"):
            return replace(self, preload=word == "preload")
        if word == "sharded":
            return replace(self, sharded=self.sharded or "all")
        if re.fullmatch(r"all|none|(consecutive|orthogonal):[1-9][0-9]*", word):
            return replace(self, sharded=word)
        raise MeshwrightError(f'"{word}" is not part of a location; the words are {_WORDS}')

    def unsharded(self, why: str) -> Location:
        return replace(self, sharded=None, reason=f"{self.reason}; {why}")


class Words(str):
    """Words that change a location, such as `off-chip+sharded`."""

    noun = "a word of a location"

    def __init__(self, text: str) -> None:
        Location().updated(text)


class Override(str):
    """`NAME=LOCATION`. ONNX names may hold any character, so the last `=` divides."""

    noun = "NAME=LOCATION"

    def __init__(self, text: str) -> None:
        self.pattern, _, words = text.rpartition("=")
        if not self.pattern or not words:
            raise MeshwrightError(
                f'cannot read the override "{text}"; write it as "lm_head.*=off-chip+sharded"'
            )
        self.words = Words(words)
