"""Says what `tp-shard` divides, and why it leaves the rest whole."""

from __future__ import annotations

from typing import Any

from ...base.dims import on_rank
from ...base.wording import counted
from ...ir.factors import Role, factors_of
from ...ir.graph import walk
from ...ir.op import Op
from ...ir.types import shape_of
from ...rewrite.passes import Session
from ..analysis.graph_facts import GraphFacts
from ..sharding.annotations import annotation_of
from ..sharding.pipeline import Seeds
from .region import Region, matmuls_behind


def _parts(region: Region) -> list[str]:
    """How much of the seed's divided dim each rank has."""
    facts, cut = region.facts, next(need for need in region.seed.needs if need)[0][1]
    size = cut.local_size(facts.mesh_axis)
    return [str(on_rank(size, {facts.mesh_axis: r})) for r in range(facts.ranks)]


def _description(region: Region) -> str:
    parts = _parts(region)
    sizes = f"parts of {parts[0] if len(set(parts)) == 1 else ', '.join(parts)}"
    if region.kind != "block":
        return f"by vocabulary, in {sizes}"
    columns, rows = len(region.columns), len(region.matmuls) - len(region.columns)
    statistics = any(
        not d.factors.is_matmul and not d.roles <= {Role.PARALLEL, Role.POSITIONAL}
        for d in region.anchors
    )
    extra = ", with a statistic reduced over the ranks" if statistics else ""
    return f"of {columns} column-parallel + {rows} row-parallel matmuls, in {sizes}{extra}"


def summarise(facts: GraphFacts, regions: list[Region]) -> Seeds:
    alike: dict[tuple[str, str], list[str]] = {}
    blocks: list[dict[str, Any]] = []
    for region in regions:
        name, description = region.seed.op.label, _description(region)
        noun = "output head" if region.kind == "head" else region.kind
        alike.setdefault((noun, description), []).append(name)
        blocks.append(
            {
                "name": name,
                "kind": region.kind,
                "description": f"{noun} {description}",
                "position": facts.order[region.seed.op],
                "parts": _parts(region),
                "columns": [op.label for op in region.columns],
                "matmuls": [op.label for op in region.matmuls],
            }
        )
    lines = [
        f"{counted(len(names), noun)} {text}: {' ... '.join([names[0], *names[1:][-1:]])}"
        for (noun, text), names in alike.items()
    ]
    return Seeds(lines, {"blocks": blocks})


def explain(
    facts: GraphFacts, regions: list[Region], reasons: dict[Op, str], session: Session
) -> list[dict[str, Any]]:
    """Give one remark for each block that stays whole, and return the same as data."""
    settled = {op for region in regions for op in region.matmuls}
    for op in facts.weight_index:
        note = annotation_of(facts.weight(op), facts.mesh_axis)
        if note is not None and note.attrs.keys() != {"over"}:
            settled.add(op)
    blocks: list[tuple[Op, list[Op], str]] = []
    for region in regions:
        left = [op for op in matmuls_behind(facts, region.seed.op) if op not in settled]
        if left and region.stops and region.kind == "block":
            blocks.append((left[0], left, "; ".join(map(str, region.stops[:2]))))
            settled.update(left)
    for op in reversed(facts.weight_index):
        if op not in settled:
            members = [*(m for m in matmuls_behind(facts, op) if m not in settled), op]
            narrow = "its contraction is too narrow to repay an all-reduce"
            blocks.append((op, members, reasons.get(op, narrow)))
            settled.update(members)
    for op in facts.ops:
        inner = (each for region in op.regions for each in walk(region.block))
        if any((factors := factors_of(each)) and factors.is_matmul for each in inner):
            blocks.append((op, [op], f"the matmuls inside {op.kind} cannot be divided"))
        elif facts.factors(op) is None and any(
            v in facts.static and len(shape_of(v) or ()) > 1 for v in op.operands
        ):
            blocks.append((op, [op], f"{op.kind} has a weight but no rule for dividing it"))
    convolutions = [op for op in facts.ops if op.kind == "Conv"]
    if convolutions and not regions:
        blocks.append((convolutions[0], convolutions[:1], "no convolution is divided"))
    found: list[dict[str, Any]] = []
    for op, members, reason in sorted(blocks, key=lambda block: facts.order[block[0]]):
        others = [member.label for member in members if member is not op]
        company = f" (with {', '.join(others)})" if others else ""
        session.remark(op, f"stays replicated{company}: {reason}")
        names = [member.label for member in members]
        found.append(
            {"name": op.label, "position": facts.order[op], "matmuls": names, "reason": reason}
        )
    return found
