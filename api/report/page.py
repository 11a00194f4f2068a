"""The report's page, and each of its sections."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Final

from ...base.amounts import format_bytes
from ...base.errors import Diagnostic
from ...base.wording import counted
from ...passes.cp_shard import SequenceReport
from ...passes.ep_shard.report import ExpertsReport
from ...passes.pp_shard.report import StagesReport
from ...passes.stream_memory.report import MemoryReport
from ...passes.tp_shard import BlockNote, BlocksReport
from ...rewrite.passes import Session
from ..statistics import PassRecord
from .estimates import estimate_sections
from .html import Html, bar, join, legend, table, tag
from .record import Recorder

_DEFAULT_SIZE: Final = 1
"""For a symbol that no sample gives a size: the traffic is then that of one token."""
_KINDS: Final = {
    "block": "weights divided",
    "vocabulary": "divided by vocabulary",
    "sequence": "sequence divided",
    "experts": "whole experts on ranks",
    "whole": "whole on every rank",
}
_WIDTH: Final = 960
_HEIGHT: Final = 150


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
    schedules = session.results_of(MemoryReport)
    memory = next(reversed(schedules), None)
    timelines = [each for each in schedules if each.stage] or [memory]
    body = [
        tag("h1", name),
        tag("p", f"{format_bytes(record.bytes_before)} of weights, compiled for {ranks}."),
        estimate_sections(session),
        _blocks_section(session, record.matmuls),
        *map(_stages_section, {r.model: r for r in session.results_of(StagesReport)}.values()),
        _ranks(record, (memory.shapes if memory else {}) | session.sizes),
        *map(_timeline_section, timelines),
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
            [
                kind,
                f"{axis}, on stage {stage}" if record.stage_axis else axis,
                entry.calls,
                tag("code", entry.bytes, "" if entry.complete else " + ?"),
            ]
            for (kind, axis, stage), entry in record.traffic.items()
        )
        parts += [tag("p", f"At {at}.", kind="faint")] if at else []
        parts.append(table(["Collective", "Axis", "Calls", "Bytes per rank and step"], calls))
    return join(*parts)


def _stages_section(report: StagesReport) -> Html:
    rows = (
        [
            index,
            note.span,
            bar(note.weights / max(report.weights_before, 1), format_bytes(note.weights), "block"),
            bar(note.time, f"{note.time:.0%}", "sequence"),
            join(*(tag("div", tag("code", sent)) for sent in note.sends)),
        ]
        for index, note in enumerate(report.stages)
    )
    headings = ["Stage", "Matmuls", "Weights per rank", "Share of the time", "Passes on"]
    return join(tag("h2", f"Stages of {report.model}"), table(headings, rows))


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
            join(_changes(record), *(tag("pre", text) for text in record.summaries)),
        ]
        for record in passes
    )
    section = join(tag("h2", "Passes"), table(["Pass", "Time", "Ops", "Changes"], rows))
    return section if passes else Html()


def _messages(diagnostics: Sequence[Diagnostic]) -> Html:
    rows = ([each.severity, each.place.node or "", each.message] for each in diagnostics)
    section = join(tag("h2", "Messages"), table(["Kind", "Node", "Message"], rows))
    return section if diagnostics else Html()


def _blocks(session: Session, matmuls: Sequence[str]) -> list[BlockNote]:
    tp, cp = session.results_of(BlocksReport), session.results_of(SequenceReport)
    ep = session.results_of(ExpertsReport)
    matmuls, reason = (
        (ep[-1].matmuls, "it is no expert") if ep else (matmuls, "no sharding pass ran")
    )
    reason = "it has no part of the sequence" if cp else reason
    blocks = tp[-1].blocks[:] if tp else [BlockNote(n, "whole", [n], reason) for n in matmuls]
    for index, block in enumerate(blocks):
        if cp and not cp[-1].matmuls.isdisjoint(block.matmuls):
            kind = "sequence" if block.kind == "whole" else block.kind
            note = (f"{block.note}; " if tp else "") + "works on a part of the sequence"
            blocks[index] = BlockNote(block.name, kind, block.matmuls, note)
    return reduce(_with_experts, ep, blocks)


def _with_experts(blocks: list[BlockNote], report: ExpertsReport) -> list[BlockNote]:
    """Each block of experts takes its place among the others, with what they say of its matmuls."""
    order = {name: index for index, name in enumerate(report.matmuls)}
    for experts in report.blocks:
        own = [block for block in blocks if {*block.matmuls} & {*experts.matmuls}]
        notes = [f"block {experts.description}; along {report.mesh_axis}: {experts.spans}"]
        notes += dict.fromkeys(block.note for block in own if block.kind != "whole")
        blocks, at = [block for block in blocks if block not in own], order.get(experts.name, 0)
        later = (index for index, block in enumerate(blocks) if order.get(block.name, -1) > at)
        note = BlockNote(experts.name, "experts", experts.matmuls, "; ".join(notes))
        blocks.insert(next(later, len(blocks)), note)
    return blocks


def _blocks_section(session: Session, matmuls: Sequence[str]) -> Html:
    """The model by block, coloured by how each is divided."""
    blocks = _blocks(session, matmuls)
    if not blocks:
        return Html()
    tiles = (
        tag("a", kind=f"tile {block.kind}", href=f"#block{i}", title=f"{block.name}: {block.note}")
        for i, block in enumerate(blocks)
    )
    rows = (
        [
            tag("span", tag("i", kind=f"swatch {block.kind}"), block.name, id=f"block{i}"),
            block.note,
            tag("span", ", ".join(block.matmuls), kind="faint"),
        ]
        for i, block in enumerate(blocks)
    )
    used = {block.kind for block in blocks}
    return join(
        tag("h2", "Blocks"),
        legend((kind, text) for kind, text in _KINDS.items() if kind in used),
        tag("div", *tiles, kind="tiles"),
        table(["Block", "How it is divided, or why not", "Matmuls"], rows),
    )


def _timeline_section(report: MemoryReport | None) -> Html:
    """The memory that a schedule holds in each slot, against its budget."""
    if report is None or not report.timeline:
        return Html()
    slots, budget = report.timeline, report.budget
    scale, step = _HEIGHT / max(report.peak, budget or 0, 1) / 1.15, _WIDTH / len(slots)

    def box(index: int, low: int, high: int, kind: str, title: str) -> Html:
        x, y = f"{(index + 0.05) * step:.2f}", f"{_HEIGHT - high * scale:.2f}"
        size = {"width": f"{step * 0.9:.2f}", "height": f"{(high - low) * scale:.2f}"}
        return tag("rect", tag("title", title), kind=kind, x=x, y=y, **size)

    shapes: list[Html] = []
    for index, slot in enumerate(slots):
        sizes = ", ".join(
            f"{format_bytes(getattr(slot, key))} {key}" for key in ("held", "loaded", "stored")
        )
        title = f"{slot.slot}: {sizes}"
        shapes.append(box(index, 0, slot.weights, "block", title))
        shapes.append(box(index, slot.weights, slot.held, "vocabulary", title))
    if budget is not None:
        y = _HEIGHT - budget * scale
        shapes.append(tag("line", kind="budget", x1=0, x2=_WIDTH, y1=f"{y:.2f}", y2=f"{y:.2f}"))
        shapes.append(tag("text", f"budget {format_bytes(budget)}", x=0, y=f"{y - 5:.2f}"))
    for slot, x, anchor in ((slots[0], 0, "start"), (slots[-1], _WIDTH, "end")):
        shapes.append(tag("text", slot.slot, x=x, y=_HEIGHT + 15, text_anchor=anchor))
    summary = f"Peak {format_bytes(report.peak)}; {format_bytes(report.moved)} moved per step"
    if report.lower_bound is not None:
        summary += f", where no schedule could move less than {format_bytes(report.lower_bound)}"
    view = f"0 0 {_WIDTH} {_HEIGHT + 20}"
    return join(
        tag("h2", f"Memory of stage {report.stage.index}" if report.stage else "Memory"),
        tag("p", summary, "."),
        legend([("block", "weights"), ("vocabulary", "activations")]),
        tag("svg", *shapes, viewBox=view, role="img", aria_label="Bytes held in each slot"),
    )
