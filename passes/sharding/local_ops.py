"""The local form of ops that need more than smaller shapes to run on a part."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import Dim, per_rank, product
from ...base.dtypes import DType
from ...dialects.collective.ops import AllGatherOp, AllReduceOp
from ...dialects.tensor.factors.attention import has_positions
from ...dialects.tensor.factors.contraction import reduced_axes
from ...dialects.tensor.factors.indexing import FAR
from ...dialects.tensor.masks import write_out_positions
from ...dialects.tensor.standard import AttentionOp
from ...ir.builder import Builder
from ...ir.edit import replace
from ...ir.factors import Role, Sum, ranked, size_of
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import dims_of, ints_of, known_shape, producer
from ...ir.traits import Hook
from ...ir.types import dtype_of, value_type
from ..analysis.cuts import Cuts
from ..analysis.division import Division
from .transfers import Transfers


@dataclass(frozen=True)
class Site:
    """An op whose operands and results have just been given their local types."""

    op: Op
    division: Division
    held: Cuts
    """The cuts of its first operand."""
    mesh_axis: str
    builder: Builder

    def whole_size(self, axis: int) -> Dim:
        size = size_of((self.division.factors.operands[0] or ())[axis])
        assert size is not None
        return size

    def total(self, x: SSAValue, axes: list[int], keepdims: int = 1) -> SSAValue:
        """The sum along `axes` over all ranks."""
        part = self.builder.op("ReduceSum", x, axes, keepdims=keepdims)
        return self.builder.op(AllReduceOp.name, part, over=self.mesh_axis)

    def mean(self, x: SSAValue, axes: list[int], keepdims: int = 1) -> SSAValue:
        count = product(map(self.whole_size, axes))
        assert count is not None
        b = self.builder
        divisor = b.like(count, x) if isinstance(count, int) else b.cast(b.dims(count), dtype_of(x))
        return b.op("Div", self.total(x, axes, keepdims), divisor)

    def widened(self, x: SSAValue) -> SSAValue:
        """A sum over a whole dim can overflow 16 bits."""
        return x if dtype_of(x) is DType.F64 else self.builder.cast(x, DType.F32)


class HasLocalForm(Hook[Callable[[Site], None]]):
    """Rewrites the op for one rank. Only such an op may have a positional, lookup or statistic
    factor divided, or be given less than the whole of an operand that it partly skips.
    """


@HasLocalForm.on("Slice")
def _slice(site: Site) -> None:
    """On a divided axis the operand holds just the elements to keep, or whole strides of them."""
    op, layout = site.op, site.division.factors.operands[0] or ()
    count = known_shape(op.operands[1])[0]
    assert isinstance(count, int)
    axes = [axis % len(layout) for axis in ints_of(op.input(3)) or range(count)]
    divided = [i for i, axis in enumerate(axes) if axis in dict(site.held)]
    if not divided:
        return
    steps = ints_of(op.input(4)) or [1] * count
    spans = {i: _turns_kept(site, axes[i]) for i in divided}
    if len(divided) == count and set(steps) == {1} and not any(spans.values()):
        replace(op, op.operands[:1])
        return
    starts, ends = list(dims_of(op.input(1)) or ()), list(dims_of(op.input(2)) or ())
    for i in divided:
        starts[i], ends[i] = spans[i] or (0 if steps[i] == 1 else starts[i], FAR)
    bounds = (site.builder.dims(v, dtype_of(op.operands[1])) for v in (starts, ends))
    op.set_inputs([op.operands[0], *bounds, *op.inputs[3:]])


def _turns_kept(site: Site, axis: int) -> tuple[Dim, Dim] | None:
    """What a Slice keeps of this rank's part, if that is in turns and so has what it skips too."""
    cut, layout = dict(site.held)[axis], (site.division.factors.operands[0] or ())[axis]
    if not cut.in_turns or not isinstance(layout, Sum):
        return None
    skipped, kept = (size_of(segment) or 0 for segment in layout.segments[:2])
    start, stop = (
        per_rank(site.mesh_axis, [cut.turns_before(end, rank) for rank in range(cut.ranks)])
        for end in (skipped, skipped + kept)
    )
    return start, stop


@HasLocalForm.on("Softmax")
def _softmax(site: Site) -> None:
    """Merges the ranks' log-sum-exps, each sent as a peak and a sum.

    Added up, the sum would be lost beside the peak of a row that is masked with the lowest number.
    A part that is empty or all masked has the lowest peak and a sum of 0, so it counts for nothing.
    """
    op, b = site.op, site.builder
    axis = op.attr("axis") % len(known_shape(op.operands[0]))
    if axis not in dict(site.held):
        return
    x = site.widened(op.operands[0])
    lowest = b.like(np.finfo(dtype_of(x).numpy).min, x)
    peak = b.op("Max", b.op("ReduceMax", x, [axis]), lowest)
    powers = b.op("Exp", b.op("Sub", x, peak))
    pair = [b.op("Unsqueeze", v, [0]) for v in (peak, b.op("ReduceSum", powers, [axis]))]
    own = b.op("Unsqueeze", b.concat(pair, 0), [0])
    peaks, sums = b.split(b.op(AllGatherOp.name, own, over=site.mesh_axis, axis=0), 1, [1, 1])
    top = b.op("ReduceMax", peaks, [0, 1], keepdims=0)
    scaled = b.op("Mul", sums, b.op("Exp", b.op("Sub", peaks, top)))
    total = b.op("ReduceSum", scaled, [0, 1], keepdims=0)
    share = b.op("Div", b.op("Exp", b.op("Sub", peak, top)), total)
    replace(op, [b.cast(b.op("Mul", powers, share), dtype_of(op.results[0]))])


