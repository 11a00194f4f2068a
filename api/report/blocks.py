"""The model by block, coloured by how each is divided."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from .html import Html, join, legend, table, tag

_KINDS: Final = {
    "block": "weights divided",
    "vocabulary": "divided by vocabulary",
    "sequence": "sequence divided",
    "whole": "whole on every rank",
}


@dataclass(frozen=True)
class _Block:
    name: str
    kind: str
    matmuls: Sequence[str]
    note: str


def _blocks(facts: Mapping[str, Any], matmuls: Sequence[str]) -> list[_Block]:
    tp, by_sequence = facts.get("tp-shard"), set(facts.get("cp-shard", {}).get("divided", ()))
    entries: list[dict[str, Any]] = [*tp["blocks"], *tp["whole"]] if tp else []
    entries.sort(key=lambda entry: entry["position"])
    if not tp:
        reason = "it has no part of the sequence" if "cp-shard" in facts else "no sharding pass ran"
        entries = [{"name": name, "matmuls": [name], "reason": reason} for name in matmuls]
    blocks: list[_Block] = []
    for entry in entries:
        kind = {"whole": "whole", "block": "block"}.get(entry.get("kind", "whole"), "vocabulary")
        notes: list[str] = [entry.get("description") or entry["reason"]]
        if not by_sequence.isdisjoint(entry["matmuls"]):
            kind = "sequence" if kind == "whole" else kind
            notes = [*notes[: bool(tp)], "works on a part of the sequence"]
        blocks.append(_Block(entry["name"], kind, entry["matmuls"], "; ".join(notes)))
    return blocks


def blocks_section(facts: Mapping[str, Any], matmuls: Sequence[str]) -> Html:
    blocks = _blocks(facts, matmuls)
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
        [
            tag("h2", "Blocks"),
            legend((kind, text) for kind, text in _KINDS.items() if kind in used),
            tag("div", *tiles, kind="tiles"),
            table(["Block", "How it is divided, or why not", "Matmuls"], rows),
        ]
    )
