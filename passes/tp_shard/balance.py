"""The warning that a rank holds well over its share of the weights, and which weights do it."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Final

from ...base.amounts import format_bytes
from ...base.weights import Weight
from ...ir.core_ops import ConstantOp
from ...ir.graph import GraphOp, walk
from ...ir.names import name_of
from ...ir.per_rank import for_rank
from ..analysis.cuts import Cuts, largest_part
from ..sharding.differences import differs_over
from ..sharding.stage import cuts_of

_WELL_OVER: Final = 1.25
_MOST_NAMED: Final = 4


def gist(reason: str) -> str:
    """What equal layers' reasons have in common: all but the numbers in the names of their ops."""
    return re.sub(r"[\d_]", "", reason)


def imbalance(graph: GraphOp, mesh_axis: str, reasons: Mapping[Weight, str]) -> str | None:
    """The warning's text, for a graph whose types have shardings. Alike weights share a line."""
    ranks = graph.axes[mesh_axis]
    constants = (op for op in walk(graph.block) if isinstance(op, ConstantOp))
    held = {(op.weight, cuts_of(op.y)): name_of(op.y) or op.label for op in constants}
    placed = {weight for weight, _ in held if differs_over(weight, mesh_axis)}
    held = {key: name for key, name in held.items() if key[0] not in placed}
    experts = [sum(for_rank(w, {mesh_axis: r}).nbytes for w in placed) for r in range(ranks)]
    total = sum(weight.nbytes for weight in {weight for weight, _ in held}) + sum(experts)
    heaviest = sum(weight.nbytes * _part(cuts) for weight, cuts in held) + max(experts)
    if heaviest <= _WELL_OVER * total / ranks:
        return None
    groups: dict[tuple[int, float, str], list[tuple[str, str]]] = defaultdict(list)
    for (weight, cuts), name in held.items():
        part = _part(cuts)
        if cuts:
            reason = f"a rank holds {part:.0%}, since no head, group or block is cut"
        else:
            reason = f"whole: {reasons.get(weight, 'no divided op reads it')}"
        groups[weight.nbytes, part, gist(reason)].append((name, reason))
    excess = {key: len(names) * key[0] * (key[1] - 1 / ranks) for key, names in groups.items()}
    lines = [
        f"the heaviest rank holds {heaviest / total:.0%} of the weights, "
        f"where its share is {1 / ranks:.0%}; most of the excess is in:"
    ]
    if max(experts) > _WELL_OVER * sum(experts) / ranks:
        part = max(experts) / sum(experts)
        lines.append(
            f"the experts ({format_bytes(sum(experts))}), of which a rank holds {part:.0%}"
        )
    for key in sorted(groups, key=excess.__getitem__, reverse=True)[:_MOST_NAMED]:
        if excess[key] > 0:
            size, ((first, reason), *alike) = key[0], groups[key]
            more = f" and {len(alike)} like it" if alike else ""
            lines.append(f"{first}{more} ({format_bytes(size * len(groups[key]))}), {reason}")
    return "\n  ".join(lines)


def _part(cuts: Cuts) -> float:
    return math.prod(largest_part(cut) for _, cut in cuts)
