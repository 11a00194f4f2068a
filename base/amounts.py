"""Numbers of bytes, as people type and read them."""

from __future__ import annotations

import math
import re
from fractions import Fraction
from typing import Final

from .errors import MeshwrightError

_AMOUNT: Final = re.compile(r"(\d+\.?\d*|\.\d+)(e\+?\d{1,2})?\s*(?:([kmgt])(i?b?)|b|bytes?)?")
_UNITS: Final = ("B", "KiB", "MiB", "GiB", "TiB")


def parse_bytes(text: str | float) -> int:
    """`512MB` counts in thousands; `512MiB`, and `0.5g` as in Docker and Java, in 1024s."""
    match = _AMOUNT.fullmatch(re.sub(r"(?<=\d)[_,](?=\d{3})", "", str(text).strip().lower()))
    if match is None:
        raise MeshwrightError(f'"{text}" is not a size; write 512MiB, 512MB, 0.5g or a byte count')
    number, exponent, prefix, suffix = match.groups("")
    scale = (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1 if prefix else 0)
    return int(Fraction(number + exponent) * scale)


def format_bytes(count: int, *, as_option: bool = False) -> str:
    """Three or four digits. As an option it has no space, and is never less than `count`."""
    power = min(max(count.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    amount = Fraction(count, 1024**power)
    steps = 100 if amount < 10 else 10 if amount < 100 else 1
    rounded = (math.ceil if as_option else round)(amount * steps) / steps
    return f"{rounded:.10g}{'' if as_option else ' '}{_UNITS[power]}"
