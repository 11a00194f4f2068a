"""Groups weights with the activations that they multiply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...base.weights import Weight
from ...base.weights.views import Fill
from ...ir.graph import GraphOp
from ...ir.query import producer, weight_of
from ...ir.types import stated_dims
from ...rewrite.passes import Session
from ..analysis.weight_uses import MatmulWeight, WeightUse, cut_like

_MOST_PRODUCTS: Final = 1 << 27
"""Experts share one matrix of products if their own would have more elements than this."""


@dataclass(eq=False)
class Input:
    """An activation, and matmuls that contract one axis of it with the same rows of weights."""

    value: SSAValue
    axis: int
    uses: list[WeightUse] = field(default_factory=list[WeightUse])

    def own(self, vector: Weight) -> Weight:
        """Of a vector over the site's channels, the elements for this activation."""
        return cut_like(vector, self.uses[0].weight, self.uses[0].axis)


@dataclass(eq=False)
class Site:
    """Weights that are tied by their activations, as Q, K and V are. They share statistics.

    A *channel* is a position on the contracted axis of the whole weights.
    """

    channels: int
    weights: list[MatmulWeight] = field(default_factory=list[MatmulWeight])
    inputs: list[Input] = field(default_factory=list[Input])

    @property
    def is_exclusive(self) -> bool:
        """Whether the weights meet these activations only, so that they may be fitted to them."""
        seen = sum(len(each.uses) for each in self.inputs)
        is_shared = any(weight.sharing for weight in self.weights)
        return not is_shared and seen == sum(len(weight.uses) for weight in self.weights)

    @property
    def routing(self) -> SSAValue | None:
        """Each row's expert, if the weights are stacks whose experts are observed one by one."""
        uses = [use for weight in self.weights for use in weight.uses]
        for use in uses:
            moves = (op.kind == "Cast" or op.attr("perm") == (0, 2, 1) for op in use.path[1:])
            if use.matmul.kind != "tensor.routed_matmul" or not all(moves):
                return None
        counts = {weight.whole.static_shape[0] for weight in self.weights}
        is_whole = all(use.weight == each.whole for each in self.weights for use in each.uses)
        routings = {use.matmul.operands[2] for use in uses}
        if not is_whole or len(counts) > 1 or len(routings) > 1:
            return None
        return routings.pop() if counts.pop() * self.channels**2 <= _MOST_PRODUCTS else None


def find_sites(graph: GraphOp, weights: Sequence[MatmulWeight], session: Session) -> list[Site]:
    """A weight whose activations cannot be observed is in none."""
    inputs: dict[tuple[SSAValue, int, Weight], Input] = {}
    site_of: dict[Input, Site] = {}
    sites: dict[Site, None] = {}
    for weight in weights:
        site = Site(weight.whole.static_shape[weight.axis], [weight])
        every = Fill(DType.F32, (site.channels,), 1.0)
        for use in weight.uses:
            if not _is_observable(graph, use, session) or use.axis != weight.axis:
                continue
            key = (use.activation, use.activation_axis, cut_like(every, use.weight, use.axis))
            if key not in inputs:
                inputs[key] = Input(*key[:2])
                site.inputs.append(inputs[key])
            inputs[key].uses.append(use)
            if (other := site_of.setdefault(inputs[key], site)) is not site:
                other.weights += site.weights
                other.inputs += site.inputs
                site_of.update(dict.fromkeys(site.inputs, other))
                sites.pop(site, None)
                site = other
            sites[site] = None
    return list(sites)


def _is_observable(graph: GraphOp, use: WeightUse, session: Session) -> bool:
    value = use.activation
    if value.owner is not graph.block and value.owner.parent is not graph.block:
        session.remark(use.matmul, "is not calibrated: calibration cannot see into a region")
        return False
    is_broadcast = stated_dims(value)[use.activation_axis] == 1
    return weight_of(value) is None and not is_broadcast


def observed_value(graph: GraphOp, given: Input) -> SSAValue:
    """A decoder that scores only its last token would show its head one row of each window."""
    last = producer(given.value, "Slice") if graph.generation else None
    if last is None:
        return given.value
    before, after = (stated_dims(value) for value in (last.operands[0], given.value))
    is_of_tokens = all(a == b or not isinstance(a, int) for a, b in zip(before, after, strict=True))
    keeps_channels = before[given.axis] == after[given.axis]
    return last.operands[0] if is_of_tokens and keeps_channels else given.value
