"""The report's sections on the layouts that were compared, and on each rank's time and memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Final

from ...base.amounts import format_bytes
from ...base.dtypes import Array
from ...passes.auto_shard.report import Choice
from ...passes.estimate.serving import Forecast
from ...passes.estimate.stage import HOLDINGS, TIMES
from ...passes.estimate.wording import format_ms, format_rate
from ...rewrite.passes import Session
from .html import Html, bar, join, legend, table, tag

_COLOURS: Final = ("block", "vocabulary", "sequence", "whole", "experts", "idle", "prompts")
_TIMES: Final = (*TIMES, "other requests' prompts")


def estimate_sections(session: Session) -> Html:
    choices, forecasts = session.results_of(Choice), session.results_of(Forecast)
    return join(*map(_candidates, choices[-1:]), *map(_estimate, forecasts[-1:]))


def _candidates(choice: Choice) -> Html:
    slowest = max(each.forecast.token for each in choice.good) or 1
    rows = (
        [
            choice.devices(each),
            format_ms(each.forecast.first_token),
            bar(each.forecast.token / slowest, format_ms(each.forecast.token), "sequence"),
            format_rate(each.tokens_per_second),
            f"{each.forecast.fullness:.0%}",
            tag("code", choice.flags(each)),
        ]
        for each in choice.good
    )
    headings = ["Devices", "First token", "Each further one", "Tokens/s", "Memory", "Flags"]
    return join(
        tag("h2", "Layouts"),
        tag("p", f"Of {choice.priced} priced, the best for {choice.aim}. The first was applied."),
        table(headings, rows),
    )


def _estimate(found: Forecast) -> Html:
    devices = [found.machine.devices[seat] for seat in found.seats]
    rows = (
        [
            f"{rank}: {device.name}",
            _stack(found.spent[:, rank], _TIMES, found.token, format_ms),
            _stack(
                found.holdings[:, rank], HOLDINGS, device.memory, lambda n: format_bytes(int(n))
            ),
            f"{format_bytes(found.memory[rank])} of {format_bytes(device.memory)}",
        ]
        for rank, device in enumerate(devices)
    )
    return join(
        tag("h2", "Estimate"),
        tag(
            "p",
            f"For {found.load}: the first token after {format_ms(found.first_token)}, then one "
            f"every {format_ms(found.token)}. On GPUs, these follow other engines' measurements.",
        ),
        legend(zip(_COLOURS, _TIMES, strict=True)),
        legend(zip(_COLOURS, HOLDINGS, strict=False)),
        table(["Rank", "Time between tokens", "Memory", ""], rows),
    )


def _stack(
    amounts: Array, names: Sequence[str], whole: float, written: Callable[[float], str]
) -> Html:
    """A bar of several parts, with their figures below it."""
    whole = max(whole, amounts.sum()) or 1
    parts = [each for each in zip(amounts.tolist(), names, _COLOURS, strict=False) if each[0] > 0]
    fills = (
        tag("span", kind=f"fill {colour}", style=f"width:{amount / whole:.1%}", title=name)
        for amount, name, colour in parts
    )
    figures = ", ".join(f"{written(amount)} {name}" for amount, name, _ in parts)
    return join(tag("div", *fills, kind="track stack"), tag("div", figures, kind="faint"))
