"""The `lower-experts` pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from xdsl.ir import Block, Region, SSAValue

from ..base.dims import Dim, estimate, minimum
from ..base.dtypes import DType
from ..dialects.tensor.factors.layout import permutation
from ..dialects.tensor.grouped import RoutedMatMulOp
from ..dialects.tensor.routing import from_grouped_matmul, tally
from ..dialects.tensor.stacking import dequantize_of, unstack
from ..ir.builder import Builder
from ..ir.declined import Declined
from ..ir.edit import replace
from ..ir.graph import GraphOp, ReturnOp, named_block, ops_of, walk
from ..ir.query import known_dims, known_shape, producer, weight_of
from ..ir.types import TensorType, container, dtype_of, tensor, type_of
from ..rewrite.passes import Pass, Session
from .fused import was_matmul_nbits
from .targets import TargetOption


@dataclass(frozen=True)
class LowerExperts(Pass):
    """Lowers `tensor.routed_matmul`: rows are sorted by expert, and each expert takes only its own.

    That is a Split with run-time sizes and a matmul for each expert. For onnxruntime, an If or a
    Loop keeps idle experts from being dequantized or cast.

    target: `onnx` also skips the casting or dequantizing of the experts that have no rows.
    """

    name = "lower-experts"
    lowers = True

    target: TargetOption = "onnx"

    def run(self, graph: GraphOp, session: Session) -> None:
        for op in [op for op in walk(graph.block) if op.kind == "GroupedMatMul"]:
            with suppress(Declined):  # Some dim is unknown.
                replace(op, [from_grouped_matmul(op, Builder(op))])
        routes: dict[object, _Routes] = {}
        for op in ops_of(graph, RoutedMatMulOp):
            b, count = Builder(op), known_dims(op.w)[0]
            if (key := (op.experts, count, op.parent)) not in routes:
                routes[key] = _Routes(b, op.experts, count)
            replace(op, [self._lower(b, op, routes[key])])

    def _lower(self, b: Builder, op: RoutedMatMulOp, routes: _Routes) -> SSAValue:
        x, stack = b.op("Gather", op.x, routes.order, axis=0), _Stack(op.w)
        nothing = b.expand(b.like(0, x), [1, stack.columns])
        if self.target == "tensorrt" or stack.is_ready:
            y = _one_by_one(b, x, routes, nothing, stack.product)
        elif dequantize_of(op.w) is not None:  # No Gather takes the narrowest types.
            y = _one_by_one(b, x, routes, nothing, stack.product_unless_idle)
        else:
            y = _in_a_loop(b, x, routes, nothing, stack)
        return b.create("Gather", [y, routes.places], {"axis": 0}, [type_of(op.y)]).results[0]


class _Routes:
    """A counting sort of the rows, since TensorRT's TopK sorts only a few thousand.

    Group 0 holds the rows that have no expert, and group e + 1 those of expert e.
    """

    def __init__(self, b: Builder, experts: SSAValue, count: Dim) -> None:
        experts, zero, one = b.cast(experts, DType.I64), b.dims(0), b.dims(1)
        is_here = b.op("Less", experts, b.dims(count))
        group = b.op("Where", is_here, b.op("Max", b.op("Add", experts, one), zero), zero)
        self.slots = estimate(count)
        """The number of experts on the rank that has most."""
        self.sizes, ahead = tally(b, group, self.slots + 1)
        self.starts = b.op("CumSum", self.sizes, zero, exclusive=1)
        place = b.op("Add", b.op("Gather", self.starts, group), ahead)
        rows = b.op("Squeeze", b.op("Shape", experts), [0])
        numbers = b.create("Range", [zero, rows, one], results=[type_of(experts)]).results[0]
        self.order = b.op("ScatterElements", numbers, place, numbers)
        """The row that each position holds after the sort."""
        skipped = b.op("Sub", b.op("Gather", self.sizes, zero), one)
        self.places = b.op("Max", b.op("Sub", place, skipped), zero)
        """Each row's position among the results, which begin with one row of zeros."""


