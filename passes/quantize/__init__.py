"""The `quantize` pass."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from ...base.errors import MeshwrightError
from ...base.quant_formats import FORMATS, Format, Scheme
from ...base.wording import counted
from ...dialects.quant.ops import MAX_BLOCK
from ...ir.edit import remove_dead
from ...ir.graph import GraphOp
from ...rewrite.passes import Pass, Session
from .activations import calibrate, quantize_activations
from .selection import select
from .weights import quantize_weight


class QuantizeResult(NamedTuple):
    """How many weights and activations were quantized, and the size of those weights."""

    format: str
    weights: int
    activations: int
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True)
class Quantize(Pass):
    """Quantizes the weights of matmuls while they stream, and optionally their activations.

    `block` is the number of elements that share a scale along the contraction: 32 for int4 and the
    MX formats, 16 for nvfp4. int8 and fp8 have one scale for each output channel, unless `block`
    or `scales=tensor` is given. `symmetric=false` gives integer weights zero points.

    `activations=dynamic` takes their scales from each run's data (`per-token`: from each row).
    `calibration` names .npz files of feeds, from which fixed scales are taken instead.

    `exclude` lists names of matmuls, their weights or their results; `*` matches anything, and
    `layers.1` matches `model.layers.1.mlp`. A weight that other ops read too, such as a tied
    embedding, stays as it is unless `tied` is set.
    """

    name = "quantize"
    lossy = True

    format: Literal["int8", "int4", "fp8", "mxfp8", "mxfp4", "nvfp4"]
    block: int | None = None
    scales: Literal["channel", "tensor"] = "channel"
    symmetric: bool = True
    activations: Literal["none", "dynamic", "per-token", "static"] = "none"
    calibration: tuple[Path, ...] = ()
    exclude: tuple[str, ...] = ()
    tied: bool = False

    def __post_init__(self) -> None:
        if (fault := self._conflict()) is not None:
            raise MeshwrightError(f"quantize: {fault}")

    def _conflict(self) -> str | None:
        form = FORMATS[self.format]
        if self.block is not None and self.block < 2:
            return f"block must be 2 or more, not {self.block}"
        if self.block is not None and self.block > MAX_BLOCK:
            return f"block must be at most {MAX_BLOCK}, not {self.block}"
        if form.scale_type and self.block not in (None, form.block):
            return f"{self.format} is defined with blocks of {form.block}; leave block out"
        if self.scales == "tensor" and self._weight_format.block:
            return "scales=tensor is for int8 and fp8 without blocks"
        if not self.symmetric and form.element.is_float:
            return f"{self.format} has no zero points; symmetric=false is for int8 and int4"
        if self.activations == "static" and not self.calibration:
            return "activations=static needs feeds, as in calibration=feeds.npz"
        if self.calibration and self.activations not in ("none", "static"):
            return f"calibration gives fixed scales, so it cannot go with {self.activations} ones"
        if self.calibration and form.scheme is Scheme.POWER_OF_TWO:
            return f"{self.format} has no scale to calibrate; use activations=dynamic"
        if self.activations == "per-token" and form.scale_type:
            return f"{self.format} scales each block of a token already; use activations=dynamic"
        return None

    @property
    def _weight_format(self) -> Format:
        form = FORMATS[self.format]
        return replace(form, block=self.block or form.block, symmetric=self.symmetric)

    def run(self, graph: GraphOp, session: Session) -> None:
        chosen = select(graph, session, self.exclude, tied=self.tied)
        if not chosen:
            session.warn(None, "quantize found no float matmul weight to quantize")
            return
        matmuls = [use for weight in chosen for use in weight.uses]
        # Ranges are measured on the float model.
        ranges = calibrate(graph, session, matmuls, self.calibration) if self.calibration else {}
        per_tensor = self.scales == "tensor"
        before = sum(op.weight.nbytes for weight in chosen for op in weight.constants)
        after = sum(quantize_weight(weight, self._weight_format, per_tensor) for weight in chosen)
        rounded = 0
        if self.calibration or self.activations != "none":
            # Four-bit integers are too coarse for activations.
            form = FORMATS["int8" if self.format == "int4" else self.format]
            rounded = quantize_activations(matmuls, form, ranges, self.activations == "per-token")
        remove_dead(graph)
        session.results.append(QuantizeResult(self.format, len(chosen), rounded, before, after))
        session.summaries.append(
            f"quantize: {counted(len(chosen), 'weight')} to {self.format}, "
            f"{before:,} bytes to {after:,} ({after / before:.0%})"
            + (f"; {counted(rounded, 'activation')}" if rounded else "")
        )
