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
from ..calibrate.samples import DEFAULT_SAMPLES, Data
from .recipe import Recipe
from .selection import select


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

    [Quantization](quantization.md) describes the formats and methods. A weight that other ops read
    too, or that is used inside a region, gets no method, and a dry run applies none.

    `awq` and `smooth` fold an activation's factors into the op that computed it, or else add a Mul.

    Scales are kept from the ends of f16, so that no value is lost or becomes infinite. For the same
    reason f16 activations are clipped to 61440 before MXFP8, and to 49152 before MXFP4. In f32 and
    bf16 a weight above 1e38 is refused, and activations are taken to stay below that.

    format: the elements and their scales.
    block: how many elements along the contraction share a scale, for int4, int8 and fp8.
    scales: for int8 and fp8, one for each output channel or one for the whole weight.
    symmetric: false gives integer weights zero points.
    activations: also round the matmuls' inputs, with scales from each run's data (dynamic), from
        each row (per-token) or from `calibration` (static); int4 uses int8 for them. auto is static
        with `calibration`, unless the methods are only gptq and awq, and otherwise none.
    calibration: text files or .npz files of feeds to run the model on, or a file from `calibrate`.
    exclude: names of matmuls, their weights or their results to leave alone. * matches anything,
        and `layers.1` matches `model.layers.1.mlp` but not `layers.10`.
    tied: also quantize weights that other ops read, such as a tied embedding.
    method: how to choose the codes; all but nearest need `calibration`.
    strength: the exponent of awq and smooth, which is otherwise searched for.
    clip: search for the ranges with the least error, of weights and of static int8 activations; the
        default for four bits with a method.
    samples, window: as for `calibrate`.
    """

    name = "quantize"
    lossy = True

    format: Literal["int8", "int4", "fp8", "mxfp8", "mxfp4", "nvfp4"]
    block: int | None = None
    scales: Literal["channel", "tensor"] = "channel"
    symmetric: bool = True
    activations: Literal["none", "dynamic", "per-token", "static", "auto"] = "auto"
    calibration: tuple[Path, ...] = ()
    exclude: tuple[str, ...] = ()
    tied: bool = False
    method: tuple[Literal["nearest", "gptq", "awq", "smooth"], ...] = ()
    strength: float | None = None
    clip: bool | None = None
    samples: int = DEFAULT_SAMPLES
    window: int | None = None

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
        if self._methods and not self.calibration:
            return f"method={self.method[-1]} needs data, as in calibration=text.txt"
        if self._methods >= {"awq", "smooth"}:
            return "awq and smooth both rescale the channels; choose one"
        if self.strength is not None and not (self._rescaling and 0 <= self.strength <= 1):
            return "strength is a number from 0 to 1, for method=smooth or method=awq"
        if self.calibration and not (self._methods or self.clip or self._inputs == "static"):
            return f"calibration gives fixed scales, so it cannot go with {self._inputs} ones"
        if self._inputs == "static" and form.scheme is Scheme.POWER_OF_TWO:
            return f"{self.format} has no scale to calibrate; use activations=dynamic"
        if self.activations == "per-token" and form.scale_type:
            return f"{self.format} scales each block of a token already; use activations=dynamic"
        return self._data.fault()

    @property
    def _methods(self) -> set[str]:
        return {*self.method} - {"nearest"}

    @property
    def _rescaling(self) -> str | None:
        return next(iter(self._methods & {"awq", "smooth"}), None)

    @property
    def _inputs(self) -> str:
        """What `activations` comes to."""
        is_plain = not (self._methods or self.clip)
        if self.activations != "auto" and not (self.activations == "none" and is_plain):
            return self.activations
        is_for_weights = self._methods and "smooth" not in self._methods
        return "static" if self.calibration and not is_for_weights else "none"

    @property
    def _data(self) -> Data:
        return Data(self.calibration, self.samples, self.window)

    @property
    def wants_undivided(self) -> bool:
        return bool(self._methods or self.clip)

    @property
    def _weight_format(self) -> Format:
        form = FORMATS[self.format]
        return replace(form, block=self.block or form.block, symmetric=self.symmetric)

    def run(self, graph: GraphOp, session: Session) -> None:
        chosen = select(graph, session, self.exclude, tied=self.tied)
        if not chosen:
            session.warn(None, "quantize found no float matmul weight to quantize")
            return
        form = FORMATS[self.format]
        # Four-bit integers are too coarse for activations.
        narrow = FORMATS["int8"] if self.format == "int4" else form
        recipe = Recipe(
            self._weight_format,
            per_tensor=self.scales == "tensor",
            activations=None if self._inputs == "none" else narrow,
            scales=self._inputs,
            rescaling=self._rescaling,
            strength=self.strength,
            gptq="gptq" in self._methods,
            clip=bool(self._methods) and form.element.bits < 8 if self.clip is None else self.clip,
        )
        before = sum(op.weight.nbytes for weight in chosen for op in weight.constants)
        after, rounded = recipe.apply(graph, chosen, self._data, session)
        remove_dead(graph)
        session.results.append(QuantizeResult(self.format, len(chosen), rounded, before, after))
        by = f" by {' and '.join(sorted(self._methods))}" if self._methods else ""
        session.summaries.append(
            f"quantize: {counted(len(chosen), 'weight')} to {self.format}{by}, "
            f"{before:,} bytes to {after:,} ({after / before:.0%})"
            + (f"; {counted(rounded, 'activation')}" if rounded else "")
        )
