"""Rows for attention and rotary embeddings."""

from __future__ import annotations

from ....base import dims
from ....base.dims import Dim, Shape
from ....ir.factors import (
    Axis,
    Factor,
    FactorMap,
    NoFactorsError,
    Role,
    aligned,
    broadcast_operand,
    factors_for,
    fresh,
    ranked,
    unify,
)
from ....ir.op import Op
from ..standard import AttentionOp


def quotient(a: Dim | None, b: Dim | None) -> Dim:
    """`a / b`, for a row that cannot go on unless it is exact."""
    exact = None if a is None or b is None else dims.exact_div(a, b)
    if exact is None:
        raise NoFactorsError
    return exact


def joined_length(past: Dim | None, new: Dim | None) -> Dim | None:
    return None if past is None or new is None else past + new


def has_positions(op: Op) -> bool:
    """Whether an Attention op masks by the positions of its queries."""
    windows = (op.attr("left_window_size", -1), op.attr("right_window_size", -1))
    return bool(op.attr("is_causal")) or windows != (-1, -1)


def _heads(op: Op, shape: Shape, attribute: str) -> tuple[Dim | None, Dim | None, Dim | None]:
    """The number of heads, the length and the head size."""
    if len(shape) == 4:
        return shape[1], shape[2], shape[3]
    if len(shape) != 3 or not op.attr(attribute):
        raise op.error(f"needs operands of rank 4, or of rank 3 with {attribute}")
    return op.attr(attribute), shape[1], quotient(shape[2], op.attr(attribute))


@factors_for("Attention")
def _attention(op: Op) -> FactorMap:
    assert isinstance(op, AttentionOp)
    q, k, v = map(ranked, (op.query, op.key, op.value))
    q_heads, q_length, head_size = _heads(op, q, "q_num_heads")
    kv_heads, new_length, _ = _heads(op, k, "kv_num_heads")
    batch, kv, group = fresh([unify(op, q[0], k[0]), kv_heads, quotient(q_heads, kv_heads)])
    rows = Factor(q_length, Role.POSITIONAL if has_positions(op) else Role.PARALLEL)
    if has_positions(op) and (op.key_lengths is not None or len(op.results) > 3):
        rows.role = Role.WHOLE
    past_length = 0 if op.past_key is None else (ranked(op.past_key)[2:3] or (None,))[0]
    total_length = joined_length(past_length, new_length)
    new, past, total, depth, value_depth = fresh(
        [new_length, past_length, total_length, head_size, _heads(op, v, "kv_num_heads")[2]],
        Role.WHOLE,
    )

    def arranged(rank: int, heads: tuple[Factor, ...], length: Factor, size: Factor) -> list[Axis]:
        return [batch, heads, length, size] if rank == 4 else [batch, length, (*heads, size)]

    scores: list[Axis] = [batch, (kv, group), rows, total]
    mask = broadcast_operand(op.mask, scores)
    if mask and rows.role is Role.POSITIONAL and dims.differ(ranked(op.mask)[-1], total_length):
        rows.role = Role.WHOLE  # A short mask is padded by the op, and cannot be combined.
    counts = {"q_num_heads": (kv, group), "kv_num_heads": (kv,)}
    return FactorMap(
        [
            arranged(len(q), (kv, group), rows, depth),
            arranged(len(k), (kv,), new, depth),
            arranged(len(v), (kv,), new, value_depth),
            mask,
            [batch, kv, past, depth],
            [batch, kv, past, value_depth],
            [batch],
        ],
        [
            arranged(len(q), (kv, group), rows, value_depth),
            [batch, kv, total, depth],
            [batch, kv, total, value_depth],
            scores,
        ],
        counts={name: heads for name, heads in counts.items() if name in op.attributes},
    )


@factors_for("RotaryEmbedding")
def _rotary_embedding(op: Op) -> FactorMap:
    shape = ranked(op.operands[0])
    count, length, head_size = _heads(op, shape, "num_heads")
    batch, heads, rows = fresh([shape[0], count, length])
    size = Factor(head_size, Role.WHOLE)
    x: list[Axis] = [batch, heads, rows, size] if len(shape) == 4 else [batch, rows, (heads, size)]
    counts = {"num_heads": heads} if op.attr("num_heads") else {}
    if (positions := broadcast_operand(op.input("position_ids"), [batch, rows])) is not None:
        return FactorMap([x, None, None, positions], [x], counts=counts)
    angles = Factor(None, Role.WHOLE)
    tables = [[*aligned(ranked(table)[:-1], [batch, rows]), angles] for table in op.operands[1:3]]
    return FactorMap([x, *tables], [x], counts=counts)
