"""HTML in which all text is escaped unless it was built here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape


class Html(str):
    """Markup that is safe as it stands."""


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """`kind` stands for the attribute `class`, and `_` in a name for `-`."""
    written = "".join(
        f' {"class" if key == "kind" else key.replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    return Html(f"<{name}{written}>{join(*children)}</{name}>")


def join(*children: object) -> Html:
    return Html("".join(c if isinstance(c, Html) else escape(str(c)) for c in children))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    head = tag("tr", *(tag("th", heading, scope="col") for heading in headings))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), kind="scroll")


def bar(share: float, label: str, kind: str = "") -> Html:
    fill = tag("span", kind=f"fill {kind}", style=f"width:{min(share, 1):.1%}")
    return tag("span", tag("span", fill, kind="track"), label, kind="bar")


def legend(entries: Iterable[tuple[str, str]]) -> Html:
    keys = (tag("span", tag("i", kind=f"swatch {kind}"), text) for kind, text in entries)
    return tag("p", *keys, kind="legend")
