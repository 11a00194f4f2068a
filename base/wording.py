"""Phrases that messages share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


def counted(count: int, noun: str) -> str:
    """`1 op`, `3 ops`, `2 processes`."""
    ending = "es" if noun.endswith("ss") else "s"
    return f"{count} {noun}{ending * (count != 1)}"


def some(names: Sequence[str], limit: int = 6) -> str:
    """A list for a message, cut short if it is long."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def did_you_mean(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about an unknown word: `; did you mean Add?`, or else `otherwise`."""
    spellings = {each.lower(): each for each in known}
    close = get_close_matches(word.lower(), spellings, n=1)
    return f"; did you mean {spellings[close[0]]}?" if close else otherwise
