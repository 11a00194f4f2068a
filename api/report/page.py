"""Puts the report's sections together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final

from ...base.amounts import format_bytes
from ...base.errors import Diagnostic
from ...base.wording import counted
from ...passes.stream_memory.report import MemoryReport
from .blocks import blocks_section
from .html import Html, bar, join, table, tag
from .record import PassRecord, Recorder
from .timeline import timeline_section

_DEFAULT_SIZE: Final = 1
"""For a symbol that no sample gives a size: the traffic is then that of one token."""


def render_report(name: str, record: Recorder, diagnostics: Sequence[Diagnostic]) -> str:
    session = record.session
    mesh = " x ".join(f"{axis} {size}" for axis, size in record.mesh.items())
    ranks = counted(len(record.weights), "rank") + (f" ({mesh})" if mesh else "")
    style = Html(Path(__file__).with_name("style.css").read_text("utf-8"))
    head = [
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        tag("title", f"{name}: Meshwright report"),
        tag("style", style),
    ]
    memory = next(reversed(session.results_of(MemoryReport)), None)
    body = [
        tag("h1", name),
        tag("p", f"{format_bytes(record.bytes_before)} of weights, compiled for {ranks}."),
        blocks_section(session, record.matmuls),
        _ranks(record, (memory.shapes if memory else {}) | session.sizes),
        timeline_section(memory),
        _passes(record.passes),
        _messages(diagnostics),
    ]
    return f"<!doctype html>\n{tag('html', tag('head', *head), tag('body', *body), lang='en')}\n"


def _ranks(record: Recorder, given: Mapping[str, int]) -> Html:
    sizes = {name: given.get(name, _DEFAULT_SIZE) for name in record.symbols()}
    sent = [record.sent(rank, sizes) for rank in range(len(record.weights))]
    most = max(record.bytes_before, *record.weights, 1)
    rows = (
        [
            rank,
            ", ".join(f"{axis} {at}" for axis, at in record.positions[rank].items()),
            bar(held / most, format_bytes(held), "block"),
            bar(sent[rank] / max(*sent, 1), format_bytes(sent[rank]), "sequence"),
        ]
        for rank, held in enumerate(record.weights)
    )
    at = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    parts = [
        tag("h2", "Ranks"),
        table(["Rank", "Position", "Weights", "Passed to collectives per step"], rows),
    ]
    if record.traffic:
        calls = (
            [kind, axis, entry.calls, tag("code", entry.bytes, "" if entry.complete else " + ?")]
            for (kind, axis), entry in record.traffic.items()
        )
        parts += [tag("p", f"At {at}.", kind="faint")] if at else []
        parts.append(table(["Collective", "Axis", "Calls", "Bytes per rank and step"], calls))
    return join(parts)


def _changes(record: PassRecord) -> str:
    kinds = record.before.keys() | record.after.keys()
    changes = {kind: record.after[kind] - record.before[kind] for kind in sorted(kinds)}
    ranked = sorted((kind for kind in changes if changes[kind]), key=lambda k: -abs(changes[k]))
    return ", ".join(f"{changes[kind]:+} {kind}" for kind in ranked) or "the same ops"


def _passes(passes: Sequence[PassRecord]) -> Html:
    longest = max((record.seconds for record in passes), default=0) or 1
    rows = (
        [
            record.name,
            bar(record.seconds / longest, f"{record.seconds * 1000:.0f} ms"),
            f"{record.before.total()}\N{NO-BREAK SPACE}to\N{NO-BREAK SPACE}{record.after.total()}",
            join([_changes(record), *(tag("pre", text) for text in record.summaries)]),
        ]
        for record in passes
    )
    return join(
        [tag("h2", "Passes"), table(["Pass", "Time", "Ops", "Changes"], rows)] * bool(passes)
    )


def _messages(diagnostics: Sequence[Diagnostic]) -> Html:
    rows = ([each.severity, each.place.node or "", each.message] for each in diagnostics)
    section = [tag("h2", "Messages"), table(["Kind", "Node", "Message"], rows)]
    return join(section if diagnostics else [])
