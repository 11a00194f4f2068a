"""The warning that a rank holds well over its share of the weights, and which weights do it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Final

from ...base.amounts import format_bytes
from ...base.weights import Weight
from ...ir.core_ops import ConstantOp
from ...ir.graph import GraphOp, walk
from ...ir.names import name_of
from ..analysis.cuts import Cuts, largest_part
from ..sharding.stage import cuts_of

_WELL_OVER: Final = 1.25
_MOST_NAMED: Final = 4


def imbalance(graph: GraphOp, ranks: int, reasons: Mapping[Weight, str]) -> str | None:
    """The warning's text, for a graph whose types have shardings. Alike weights share a line."""
    constants = (op for op in walk(graph.block) if isinstance(op, ConstantOp))
    held = {(op.weight, cuts_of(op.y)): name_of(op.y) or op.label for op in constants}
    total = sum(weight.nbytes for weight in {weight for weight, _ in held})
    heaviest = sum(weight.nbytes * _part(cuts) for weight, cuts in held)
    if heaviest <= _WELL_OVER * total / ranks:
        return None
    groups: dict[tuple[int, float, str], list[str]] = defaultdict(list)
    for (weight, cuts), name in held.items():
        part = _part(cuts)
        if cuts:
            reason = f"a rank holds {part:.0%}, since no head, group or block is cut"
        else:
            reason = f"whole: {reasons.get(weight, 'no divided op reads it')}"
        groups[weight.nbytes, part, reason].append(name)
    excess = {key: len(names) * key[0] * (key[1] - 1 / ranks) for key, names in groups.items()}
    lines = [
        f"the heaviest rank holds {heaviest / total:.0%} of the weights, "
        f"where its share is {1 / ranks:.0%}; most of the excess is in:"
    ]
    for key in sorted(groups, key=excess.__getitem__, reverse=True)[:_MOST_NAMED]:
        if excess[key] > 0:
            (size, _, reason), (first, *alike) = key, groups[key]
            more = f" and {len(alike)} like it" if alike else ""
            lines.append(f"{first}{more} ({format_bytes(size * len(groups[key]))}), {reason}")
    return "\n  ".join(lines)


def _part(cuts: Cuts) -> float:
    return math.prod(largest_part(cut) for _, cut in cuts)
