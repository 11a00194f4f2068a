"""What the ops between the two matrix products amount to: a scale, a soft cap and masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

from xdsl.ir import SSAValue

from ...base import dims
from ...base.dtypes import DType
from ...ir.declined import Declined
from ...ir.graph import ReturnOp
from ...ir.op import Op
from ...ir.query import known_dims, producer, users
from ...ir.types import dtype_of
from ...rewrite.rules.builtins import dim
from .layout import Dims
from .numbers import VIEWS, number

_ATTENTION_TYPES: Final = (DType.F16, DType.BF16, DType.F32, DType.F64)
_SIDE_READERS: Final = ("IsNaN", "ReduceMax")


@dataclass(frozen=True)
class ScoreStep:
    """An op that takes the scores and gives them back changed."""

    op: Op
    scores: SSAValue
    rows: Dims
    """What its operands broadcast against, less the axis of the keys."""

    @property
    def other(self) -> SSAValue:
        """The factor, bias or fill value."""
        first, second = self.op.operands[-2:]
        return second if first is self.scores else first


@dataclass
class Scores:
    """`softmax(masks(softcap(scale * row_factors * q k^T)))`."""

    rows: Dims
    """The shape of the scores, less the axis of the keys, at the first product."""
    result_rows: Dims
    """The same at the second product."""
    softmax_dtype: DType
    scale: float
    softcap: float | None = None
    row_factors: list[ScoreStep] = field(default_factory=list[ScoreStep])
    """Factors that differ by head or query, or are not constant. They move onto the queries."""
    masks: list[ScoreStep] = field(default_factory=list[ScoreStep])
    """Biases, selections, and any scaling after the first of those."""
    nan_guard: bool = False
    dtype: DType = DType.UNKNOWN
    """The element type in which Attention is to work."""

    @classmethod
    def read(cls, qk: SSAValue, logits: SSAValue, p: SSAValue, y: SSAValue, scale: float) -> Scores:
        """Follow the product `qk` to the `logits`, their softmax `p` and the result `y`."""
        steps, rows = _steps(qk, y)
        scores = cls(rows, known_dims(y)[:-1], dtype_of(p), scale)
        inputs = [step.scores for step in steps] + [steps[-1].op.results[0]]
        for step in steps[: inputs.index(logits)]:
            scores._add(step)
        scores.nan_guard = any(step.op.kind == "Where" for step in steps[inputs.index(p) :])
        if scores.softcap is not None:
            scores.scale *= scores.softcap
        for amount in (scores.scale, 1 if scores.softcap is None else scores.softcap):
            if not 1e-30 < amount < 1e30:
                raise Declined(f"Attention cannot scale the scores by {amount:g}")
        scores.dtype = scores._working_type(inputs, qk, y)
        return scores

    def _add(self, step: ScoreStep) -> None:
        kind = step.op.kind
        if kind == "Tanh":
            self.softcap = 1.0
        elif kind in ("Mul", "Div"):
            self._multiply(step)
        elif kind == "Cast":
            if self.masks and not _holds(dtype_of(step.op.results[0]), dtype_of(step.scores)):
                raise Declined("the masked scores are cast to a type that cannot hold them")
        elif kind not in VIEWS:
            self.masks.append(step)

    def _multiply(self, step: ScoreStep) -> None:
        factor = factor_of(step.op, step.other)
        if factor is None and (self.masks or self.softcap is not None):
            raise Declined("a factor that follows a mask or a soft cap is not a constant")
        if factor is None:
            self.row_factors.append(step)
        elif self.softcap is None:
            self.scale *= factor
        else:
            self.softcap *= factor
        if self.masks:
            self.masks.append(step)

    def _working_type(self, stages: Sequence[SSAValue], qk: SSAValue, y: SSAValue) -> DType:
        """The widest type of the products and masks.

        A mask must keep its type: that decides what is left of the scores in a masked row.
        """
        for dtype in map(dtype_of, (*stages, y)):
            if dtype not in _ATTENTION_TYPES:
                raise Declined(f"Attention does not compute in {dtype}")
        masks = {dtype_of(step.scores) for step in self.masks}
        others = {dtype_of(qk), dtype_of(y), *(dtype_of(s.scores) for s in self.row_factors)}
        widest = max(masks | others, key=lambda dtype: dtype.bits)
        if masks - {widest} or not all(_holds(widest, dtype) for dtype in others):
            mixed = " and ".join(sorted(map(str, masks | others)))
            raise Declined(f"its products and masks mix {mixed} in a way that Attention cannot")
        return widest


def factor_of(op: Op, constant: SSAValue) -> float | None:
    """What a Mul or a Div by `constant` multiplies by, if that is one number."""
    amount = number(constant)
    if amount is None or op.kind == "Mul":
        return amount
    return 1 / amount if amount else math.inf


def _holds(wide: DType, narrow: DType) -> bool:
    return wide == narrow or wide.bits > narrow.bits


def _steps(qk: SSAValue, y: SSAValue) -> tuple[list[ScoreStep], Dims]:
    """The ops between the products, and the rows of the scores at the first."""
    chain: list[tuple[Op, SSAValue]] = []
    value = qk
    while (op := _next(value)) is not producer(y):
        chain.append((op, value))
        value = op.results[0]
    rows, steps = known_dims(y)[:-1], list[ScoreStep]()
    for op, value in reversed(chain):
        steps.append(ScoreStep(op, value, rows))
        if op.kind in VIEWS:
            before, after = known_dims(value), known_dims(op.results[0])
            if after[:-1] != rows or before[-1:] != after[-1:]:
                raise Declined(f"{op.label} reshapes the scores across their rows")
            rows = before[:-1]
    keys = dim(qk, -1)
    if any(dims.differ(keys, known_dims(value)[-1]) for _, value in chain):
        raise Declined("the scores are broadcast along the keys")
    return steps[::-1], rows


def _next(value: SSAValue) -> Op:
    """The one op that carries the scores on. A NaN test or a maximum may feed it too."""
    readers = users(value)
    main = [
        op
        for op in readers
        if op.kind not in _SIDE_READERS or not set(users(op.results[0])) <= set(readers)
    ]
    if any(isinstance(op, ReturnOp) for op in main):
        raise Declined("its scores or weights are also an output")
    if len(main) != 1:
        names = " and ".join(sorted(op.label for op in main))
        raise Declined(f"its scores or weights have several readers: {names}")
    if sum(operand is value for operand in main[0].operands) != 1:
        raise Declined(f"{main[0].label} reads the scores twice")
    return main[0]
