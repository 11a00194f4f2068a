"""An estimate as the plan has it, and as people read it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from ...base.amounts import format_bytes
from ...base.plan import Estimate, Generation
from ...base.wording import some
from .points import sequence_length
from .serving import Forecast
from .stage import HOLDINGS

_ROUNDING: Final = (
    "\n  priced with activations rounded to suit the narrow weights, as serving engines do; "
    "they are float here, so prompts and large batches will be slower"
)


def for_plan(found: Forecast) -> Estimate:
    return Estimate(
        memory=tuple(found.memory),
        first_token_ms=found.first_token * 1e3,
        token_ms=found.token * 1e3,
        gpus=tuple(found.machine.devices[seat].name for seat in found.seats),
        load=str(found.load),
    )


def format_ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds * 1e3:,.0f} ms"


def format_rate(tokens: float) -> str:
    return f"{tokens:.2g}" if tokens < 9.95 else f"{tokens:,.0f}"


def holdings_of(found: Forecast, rank: int) -> str:
    amounts = (format_bytes(round(amount)) for amount in found.holdings[:, rank])
    return ", ".join(f"{amount} {name}" for amount, name in zip(amounts, HOLDINGS, strict=True))


def summary(found: Forecast) -> str:
    rank = found.excess.index(max(found.excess))
    room = format_bytes(found.machine.devices[found.seats[rank]].memory)
    return (
        f"estimate on {found.machine.describe(found.seats)} for {found.load}:\n"
        f"  first token {format_ms(found.first_token)}, then one every {format_ms(found.token)}\n"
        f"  fullest rank: {format_bytes(found.memory[rank])} of {room} ({holdings_of(found, rank)})"
    ) + _ROUNDING * found.assumes_rounding


def shortage(found: Forecast) -> str:
    """The warning for a model that does not fit."""
    rank = found.excess.index(max(found.excess))
    device = found.machine.devices[found.seats[rank]]
    others = [str(r) for r, lack in enumerate(found.excess) if lack > 0 and r != rank]
    return (
        f"rank {rank} will not fit: it needs {format_bytes(found.memory[rank])}, which is "
        f"{format_bytes(found.excess[rank])} more than its {device.name} has"
    ) + (f"; nor will rank{'s' * (len(others) > 1)} {some(others)}" if others else "")


def warnings(found: Forecast, generation: Generation | None) -> Iterator[str]:
    if not found.fits:
        yield shortage(found)
    limit = generation and generation.max_length
    if generation and limit and (length := sequence_length(found.load, generation)) > limit:
        yield f"the load has {length} tokens in a sequence; the model takes {limit}"