class _Stack:
    """The experts' matrices. Those that are stored transposed are left so."""

    def __init__(self, w: SSAValue) -> None:
        self.count, _, self.columns = known_dims(w)
        turn = producer(w, "Transpose")
        is_turned = turn is not None and permutation(turn) == (0, 2, 1) and not dequantize_of(w)
        self.value, self.is_turned = turn.operands[0] if turn and is_turned else w, is_turned

    @property
    def is_ready(self) -> bool:
        """Whether onnxruntime's CPU provider multiplies by the matrices just as they are stored."""
        is_stored = weight_of(self.value) is not None and dtype_of(self.value) is not DType.BF16
        return is_stored or was_matmul_nbits(self.value)

    def results_for(self, x: SSAValue) -> TensorType:
        return tensor(dtype_of(x), [None, self.columns])

    def multiply(self, b: Builder, x: SSAValue, matrix: SSAValue) -> SSAValue:
        kind, attributes = ("Gemm", {"transB": 1}) if self.is_turned else ("MatMul", None)
        return b.create(kind, [x, matrix], attributes, [self.results_for(x)]).results[0]

    def product(self, b: Builder, x: SSAValue, slot: int) -> SSAValue:
        """A rank with fewer experts names its last one again, and gives it no rows."""
        return self.multiply(b, x, unstack(b, self.value, minimum(slot, self.count - 1)))

    def product_unless_idle(self, b: Builder, x: SSAValue, slot: int) -> SSAValue:
        busy, idle = Block(), Block()
        regions = {
            "then_branch": _region(busy, [self.product(Builder(busy, b.location), x, slot)]),
            "else_branch": _region(idle, [_no_rows(Builder(idle), x, self.columns)]),
        }
        has_rows = b.cast(b.op("Size", x), DType.BOOL)
        return b.create("If", [has_rows], {}, [self.results_for(x)], regions).results[0]


def _no_rows(b: Builder, x: SSAValue, columns: Dim) -> SSAValue:
    return b.expand(b.like(0, x), [0, columns])


def _region(block: Block, results: Sequence[SSAValue]) -> Region:
    block.add_op(ReturnOp.of(results))
    return Region(block)


def _one_by_one(
    b: Builder,
    x: SSAValue,
    routes: _Routes,
    first: SSAValue,
    product: Callable[[Builder, SSAValue, int], SSAValue],
) -> SSAValue:
    """A matmul for each expert, which copies no weights."""
    types = [tensor(dtype_of(x), [None, known_shape(x)[1]])] * (routes.slots + 1)
    _, *pieces = b.create("Split", [x, routes.sizes], {"axis": 0}, types).results
    return b.concat([first, *(product(b, rows, slot) for slot, rows in enumerate(pieces))], 0)


def _in_a_loop(
    b: Builder, x: SSAValue, routes: _Routes, first: SSAValue, stack: _Stack
) -> SSAValue:
    """One turn for each expert that has rows. Its matrix is copied, as a cast would copy it."""
    dtype, first_axis = dtype_of(x), b.dims([0])
    wide = DType.F32 if dtype is DType.BF16 else dtype  # A sequence cannot hold bf16.
    results = tensor(wide, [None, stack.columns])
    listed = container("seq", results)
    starts, sizes = (b.slice(v, 0, 1, routes.slots + 1) for v in (routes.starts, routes.sizes))
    [busy] = b.create("NonZero", [sizes], results=[tensor(DType.I64, [1, None])]).results

    flag = tensor(DType.BOOL, [])
    body = named_block([("turn", tensor(DType.I64, [])), ("go_on", flag), ("done", listed)])
    inner, (turn, go_on, done) = Builder(body, b.location), body.args
    expert = inner.op("Gather", busy, turn, axis=1)
    start = inner.op("Gather", starts, expert)
    stop = inner.op("Add", start, inner.op("Gather", sizes, expert))
    kind = tensor(dtype, [None, known_shape(x)[1]])
    [rows] = inner.create("Slice", [x, start, stop, first_axis], results=[kind]).results
    # Were the Gather alone before the matmul, onnxruntime would widen a whole f16 stack for it.
    matrix = inner.op("Squeeze", inner.op("Gather", stack.value, expert), first_axis)
    product = inner.cast(stack.multiply(inner, rows, matrix), wide)
    [more] = inner.create("SequenceInsert", [done, product], results=[listed]).results

    [begun] = b.create("SequenceConstruct", [b.cast(first, wide)], results=[listed]).results
    inputs = [b.op("Size", busy), b.constant(True, DType.BOOL), begun]
    [every] = b.create("Loop", inputs, {}, [listed], {"body": _region(body, [go_on, more])}).results
    return b.cast(b.create("ConcatFromSequence", [every], {"axis": 0}, [results]).results[0], dtype)
