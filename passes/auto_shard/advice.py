"""What to say when no layout fits: by how much, and what would."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final

import numpy as np

from ...base.amounts import format_bytes
from ...base.machine import Machine
from ...base.machine.gpus import PCIE
from ...base.quant_formats import FORMATS
from ...base.wording import counted
from ...ir.types import dtype_of, stated_dims
from ..estimate.points import Point
from ..estimate.stage import HOLDINGS
from ..estimate.wording import format_ms, holdings_of
from .layout import Style
from .report import Command
from .search import Candidate, Search

_WEIGHTS, _CACHE, _ACTIVATIONS = map(HOLDINGS.index, ("weights", "cache", "activations"))
_NARROWER: Final = ("int8", "int4")
"""Every GPU can read weights of these formats."""
_FURTHER_COUNTS: Final = 6
_MOST_TRIED: Final = 128


def refusal(
    search: Search, command: Command, candidates: Sequence[Candidate], ranks: int | None
) -> str:
    """`candidates` has the nearest miss first. `ranks` is the number that the user fixed."""
    nearest, machine = candidates[0], command.machine
    found = nearest.forecast
    rank = found.excess.index(max(found.excess))
    device = found.machine.devices[found.seats[rank]]
    ways = [
        *_formats(search, command, candidates),
        *_shorter(candidates),
        *_budget(command, nearest),
        *(_other_ranks(search, machine) if ranks else _more_devices(search, machine, nearest.lack)),
    ]
    what = f"no plan of {counted(ranks, 'rank')}" if ranks else "nothing"
    lines = [
        f"auto-shard: {what} fits {machine.describe(machine.usable)} for {search.load}",
        f"the nearest, {','.join(nearest.layout.passes()) or 'one rank'} "
        f"on {command.devices(nearest)}, lacks {format_bytes(nearest.lack)} in all",
        f"its rank {rank} needs {format_bytes(found.memory[rank])} ({holdings_of(found, rank)}), "
        f"and has {format_bytes(device.memory)}",
        *(f"it would fit with {way}" for way in ways),
    ]
    return "\n  ".join(lines)


def _formats(search: Search, command: Command, candidates: Sequence[Candidate]) -> Iterator[str]:
    ledger = search.probes(Style())[0].ledger
    sizes, kernels = ledger.sizes_at(Point(1, 1)), ledger.kernels
    read = {value for k in kernels.all if k.kind == "matmuls" for value in k.weights}
    read -= {value for k in kernels.all if k.kind != "matmuls" for value in k.weights}
    wide = [v for v in read if dtype_of(v).bits >= 16 and len(stated_dims(v)) > 1]
    total = max(sum(map(sizes, kernels.constants.values())), 1)
    for name in _NARROWER:
        form = FORMATS[name]
        bits = form.element.bits + (16 / form.block if form.block else 0)
        saved = sum(sizes(value) * (1 - bits / dtype_of(value).bits) for value in wide) / total
        forecasts = (each.forecast for each in candidates)
        if any((found.holdings[_WEIGHTS] * saved >= found.excess).all() for found in forecasts):
            flag = command.passes([f"quantize{{format={name}}}"], and_search=True)
            yield f"narrower weights: {flag}"
            return


def _shorter(candidates: Sequence[Candidate]) -> Iterator[str]:
    has_caches = candidates[0].forecast.holdings[_CACHE].any()

    def kept(candidate: Candidate) -> float:
        found = candidate.forecast
        scaling = found.holdings[_CACHE if has_caches else _ACTIVATIONS]
        return float((1 - np.array(found.excess) / np.maximum(scaling, 1)).min())

    best = max(
        candidates, key=lambda each: kept(each) * each.forecast.load.requests * len(each.replicas)
    )
    load, part = best.forecast.load, kept(best)
    if requests := max(int(load.requests * part), 0) * len(best.replicas):
        yield f"fewer requests: at most {requests}"
    if has_caches and (tokens := int((load.prompt + load.output) * part)) > 1:
        yield f"a shorter context: at most {tokens:,} tokens of prompt and output together"


def _budget(command: Command, nearest: Candidate) -> Iterator[str]:
    found = nearest.forecast
    budget = int((found.holdings[_WEIGHTS] - found.excess).min())
    if budget > 0.05 * found.holdings[_WEIGHTS].max():
        size = format_bytes(int(budget * 0.99), as_option=True)
        others = [each for each in command.pipeline if each.name != "stream-memory"]
        flags = replace(command, pipeline=others).flags(nearest, f"stream-memory{{budget={size}}}")
        delay = format_ms(PCIE.send(max(found.excess)) * len(nearest.layout.stages))
        if found.machine.shared_memory is None:
            yield f"weights streamed from the host, at {delay} a token or more: {flags}"
        else:
            yield f"weights streamed from the disk: {flags}"


def _other_ranks(search: Search, machine: Machine) -> Iterator[str]:
    best = search.candidates(machine, None)[0]
    if best.forecast.fits:
        yield f"a plan of {counted(len(best.layout.seats), 'rank')}"
    else:
        yield from (f"more ranks and {way}" for way in _more_devices(search, machine, best.lack))


def _more_devices(search: Search, machine: Machine, lack: int) -> Iterator[str]:
    if machine.shared_memory is not None:
        return
    have = [machine.devices[seat] for seat in machine.usable]
    largest = max(have, key=lambda device: device.memory)
    least = math.ceil(lack / (largest.memory - largest.reserve))
    if len(have) + least > _MOST_TRIED:
        yield f"more devices, but no fewer than {len(have) + least:,}"
        return
    for count in range(least, least + _FURTHER_COUNTS):
        larger = replace(machine, devices=(*have, *[largest] * count), use=())
        found = search.candidates(larger, len(larger.devices))
        if found and found[0].forecast.fits:
            yield f"more devices: {larger.describe(larger.usable)}"
            return
