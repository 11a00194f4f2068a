"""The ways in which rows reach their experts' rank, and results come back. None drops a row."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from xdsl.ir import SSAValue

from ...base.dims import Dim, per_rank
from ...base.dtypes import DType
from ...dialects.collective.ops import AllGatherOp, AllReduceOp, AllToAllOp, ReduceScatterOp
from ...dialects.tensor.routing import REGROUPINGS, distinct_choices, tally
from ...ir.builder import Builder
from ...ir.edit import redirect
from ...ir.op import Op
from ...ir.query import known_dims, origin_of, producer, users
from ...ir.types import dtype_of, shape_of
from ..analysis.graph_facts import elements
from ..analysis.rows import copy_op, row_axes, row_operands, with_rows
from .blocks import ExpertBlock


@dataclass(frozen=True)
class Owners:
    """Rank r has the experts from `edges[r]` up to `edges[r + 1]`."""

    mesh_axis: str
    edges: tuple[int, ...]

    @property
    def counts(self) -> list[int]:
        return [stop - start for start, stop in pairwise(self.edges)]

    @property
    def start(self) -> Dim:
        return per_rank(self.mesh_axis, self.edges[:-1])

    @property
    def stop(self) -> Dim:
        return per_rank(self.mesh_axis, self.edges[1:])

    def rank_of(self, b: Builder, experts: SSAValue) -> SSAValue:
        """A row that has no expert goes to the first rank or the last, so that it counts once."""
        is_past = b.op("GreaterOrEqual", b.op("Unsqueeze", experts, [1]), list(self.edges[1:-1]))
        return b.op("ReduceSum", b.cast(is_past, DType.I64), [1], keepdims=0)


class Form:
    """The all-reduce form: every rank has all rows, and zeroes the results of others' experts."""

    name: ClassVar[str] = "an all-reduce"

    def __init__(self, block: ExpertBlock, owners: Owners, differing: set[SSAValue]) -> None:
        self.block, self.owners, self.differing = block, owners, differing
        self.over, self.ranks = owners.mesh_axis, len(owners.counts)
        self.rows: Dim = block.rows
        """How many rows a rank's experts are given."""
        self.experts = block.experts

    def begin(self, b: Builder) -> SSAValue:
        """The expert of each of those rows."""
        self.experts = b.cast(self.enter(b, self.block.experts), DType.I64)
        return self.experts

    def enter(self, b: Builder, value: SSAValue) -> SSAValue:
        """Those rows of a value from outside the block."""
        return value

    def leave(self, b: Builder, old: SSAValue, new: SSAValue) -> None:
        """Hand the readers of `old` what the ranks' values of `new` amount to."""
        total = b.op(AllReduceOp.name, self._own_rows(b, new), over=self.over)
        self._hand_over(old, b.reshape(total, known_dims(old)))

    def _own_rows(self, b: Builder, y: SSAValue) -> SSAValue:
        """Others' rows are selected away, since a NaN in them would survive a product with 0."""
        if producer(origin_of(y, *REGROUPINGS), "tensor.routed_matmul"):
            return y
        position = b.dims(per_rank(self.over, range(self.ranks)))
        is_own = b.op("Equal", self.owners.rank_of(b, self.experts), position)
        column = b.reshape(is_own, [self.rows, *[1] * (len(known_dims(y)) - 1)])
        return b.op("Where", column, y, b.like(0, y))

    def _hand_over(self, old: SSAValue, new: SSAValue) -> None:
        inside = self.block.ops if producer(old) in self.block.ops else ()
        redirect([use for use in old.uses if use.operation not in inside], new)


