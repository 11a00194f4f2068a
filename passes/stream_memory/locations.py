"""Where each tensor lives: overrides, annotations, class settings and their corrections."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Final, Literal

from ...base.errors import MeshwrightError

_WORDS: Final = (
    "on-chip, off-chip, sharded, consecutive:K, orthogonal:K, preload, on-demand, "
    "min:ELEMENTS and min-sharded:ELEMENTS"
)


@dataclass(frozen=True)
class Location:
    storage: Literal["on-chip", "off-chip", "auto"] = "on-chip"
    """With `auto` the budget decides."""
    sharded: str | None = None
    """The groups of replicas that the tensor is divided over, as `Groups` reads them."""
    preload: bool = True

    @property
    def is_remote(self) -> bool:
        return self.storage != "on-chip" or self.sharded is not None

    def __str__(self) -> str:
        return self.storage + (f", sharded over {self.sharded}" if self.sharded else "")


@dataclass(frozen=True)
class Setting:
    """A class's location, and the fewest elements for which each half of it applies."""

    location: Location = Location()
    min_off_chip: int = 2
    min_sharded: int = 8192

    def updated(self, words: Iterable[str]) -> Setting:
        setting = self
        for word in filter(None, re.split(r"[+,\s]+", ",".join(words).lower().replace("_", "-"))):
            setting = setting._with(word)
        return setting

    def _with(self, word: str) -> Setting:
        location = self.location
        if match := re.fullmatch(r"(min|min-sharded):([0-9]{1,18})", word):
            if match[1] == "min":
                return replace(self, min_off_chip=int(match[2]))
            return replace(self, min_sharded=int(match[2]))
        if word in ("on-chip", "off-chip"):
            location = replace(location, storage=word)
        elif word in ("preload", "on-demand"):
            location = replace(location, preload=word == "preload")
        elif word == "sharded":
            location = replace(location, sharded=location.sharded or "all")
        elif re.fullmatch(r"all|none|(consecutive|orthogonal):[1-9][0-9]*", word):
            location = replace(location, sharded=word)
        else:
            raise MeshwrightError(f'"{word}" is not part of a location; the words are {_WORDS}')
        return replace(self, location=location)


@dataclass(frozen=True)
class Candidate:
    """What the choice of a location depends on."""

    name: str
    role: str
    elements: int
    annotation: str | None = None
    differs_by_replica: bool = False


@dataclass(frozen=True)
class Placement:
    """The settings of one run."""

    classes: Mapping[str, Setting]
    overrides: Mapping[str, str]
    """Locations by name or by a pattern of names."""
    accumulates: bool = False
    used: set[str] = field(default_factory=set[str])
    """The keys of `overrides` that some tensor has taken."""

    def override(self, name: str) -> str | None:
        """The key that applies to `name`: itself, or else the first pattern that matches."""
        if name in self.overrides:
            return name
        return next((key for key in self.overrides if fnmatchcase(name, key)), None)

    def resolve(self, tensor: Candidate) -> tuple[Location, str]:
        """A tensor's location, and the reason for it."""
        role = tensor.role
        limits = timing = self.classes["optimizer" if role == "dual" else role]
        if role == "dual":
            role = "accumulator" if self.accumulates else "optimizer"
            timing = self.classes["accumulator"]
        plain = Setting(Location(preload=timing.location.preload))
        if (key := self.override(tensor.name)) is not None:
            self.used.add(key)
            return plain.updated([self.overrides[key]]).location, "its override"
        if tensor.annotation is not None:
            location, reason = plain.updated([tensor.annotation]).location, "its annotation"
        else:
            location = replace(self.classes[role].location, preload=plain.location.preload)
            reason = f"the {role} setting"
        if location.storage != "on-chip" and tensor.elements < limits.min_off_chip:
            return plain.location, f"under the off-chip minimum of {limits.min_off_chip}"
        if location.sharded is None:
            return location, reason
        if role == "activation":
            reason += "; activations are not sharded"
        elif tensor.elements < limits.min_sharded:
            reason += f"; under the sharding minimum of {limits.min_sharded}"
        elif tensor.differs_by_replica:
            reason += "; its value differs on every replica"
        else:
            return location, reason
        return replace(location, sharded=None), reason


def parse_overrides(entries: Iterable[str]) -> dict[str, str]:
    """From `NAME=LOCATION` entries. ONNX names may hold any character, so the last `=` divides."""
    found: dict[str, str] = {}
    for entry in entries:
        name, _, words = entry.rpartition("=")
        if not name or not words:
            raise MeshwrightError(
                f'cannot read the override "{entry}"; write it as "lm_head.*=off-chip+sharded"'
            )
        Setting().updated([words])
        found[name] = words
    return found
