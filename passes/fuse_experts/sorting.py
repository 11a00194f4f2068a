"""Takes away the sort around grouped matmuls, which a routed matmul has no need of.

A sort ties all tokens together, so that ranks could not share them out, and TensorRT sorts only a
few thousand.
"""

from __future__ import annotations

from functools import partial
from typing import Final

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...base.dtypes import Array
from ...dialects.tensor.grouped import RoutedMatMulOp
from ...dialects.tensor.routing import REGROUPINGS, distinct_choices, is_below, repeated
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import dims_of, known_dims, origin_of, producer
from ...ir.traits import Elementwise
from ...ir.types import dtype_of, stated_dims
from ...rewrite.passes import Session
from ..analysis.rows import copy_op, row_operands
from ..canonicalize import Canonicalize
from .numbers import computed, counts_up, small_array, uniform
from .scatters import Scatter, scatter_of
from .trial import attempt

_DEPTH: Final = 96


def remove_sorts(graph: GraphOp, session: Session) -> int:
    if not any(isinstance(op, RoutedMatMulOp) for op in graph.ops):
        return 0
    if any(map(_is_sort, graph.ops)):
        Canonicalize().run(graph, session)
    count, sort = 0, None
    for op in graph.ops:
        if _is_sort(op) and _permutation_undone_by(op.results[1]) is None:
            sort = op
        elif sort is not None and op.parent is not None:
            if op.kind == "Gather" and op.attr("axis") == 0:
                if _permutation_undone_by(op.operands[1]) is sort.results[1]:
                    count += attempt(op, partial(_unsorted, sort, op.operands[0]))
            elif (scatter := scatter_of(op)) is not None:
                count += attempt(op, partial(_scattered, sort, scatter))
    return count


def _is_sort(op: Op | None) -> bool:
    """Whether the op puts a whole vector in ascending order."""
    if op is None or op.kind != "TopK" or op.attr("largest") or not op.attr("sorted"):
        return False
    shape = stated_dims(op.operands[0])
    return len(shape) == 1 and dims_of(op.operands[1]) == shape


def _permutation_undone_by(inverse: SSAValue) -> SSAValue | None:
    op = producer(inverse := origin_of(inverse, "Cast"))
    if op is not None and _is_sort(op) and inverse is op.results[1]:
        order = origin_of(op.operands[0], "Cast")
    elif op and (scatter := scatter_of(op)) and not scatter.adds:
        rows = stated_dims(inverse)[0]
        if len(stated_dims(inverse)) != 1 or rows is None or not counts_up(scatter.updates, rows):
            return None
        order = scatter.rows
    else:
        return None
    sort = producer(order)
    is_whole = stated_dims(order) == stated_dims(inverse)
    return order if sort and _is_sort(sort) and order is sort.results[1] and is_whole else None


def _unsorted(sort: Op, value: SSAValue, b: Builder) -> SSAValue:
    rows = _Rows(sort, b)
    if known_dims(value)[0] != rows.count:
        raise Declined("does not have the sorted rows")
    result = rows.unsorted(value)
    if not rows.has_experts:
        raise Declined("this sort is not by expert")
    return result


def _scattered(sort: Op, scatter: Scatter, b: Builder) -> SSAValue:
    """The sorted rows are put back in their places, or added to those of their tokens."""
    copies = _copies(scatter.rows, sort.results[1])
    tokens, *rest = known_dims(scatter.data)
    if copies is None or tokens * copies != known_dims(sort.results[1])[0]:
        raise Declined("scatters by other indices")
    y = _unsorted(sort, scatter.updates, b)
    if scatter.adds:
        total = b.op("ReduceSum", b.reshape(y, [tokens, copies, *rest]), [1], keepdims=0)
        return scatter.added_to_data(b, total)
    if copies != 1:
        raise Declined("overwrites rows")
    return y


def _copies(indices: SSAValue, order: SSAValue) -> int | None:
    """The k for which `indices` is `order // k`."""
    if indices is order:
        return 1
    op = producer(indices, "Div")
    if op is None or (divisor := uniform(op.operands[1])) is None or divisor < 1:
        return None
    dividend = op.operands[0]
    floored = producer(dividend, "Sub")  # torch's floor division is `(a - a % k) / k`.
    if floored and (rest := producer(floored.operands[1], "Mod")):
        is_floor = rest.operands[0] is floored.operands[0] and uniform(rest.operands[1]) == divisor
        dividend = floored.operands[0] if is_floor else dividend
    return int(divisor) if dividend is order else None