class GatherForm(Form):
    """Every rank gets all ranks' tokens, and a reduce-scatter returns the sums."""

    name = "an all-gather and a reduce-scatter"

    def __init__(self, block: ExpertBlock, owners: Owners, differing: set[SSAValue]) -> None:
        super().__init__(block, owners, differing)
        self.rows = block.rows * self.ranks

    def _of_all(self, value: SSAValue) -> tuple[Dim, ...]:
        first, *rest = known_dims(value)
        return (first * self.ranks, *rest)

    def enter(self, b: Builder, value: SSAValue) -> SSAValue:
        """A token is sent once, and repeated for its choices afterwards."""
        op = producer(origin_of(value, *REGROUPINGS), "Expand")
        if op is not None and row_operands(op, known_dims(op.results[0])[0]) == [True]:
            copies = b.expand(self.enter(b, op.operands[0]), self._of_all(op.results[0]))
            return b.reshape(copies, self._of_all(value))
        return b.op(AllGatherOp.name, value, over=self.over, axis=0)

    def leave(self, b: Builder, old: SSAValue, new: SSAValue) -> None:
        """A token's results are weighted and summed first, where that leaves less to send."""
        y, path = b.reshape(self._own_rows(b, new), self._of_all(old)), [old]
        while (op := self._linear_reader(path[-1])) is not None:
            path.append(op.results[0])
        for value, result in pairwise(path[: path.index(min(path, key=elements)) + 1]):
            [op] = users(value)
            b, old = Builder(op), result
            have = row_operands(op, known_dims(value)[0]) or [False] * len(op.inputs)
            inputs = [
                y if each is value else self.enter(b, each) if each and has else each
                for each, has in zip(op.inputs, have, strict=True)
            ]
            [y] = copy_op(b, op, inputs, [self._of_all(result)])
        self.differing.add(y := b.op(ReduceScatterOp.name, y, over=self.over, axis=0))
        self._hand_over(old, y)

    def _linear_reader(self, value: SSAValue) -> Op | None:
        """The one op that reads `value`, if it can do so for all ranks' tokens before the sum."""
        [op, *_] = users(value) or [None]
        if op is None or not value.has_one_use() or op.parent is not self.block.matmuls[0].parent:
            return None
        if op.kind not in (*REGROUPINGS, "Cast", "Mul", "ReduceSum", "MatMul", "Einsum"):
            return None
        dtype, first = dtype_of(op.results[0]), known_dims(value)[0]
        if not dtype.is_float or dtype.bits < dtype_of(value).bits:
            return None
        if op.kind in REGROUPINGS:
            shape = shape_of(op.results[0])
            return op if shape and None not in shape else None
        if row_axes(op.results[0], first) != 1 or (have := row_operands(op, first)) is None:
            return None
        others = (each for each, has in zip(op.inputs, have, strict=True) if not has)
        return op if self.differing.isdisjoint(others) else None


class AllToAllForm(Form):
    """Each row goes to its expert's rank only. Parts must be equal, so each is padded to the most
    that the routing could ever send.
    """

    name = "two all-to-alls"

    def __init__(self, block: ExpertBlock, owners: Owners, differing: set[SSAValue]) -> None:
        super().__init__(block, owners, differing)
        choices = distinct_choices(block.experts, block.count) or 1
        self.capacity = block.rows // choices * min(choices, max(owners.counts))
        self.rows = self.capacity * self.ranks
        self.slots = self.sources = block.experts

    def begin(self, b: Builder) -> SSAValue:
        experts, count = b.cast(self.block.experts, DType.I64), self.block.rows
        rank = self.owners.rank_of(b, experts)
        _, ahead = tally(b, rank, self.ranks)
        self.slots = b.op("Add", b.op("Mul", rank, b.dims(self.capacity)), ahead)
        first, nobody = (b.expand(b.dims(fill), [self.rows]) for fill in (0, -1))
        self.sources = b.op("ScatterElements", first, self.slots, b.range(0, count))
        return self._exchanged(b, b.op("ScatterElements", nobody, self.slots, experts))

    def _exchanged(self, b: Builder, value: SSAValue) -> SSAValue:
        return b.op(AllToAllOp.name, value, over=self.over, split_axis=0, concat_axis=0)

    def enter(self, b: Builder, value: SSAValue) -> SSAValue:
        rows = b.reshape(value, with_rows(value, self.block.rows, self.block.rows))
        return self._exchanged(b, b.op("Gather", rows, self.sources))

    def leave(self, b: Builder, old: SSAValue, new: SSAValue) -> None:
        y = b.reshape(b.op("Gather", self._exchanged(b, new), self.slots), known_dims(old))
        self.differing.add(y)
        self._hand_over(old, y)
