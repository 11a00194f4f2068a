"""The `fuse-attention` pass."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Final

from ...ir.edit import merge_duplicates, remove_dead
from ...ir.graph import GraphOp, ops_of
from ...ir.lookup import op_class
from ...ir.op import Op
from ...ir.query import producer, users
from ...rewrite.passes import Pass, Session
from ...rewrite.rules import RuleLog, RuleSet
from ..canonicalize import Canonicalize
from .functions import RULES, is_projection

FUSION: Final = "fuse_attention"
_PRODUCTS: Final = ("MatMul", "Einsum", "MatMulInteger", "QLinearMatMul")
_MAX_DISTANCE: Final = 10


@dataclass(frozen=True)
class FuseAttention(Pass):
    """Turns MatMul, Softmax, MatMul, with their scales, masks and soft cap, into Attention.

    It takes MatMul and Einsum in any layout, any sequence of masks, and a guard against NaN. Masks
    stay explicit, with a row for each query, as onnxruntime needs. A query that sees no key, as
    under left padding, keeps the source's result.

    It declines, with a remark:

    - Scores or weights that other ops read, and operands of unknown rank.
    - Any other op between the products, such as a 0/1 mask, a sink column or quantization.
    - A scale that is not positive, and a fill above -5000, which would not hide a key.
    - A small fill, such as -1e4, together with a bias, since padded rows would change.
    - Masked scores that are cast to a narrower type, and masks of several types.

    Scores are assumed finite, so a guard no longer hides a NaN in q or k. For TensorRT, a query
    that sees no key gives zeros even where v holds NaN. onnxruntime's Attention refuses an empty
    batch, zero queries and zero keys, though it takes an empty past.
    """

    name = "fuse-attention"

    def run(self, graph: GraphOp, session: Session) -> None:
        Canonicalize().run(graph, session)
        before = session.rules.fired[FUSION]
        if RULES.apply(graph, session.rules):
            merge_duplicates(graph.block)
            remove_dead(graph)
        if fused := session.rules.fired[FUSION] - before:
            session.summaries.append(f"{self.name}: {fused} fused")
        remark_on_unfused(graph, session)


def refusals(rules: RuleSet, name: str, graph: GraphOp, session: Session) -> dict[Op, str]:
    """Where a rule, already applied in full, matches and then declines, and for what reason."""
    others = frozenset(rules.names) - {name}
    log = RuleLog(disabled=session.rules.disabled | others, explained=frozenset({name}))
    log.counter = session.rules.counter
    rules.apply(graph, log)
    whole = next(rule.text.place for rule in rules.rules if rule.name == name)
    return {op: m.reason for op, m in log.misses.get(name, {}).items() if m.part == whole}


def remark_on_unfused(graph: GraphOp, session: Session) -> None:
    """Say why something that looks like attention was not fused."""
    left: list[tuple[Op, list[Op], list[Op]]] = []
    for op in ops_of(graph, op_class("Softmax")):
        before = _path_to_product(op, lambda at: filter(None, map(producer, at.operands)))
        after = _path_to_product(op, lambda at: (u for r in at.results for u in users(r)))
        if before and after and not is_projection(before[-1].operands[-1]):
            left.append((op, before, after))
    if not left or FUSION in session.rules.disabled:
        return
    reasons = refusals(RULES, FUSION, graph, session)
    said = {(earlier.place, earlier.message) for earlier in session.diagnostics}
    for softmax, before, after in left:
        chain = ", ".join(op.kind for op in (*reversed(before), softmax, *after))
        fallback = f"Attention has no form for {chain} as they are used here"
        message = f"attention stays unfused: {reasons.get(after[-1], fallback)}"
        if (softmax.place, message) not in said:  # Other passes run this one to prepare.
            session.remark(softmax, message)


def _path_to_product(start: Op, neighbours: Callable[[Op], Iterable[Op]]) -> list[Op]:
    """The ops on the shortest way from `start` to a matrix product, that included."""
    paths: dict[Op, list[Op]] = {start: []}
    waiting = deque(paths)
    while waiting and len(paths[op := waiting.popleft()]) < _MAX_DISTANCE:
        for neighbour in neighbours(op):
            if neighbour.kind in _PRODUCTS:
                return [*paths[op], neighbour]
            if neighbour not in paths:
                paths[neighbour] = [*paths[op], neighbour]
                waiting.append(neighbour)
    return []