@HasLocalForm.on("Tile")
def _tile(site: Site) -> None:
    layout = site.division.factors.results[0] or ()
    copies = [axis[0] for axis in layout if isinstance(axis, tuple)]
    repeats = [site.division.local_size(factor, site.mesh_axis) or 0 for factor in copies]
    site.op.set_inputs([site.op.operands[0], site.builder.dims(repeats)])


@HasLocalForm.on("Gather", "com.microsoft::GatherBlockQuantized")
def _gather(site: Site) -> None:
    op, b, layout = site.op, site.builder, site.division.factors.operands[0] or ()
    data, indices, *parameters = op.operands
    axis = op.attr("gather_axis" if parameters else "axis", 0) % len(layout)
    if axis not in dict(site.held):
        return
    if isinstance(layout[axis], Sum):  # A constant index, and the operand holds only that row.
        op.set_inputs([data, b.like(np.zeros((1,) * len(known_shape(indices))), indices)])
        return
    size, index_type = site.whole_size(axis), dtype_of(indices)
    spans = [ranges[0] for ranges in dict(site.held)[axis].element_ranges() or ()]
    zero = b.like(0, indices)
    shifted = b.op("Add", indices, b.dims(size, index_type))
    wrapped = b.op("Where", b.op("Less", indices, zero), shifted, indices)

    def within(start: SSAValue, stop: Dim) -> SSAValue:
        below = b.op("Less", wrapped, b.dims(stop, index_type))
        return b.op("And", b.op("GreaterOrEqual", wrapped, start), below)

    start = b.dims(per_rank(site.mesh_axis, [start for start, _ in spans]), index_type)
    mine = within(start, per_rank(site.mesh_axis, [stop for _, stop in spans]))
    # An index outside the whole table is outside every part, so every rank fails on it.
    other = b.op("Where", within(zero, size), zero, indices)
    local = b.op("Where", mine, b.op("Sub", wrapped, start), other)
    attributes = op.attrs if parameters else {"axis": axis}
    rows = b.op(op.kind, data, local, *parameters, **attributes)
    if trailing := len(layout) - axis - 1:
        mine = b.op("Unsqueeze", mine, list(range(-trailing, 0)))
    dtype = dtype_of(rows)
    # onnxruntime has Where for few element types.
    rows = b.cast(rows, dtype if dtype.bits >= 32 or dtype is DType.F16 else DType.F32)
    replace(op, [b.cast(b.op("Where", mine, rows, b.like(0, rows)), dtype)])


@HasLocalForm.on("ReduceMean", "ReduceL2")
def _statistic(site: Site) -> None:
    if Role.STATISTIC not in site.division.roles:
        return
    op, b = site.op, site.builder
    x, axes, keepdims = site.widened(op.operands[0]), sorted(reduced_axes(op)), op.attr("keepdims")
    if op.kind == "ReduceMean":
        y = site.mean(x, axes, keepdims)
    else:
        y = b.op("Sqrt", site.total(b.op("Mul", x, x), axes, keepdims))
    replace(op, [b.cast(y, dtype_of(op.results[0]))])


@HasLocalForm.on("LayerNormalization", "RMSNormalization")
def _normalisation(site: Site) -> None:
    if Role.STATISTIC not in site.division.roles:
        return
    op, b = site.op, site.builder
    x, rank = site.widened(op.operands[0]), len(known_shape(op.operands[0]))
    axes = list(range(op.attr("axis") % rank, rank))
    if op.kind == "LayerNormalization":
        x = b.op("Sub", x, site.mean(x, axes))
    variance = b.op("Add", site.mean(b.op("Mul", x, x), axes), b.like(op.attr("epsilon"), x))
    normal = b.cast(b.op("Div", x, b.op("Sqrt", variance)), dtype_of(op.results[0]))
    y = b.op("Mul", normal, op.operands[1])
    replace(op, [y if op.input(2) is None else b.op("Add", y, op.input(2))])


@HasLocalForm.on("Attention")
def _attention(site: Site) -> None:
    """Causal and window masks count from the first query, so write them out for these queries."""
    op, b = site.op, site.builder
    rows = [cut for factor, cut in site.division.parts.items() if factor.role is Role.POSITIONAL]
    if not rows:
        return
    assert isinstance(op, AttentionOp)
    write_out_positions(b, op, Transfers(b, site.mesh_axis).positions(rows[0]))


def fusion_obstacle(op: Op) -> str | None:
    """Why TensorRT's multi-device Attention cannot be trusted with this op."""
    if len(op.operands) > 3 or len(op.results) > 1 or has_positions(op):
        return "has a mask or a cache, whose meaning across ranks TensorRT does not document"
    if op.attr("softcap") or len(ranked(op.operands[0])) != 4:
        return "has a softcap or packed heads"
    return None


def fuse_gathers(graph: GraphOp, mesh_axis: str) -> None:
    """Let TensorRT's multi-device Attention gather the K and V that come straight from gathers."""
    if len(graph.axes) > 1:
        return  # The op names no group, so it spans the whole mesh.
    for op in graph.ops:
        if not isinstance(op, AttentionOp) or fusion_obstacle(op):
            continue
        gathers = [g for v in op.operands[1:] if (g := producer(v, AllGatherOp.name))]
        if [(g.attr("over"), g.attr("axis")) for g in gathers] == [(mesh_axis, 2)] * 2:
            inputs = [op.operands[0], *(gather.operands[0] for gather in gathers)]
            attributes = {"scale": op.attr("scale"), "nb_rank": graph.axes[mesh_axis]}
            types = [value_type(op.results[0])]
            replace(op, Builder(op).create("trt::Attention", inputs, attributes, types).results)