class _Rows:
    """Builds values again with their rows as they were before the sort."""

    def __init__(self, sort: Op, b: Builder) -> None:
        self.b, self.keys, (self.sorted, self.order) = b, sort.operands[0], sort.results
        self.count = known_dims(self.keys)[0]
        self.made: dict[SSAValue, SSAValue] = {self.sorted: self.keys}
        self.has_experts = False

    def unsorted(self, value: SSAValue, depth: int = _DEPTH) -> SSAValue:
        if value is self.order:
            return self.b.range(0, self.count)
        if value not in self.made:
            if (op := producer(value)) is None or not depth:
                raise Declined("has rows that were not sorted")
            self.made.update(zip(op.results, self._copy(op, depth - 1), strict=True))
        return self.made[value]

    def _copy(self, op: Op, depth: int) -> list[SSAValue]:
        if op.kind == "Gather" and op.attr("axis") == 0:
            source, copies = op.operands[0], _copies(op.operands[1], self.order)
            if copies is not None and known_dims(source)[0] * copies == self.count:
                return [repeated(self.b, source, copies)]
        if (have := row_operands(op, self.count)) is None:
            raise Declined("mixes rows", op)
        if isinstance(op, RoutedMatMulOp):
            self.has_experts = True
            if op.experts not in self.made and self._are_runs(op.experts, known_dims(op.w)[0]):
                self.made[op.experts] = self.keys
        pairs = zip(op.inputs, have, strict=True)
        inputs = [self.unsorted(value, depth) if value and has else value for value, has in pairs]
        return list(copy_op(self.b, op, inputs))

    def _are_runs(self, experts: SSAValue, count: Dim) -> bool:
        """Whether `experts` is what `experts_of_runs` makes of the number of keys of each value."""
        total = producer(experts, "ReduceSum")
        test = total and producer(origin_of(total.operands[0], "Cast"), "GreaterOrEqual")
        if total is None or test is None or not isinstance(count, int):
            return False
        row, ends = test.operands
        running = producer(origin_of(ends, "Cast"), "CumSum")
        return (
            (stated_dims(row), stated_dims(ends)) == ((self.count, 1), (count,))
            and dims_of(total.input("axes")) == (1,)
            and counts_up(row, self.count)
            and is_below(self.keys, count)
            and running is not None
            and not (running.attr("exclusive") or running.attr("reverse"))
            and self._is_histogram(origin_of(running.operands[0], "Cast"), count)
        )

    def _are_keys(self, value: SSAValue) -> bool:
        kinds = (*REGROUPINGS, "Cast")
        is_exact = dtype_of(value).is_integer and dtype_of(value).bits >= 32
        return is_exact and origin_of(value, *kinds) in (self.sorted, origin_of(self.keys, *kinds))

    def _is_histogram(self, sizes: SSAValue, count: int) -> bool:
        op = producer(sizes)
        if op is not None and (scatter := scatter_of(op)) is not None:
            is_tally = uniform(scatter.data) == 0 and uniform(scatter.updates) == 1
            return scatter.adds and is_tally and self._are_keys(scatter.rows)
        if op is None or op.kind != "ReduceSum" or dims_of(op.input("axes")) != (0,):
            return False
        if (marks := producer(origin_of(op.operands[0], "Cast"), "ScatterElements")) is not None:
            return self._marks_choices(marks, count)
        if stated_dims(op.operands[0]) != (self.count, count):
            return False
        table = self._for_every_key(op.operands[0], count)
        return table is not None and np.array_equal(table, np.eye(count))

    def _marks_choices(self, scatter: Op, count: int) -> bool:
        """Whether the op gives `[tokens, experts]`, with 1 for the chosen ones and otherwise 0."""
        data, indices, updates = scatter.operands
        return (
            (uniform(data), uniform(updates)) == (0, 1)
            and scatter.attr("axis") in (1, -1)
            and scatter.attr("reduction") in ("none", "add")
            and stated_dims(data)[1:] == (count,)
            and origin_of(indices, *REGROUPINGS, "Cast") is not self.sorted
            and self._are_keys(indices)
            and stated_dims(indices)[1:] == (distinct_choices(indices, count),)
        )

    def _for_every_key(self, value: SSAValue, count: int) -> Array | None:
        """A row of `value` for each key that there can be, if the row depends on no more."""
        rest = tuple(size for size in stated_dims(value)[1:] if isinstance(size, int))
        if (op := producer(value)) is None or stated_dims(value) != (self.count, *rest):
            return None
        if self._are_keys(value):
            return np.arange(count, dtype=dtype_of(value).numpy).reshape(count, *rest)
        have = row_operands(op, self.count)
        if have is None or not (op.has_trait(Elementwise) or op.kind in (*REGROUPINGS, "OneHot")):
            return None
        pairs = [(each, has) for each, has in zip(op.inputs, have, strict=True) if each]
        found = (self._for_every_key(v, count) if has else small_array(v) for v, has in pairs)
        arrays = [array for array in found if array is not None]
        if len(arrays) != len(pairs):
            return None
        if op.kind == "OneHot":
            return arrays[2][(arrays[0][..., None] == np.arange(rest[-1])).astype(int)]
        return arrays[0].reshape(count, *rest) if op.kind in REGROUPINGS else computed(op, arrays)
