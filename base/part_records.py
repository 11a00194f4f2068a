"""The record in a rank's initializer that says which part of a whole tensor it is."""

from __future__ import annotations

from typing import Final

import msgspec

from .plan import Count, Range

PART_KEY: Final = "meshwright.part"
"""In a tensor's metadata, a JSON list of `PartRecord`s."""


class PartRecord(msgspec.Struct, frozen=True, array_like=True):
    """The `ranges` that a rank holds of an axis of `size` of the whole tensor numbered `source`."""

    source: Count
    axis: Count | None
    """The initializer's own axis. None if it has none for them, as one expert of a stack."""
    size: Count
    ranges: tuple[Range, ...]


encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(tuple[PartRecord, ...]).decode
