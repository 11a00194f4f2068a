"""Shows diagnostics, and checks them against `expected-error` comments."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from ..base.errors import Diagnostic, MeshwrightError, Place
from ..frontend.sources import Source

_WIDTH: Final = 160
_MARKER: Final = re.compile(r"//.*?\bexpected-(error|warning|remark)\b")
_EXPECTATION: Final = re.compile(r"(-re)?\s*(?:@([+-]\d+|above|below|unknown))?\s*\{\{(.*)\}\}")


def render(diagnostic: Diagnostic, source: Source | None) -> str:
    """The message and, where it points into the source's text, that line with a caret."""
    place = diagnostic.place
    if source is None or source.text is None or place.file != source.name or not place.line:
        return str(diagnostic)
    lines, index = source.text.split("\n"), place.line - source.first_line
    if not 0 <= index < len(lines) or not place.column:
        return str(diagnostic)
    start = max(place.column - _WIDTH // 2, 0) if len(lines[index]) > _WIDTH else 0
    line = "".join(c if c.isprintable() else " " for c in lines[index][start : start + _WIDTH])
    return f"{diagnostic}\n{line.rstrip()}\n{' ' * (place.column - 1 - start)}^"


@dataclass(frozen=True)
class _Expectation:
    severity: str
    line: int | None
    """None stands for a diagnostic that has no line."""
    pattern: re.Pattern[str]
    text: str
    place: Place

    def matches(self, diagnostic: Diagnostic) -> bool:
        given = (diagnostic.severity, diagnostic.place.line)
        return given == (self.severity, self.line) and bool(self.pattern.search(diagnostic.message))


def check_expected(source: Source, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """An error for each diagnostic that no comment expects, and for each comment that got none."""
    expected = list(_expectations(source))
    unmet, failures = list(expected), list[Diagnostic]()
    for diagnostic in diagnostics:
        if met := next((e for e in unmet if e.matches(diagnostic)), None):
            unmet.remove(met)
        elif not any(e.matches(diagnostic) for e in expected):
            message = f"unexpected {diagnostic.severity}: {diagnostic.message}"
            failures.append(Diagnostic("error", message, diagnostic.place))
    for e in unmet:
        message = f'expected {e.severity} "{e.text}" was not produced'
        failures.append(Diagnostic("error", message, e.place))
    return failures


def _expectations(source: Source) -> Iterator[_Expectation]:
    lines = (source.text or "").split("\n")
    for index, line in enumerate(lines):
        if (marker := _MARKER.search(line)) is None:
            continue
        place = Place(source.name, index + source.first_line, marker.start() + 1)
        if (match := _EXPECTATION.match(line, marker.end())) is None:
            raise MeshwrightError(f"write this as expected-{marker[1]} @+1 {{{{text}}}}", place)
        is_regex, anchor, text = match.groups()
        target = index
        if anchor in ("above", "below"):
            step = 1 if anchor == "below" else -1
            target += step
            while 0 <= target < len(lines) and lines[target].lstrip().startswith("//"):
                target += step
        elif anchor not in (None, "unknown"):
            target += int(anchor)
        at = None if anchor == "unknown" else target + source.first_line
        yield _Expectation(marker[1], at, _pattern(text, bool(is_regex), place), text, place)


def _pattern(text: str, is_regex: bool, place: Place) -> re.Pattern[str]:
    """In `expected-error-re`, what stands in double braces is a regular expression."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
    try:
        return re.compile("".join(p if i % 2 else re.escape(p) for i, p in enumerate(parts)))
    except re.error as error:
        raise MeshwrightError(f"invalid regular expression: {error}", place) from None
