"""Quantizes the chosen weights site by site, as their statistics come, and then the activations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import SSAValue

from ...base.dtypes import Array
from ...base.quant_formats import Format
from ...base.weights.scratch import Scratch
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...rewrite.passes import Session
from ..analysis.weight_uses import MatmulWeight
from ..calibrate import statistics_of
from ..calibrate.observers import Extra, Statistics
from ..calibrate.samples import Data
from ..calibrate.sites import Site, find_sites
from .activations import quantize_activations
from .clipping import best_range
from .folding import fold_factors
from .gptq import Compensation
from .rescaling import find_divisors, rescale, rounding_errors
from .weights import Fit, quantize_weight


@dataclass(frozen=True)
class Recipe:
    """The options of `quantize`, with their defaults settled."""

    weights: Format
    per_tensor: bool
    activations: Format | None
    scales: str
    """Those of the activations: `static`, `dynamic` or `per-token`."""
    rescaling: str | None
    strength: float | None
    gptq: bool
    clip: bool

    def apply(
        self, graph: GraphOp, chosen: Sequence[MatmulWeight], data: Data, session: Session
    ) -> tuple[int, int]:
        """Returns the bytes that the weights then take, and the number of rounded activations."""
        sites = find_sites(graph, chosen, session) if data.paths else []
        ranges: dict[Op, Array] = {}
        if session.host is not None and session.host.is_dry_run and (sites or self.clip):
            session.remark(None, "quantize does not calibrate or search in a dry run")
            uses = (use for site in sites for given in site.inputs for use in given.uses)
            ranges = {use.matmul: np.ones((), np.float32) for use in uses if self._is_static}
            return replace(self, clip=False)._finish(chosen, {}, ranges, Scratch(), session)
        scratch, sizes, products = Scratch(), dict[MatmulWeight, int](), list[SSAValue]()
        for site, found in statistics_of(graph, sites, data, self._extras, session):
            divisors, is_fitted = (
                np.ones(site.channels, np.float32),
                self._fits(site, found, session),
            )
            if is_fitted and self.rescaling:
                divisors = self._divisors(site, found, self.rescaling)
                products += rescale(site, divisors) if (divisors != 1).any() else []
            ranges |= self._ranges(site, found, divisors)
            if is_fitted:
                fit = self._fit(found, divisors, scratch)
                sizes |= {weight: self._quantize(weight, fit, session) for weight in site.weights}
                del fit
            del found  # Its products need not wait for the next site's.
        return self._finish(chosen, sizes, ranges, scratch, session, products)

    def _finish(
        self,
        chosen: Sequence[MatmulWeight],
        sizes: dict[MatmulWeight, int],
        ranges: dict[Op, Array],
        scratch: Scratch,
        session: Session,
        products: Sequence[SSAValue] = (),
    ) -> tuple[int, int]:
        for weight in (weight for weight in chosen if weight not in sizes):
            alike = np.ones(weight.whole.static_shape[weight.axis]) if self.clip else None
            sizes[weight] = self._quantize(weight, Fit(scratch, alike), session)
        for product in products:
            fold_factors(product)
        if self.activations is None:
            return sum(sizes.values()), 0
        uses, per_token = [use for each in chosen for use in each.uses], self.scales == "per-token"
        return sum(sizes.values()), quantize_activations(uses, self.activations, ranges, per_token)

    @property
    def _is_static(self) -> bool:
        return self.scales == "static"

    @property
    def _extras(self) -> set[Extra]:
        form = self.activations
        clips = self.clip and self._is_static and form is not None and form.element.is_integer
        wanted: dict[Extra, bool] = {"products": self.gptq, "histogram": clips}
        return {extra for extra, is_wanted in wanted.items() if is_wanted}

    def _fits(self, site: Site, found: Statistics, session: Session) -> bool:
        """Whether the weights may be fitted to the activations that were seen."""
        if site.is_exclusive and found.squares.any():
            return True
        if self.gptq or self.rescaling:
            reason = "its input was empty or zero" if site.is_exclusive else "it has other readers"
            label = site.weights[0].constants[0].label
            session.remark(site.inputs[0].uses[0].matmul, f"{label} gets no method: {reason}")
        return False

    def _divisors(self, site: Site, found: Statistics, method: str) -> Array:
        form, peaks = self.activations, found.peaks.max(0)

        def loss(divisors: Array) -> Array:
            if form is None:
                return np.zeros(1)
            is_shared = self.scales != "per-token" and not form.block
            peak = float((peaks / divisors).max()) if is_shared else None
            return rounding_errors((found.rows / divisors).T, form, peak).mean(1)

        return find_divisors(site, found, method, self.strength, self.weights, loss)

    def _fit(self, found: Statistics, divisors: Array, scratch: Scratch) -> Fit:
        importance = found.squares / divisors**2 if self.clip else None
        if found.products is None:
            return Fit(scratch, importance)
        return Fit(scratch, importance, Compensation(found.products, found.counts, divisors))

    def _ranges(self, site: Site, found: Statistics, divisors: Array) -> dict[Op, Array]:
        ranges: dict[Op, Array] = {}
        for given, peaks in zip(site.inputs, found.peaks / divisors, strict=True):
            if self.activations is not None and self._is_static and (peak := float(peaks.max())):
                if found.histogram is not None:
                    peak = best_range(peak, found.histogram, divisors, self.activations.element)
                ranges |= {use.matmul: np.asarray(peak, np.float32) for use in given.uses}
        return ranges

    def _quantize(self, weight: MatmulWeight, fit: Fit, session: Session) -> int:
        return quantize_weight(weight, self.weights, self.per_tensor, fit, session)
