"""The model by block, coloured by how each is divided."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from ...passes.cp_shard.strategies import SequenceReport
from ...passes.tp_shard.report import BlockNote, BlocksReport
from ...rewrite.passes import Session
from .html import Html, join, legend, table, tag

_KINDS: Final = {
    "block": "weights divided",
    "vocabulary": "divided by vocabulary",
    "sequence": "sequence divided",
    "whole": "whole on every rank",
}


def _blocks(session: Session, matmuls: Sequence[str]) -> list[BlockNote]:
    tp, cp = session.results_of(BlocksReport), session.results_of(SequenceReport)
    reason = "it has no part of the sequence" if cp else "no sharding pass ran"
    blocks = tp[-1].blocks[:] if tp else [BlockNote(n, "whole", [n], reason) for n in matmuls]
    for index, block in enumerate(blocks):
        if cp and not cp[-1].matmuls.isdisjoint(block.matmuls):
            kind = "sequence" if block.kind == "whole" else block.kind
            note = (f"{block.note}; " if tp else "") + "works on a part of the sequence"
            blocks[index] = BlockNote(block.name, kind, block.matmuls, note)
    return blocks


def blocks_section(session: Session, matmuls: Sequence[str]) -> Html:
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
        [
            tag("h2", "Blocks"),
            legend((kind, text) for kind, text in _KINDS.items() if kind in used),
            tag("div", *tiles, kind="tiles"),
            table(["Block", "How it is divided, or why not", "Matmuls"], rows),
        ]
    )
