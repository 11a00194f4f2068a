"""Keeps the results of tracing on disk, so that trying another layout needs no torch."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Final

from xdsl.dialects.builtin import ModuleOp

from ...base.files import cache_folder
from ...ir.locations import without_position
from ...ir.text import parse_module, print_module

_SOURCE_FOLDERS: Final = ("base", "ir", "dialects", "frontend")
_LIBRARIES: Final = ("torch", "transformers", "diffusers", "tokenizers", "onnx")


@dataclass
class UnboundIR:
    """IR whose weights are `Named`, and what making it had to say."""

    module: ModuleOp
    remarks: list[str] = field(default_factory=list[str])
    ties: dict[str, str] = field(default_factory=dict[str, str])
    """For each parameter that the configuration ties to another, that one's name."""


def cached(key: object, make: Callable[[], UnboundIR]) -> UnboundIR:
    """What `make` gave for this `key`, of JSON values, with these versions of the code."""
    made: list[UnboundIR] = []

    def as_json() -> object:
        made.append(traced := make())
        return [print_module(traced.module, lines=True), traced.remarks, traced.ties]

    text, remarks, ties = cached_json(key, as_json)
    return made[0] if made else UnboundIR(_without_positions(parse_module(text)), remarks, ties)


def _without_positions(module: ModuleOp) -> ModuleOp:
    """Messages are then those of a fresh trace, and name no line of a text that nobody sees."""
    for op in module.walk():
        op.location = without_position(op.location)
    return module


def cached_json(key: object, make: Callable[[], Any]) -> Any:
    name = checksum(json.dumps([key, _versions()], sort_keys=True).encode())
    path = cache_folder() / "traces" / f"{name}.json"
    # An entry that is missing or damaged is made again, and one that cannot be written is not kept.
    with suppress(OSError):
        entry, _, check = path.read_bytes().rpartition(b"\n")
        if check == checksum(entry).encode():
            return json.loads(entry)
    entry = json.dumps(content := make()).encode()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(entry + b"\n" + checksum(entry).encode())
    return content


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@cache
def _versions() -> list[str]:
    """Ours is a hash of the source, since a checkout's version number does not follow its edits."""
    root = Path(__file__).parents[2]
    files = sorted(path for name in _SOURCE_FOLDERS for path in (root / name).rglob("*.py"))
    theirs = [each.version for name in _LIBRARIES for each in distributions(name=name)]
    return [checksum(b"".join(path.read_bytes() for path in files)), *theirs]
