"""Rounds the activations of quantized matmuls, with dynamic scales or calibrated ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final

import numpy as np
from xdsl.ir import SSAValue

from ...base import quant_reference as reference
from ...base.dtypes import Array, DType
from ...base.errors import MeshwrightError
from ...base.quant_formats import Format, Scheme
from ...dialects.quant.build import dynamic_quantize, largest_magnitude, round_blocks
from ...ir.builder import Builder
from ...ir.edit import erase, remove_dead
from ...ir.graph import GraphOp, ReturnOp
from ...ir.names import name_of
from ...ir.query import weight_of
from ...ir.types import dtype_of
from ...rewrite.passes import Session
from .selection import WeightUse

_MX_LIMITS: Final = {DType.F8E4M3FN: 61440.0, DType.F4E2M1: 49152.0}
"""The last value of each MX format that f16 holds. The next is 65536, which is infinite there."""


def calibrate(
    graph: GraphOp, session: Session, uses: Sequence[WeightUse], feeds: Sequence[Path]
) -> dict[SSAValue, Array]:
    """The largest magnitude of each activation, over all feeds and all ranks."""
    if session.evaluator is None:
        raise MeshwrightError("quantize: calibration runs the model, so it needs meshwright.api")
    measured: dict[SSAValue, WeightUse] = {}
    for use in uses:
        if weight_of(value := use.activation) is not None:
            continue
        if value.owner is graph.block or value.owner.parent is graph.block:
            measured.setdefault(value, use)
        else:
            session.remark(use.matmul, "its scale is dynamic: calibration cannot see into a region")
    if not measured:
        return {}
    names = {value: f"calibration/{index}" for index, value in enumerate(measured)}
    runs = session.evaluator(_probe(graph, names), feeds)
    ranges = {value: np.max([run[name] for run in runs]) for value, name in names.items()}
    for value, amax in ranges.items():
        if not np.isfinite(amax):
            raise measured[value].matmul.error(
                "its input is empty, NaN or infinite on the calibration feeds; use other feeds, "
                "or exclude it"
            )
    return ranges


def _probe(graph: GraphOp, names: Mapping[SSAValue, str]) -> GraphOp:
    """A copy of the graph whose outputs are the largest magnitudes of some values."""
    twins: dict[SSAValue, SSAValue] = {}
    probe = graph.clone(twins)
    outputs = probe.terminator.names
    erase(probe.terminator)
    b = Builder(probe.block)
    peaks = [largest_magnitude(b, b.cast(twins[value], DType.F32)) for value in names]
    b.insert(ReturnOp.of(peaks, list(names.values())))
    inputs = {name_of(value) for value in probe.block.args}
    split = {k: v for k, v in probe.attr("split", {}).items() if k in inputs or k not in outputs}
    probe.set_attr("split", split or None)
    remove_dead(probe)
    return probe


def quantize_activations(
    uses: Sequence[WeightUse], form: Format, ranges: Mapping[SSAValue, Array], per_token: bool
) -> int:
    """Matmuls that share an activation share its rounded form. Returns how many were rounded."""
    rounded: dict[tuple[SSAValue, int], SSAValue] = {}
    wanted = [(use, use.activation) for use in uses]
    for use, x in wanted:
        key = (x, use.activation_axis)
        if key not in rounded:
            rounded[key] = _round(x, use.activation_axis, form, ranges.get(x), per_token)
        use.matmul.set_input(use.activation_index, rounded[key])
    return len(rounded)


def _round(x: SSAValue, axis: int, form: Format, amax: Array | None, per_token: bool) -> SSAValue:
    b, name = Builder.after(x), f"{name_of(x) or 'activation'}_scale"
    if form.scheme is Scheme.POWER_OF_TWO and dtype_of(x) is DType.F16:
        limit = _MX_LIMITS[form.element]
        x = b.op("Clip", x, b.like(-limit, x), b.like(limit, x))
    if form.block:
        fixed = None if amax is None else reference.tensor_scale(amax, form.element)
        return round_blocks(
            b, x, form, axis, None if fixed is None else b.constant(fixed, name=name)
        )
    if amax is None:
        q, scale = dynamic_quantize(b, x, form.element, [axis] if per_token else None)
    else:
        scale = b.constant(reference.symmetric_scale(amax, form.element, dtype_of(x)), name=name)
        q = b.op("quant.quantize", x, scale, to=form.element)
    return b.op("quant.dequantize", q, scale)
