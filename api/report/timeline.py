"""The memory that a schedule holds in each slot, against its budget."""

from __future__ import annotations

from typing import Final

from ...base.amounts import format_bytes
from ...passes.stream_memory.report import MemoryReport
from .html import Html, join, legend, tag

_WIDTH: Final = 960
_HEIGHT: Final = 150


def timeline_section(report: MemoryReport | None) -> Html:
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
        [
            tag("h2", "Memory"),
            tag("p", summary, "."),
            legend([("block", "weights"), ("vocabulary", "activations")]),
            tag("svg", *shapes, viewBox=view, role="img", aria_label="Bytes held in each slot"),
        ]
    )
