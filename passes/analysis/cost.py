"""What ops cost in bytes, work and traffic, for every pass that chooses a layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Final

from xdsl.ir import SSAValue

from ...base.weights import Weight
from ...dialects.collective.ops import AllReduceOp, MeshOp, communicates
from ...ir.core_ops import ConstantOp
from ...ir.factors import Role, axes_with, factors_of
from ...ir.graph import nested_ops
from ...ir.op import Op
from ...ir.traits import Hook, MovesData
from ...ir.types import stated_dims
from .graph_facts import GraphFacts
from .sizes import Sizes

TYPICAL_SIZE: Final = 8
"""The size of every symbol where the user gives none: a step of 8 sequences of 8 tokens."""


@dataclass(frozen=True)
class Cost:
    """What one rank spends on one step."""

    stored: float = 0
    """Bytes of weights that it holds."""
    work: float = 0
    """Multiply-adds."""
    traffic: float = 0
    """Bytes that it sends."""
    calls: int = 0
    """Collectives that it joins."""

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.stored + other.stored,
            self.work + other.work,
            self.traffic + other.traffic,
            self.calls + other.calls,
        )

    def times(self, factor: float) -> Cost:
        """With that much more to hold, compute and send, in as many collectives."""
        return Cost(self.stored * factor, self.work * factor, self.traffic * factor, self.calls)

    def seconds(self) -> float:
        """The time on a typical server GPU, were each weight read once.

        The rates are an H100's. Choices depend on their ratios only, which differ little among GPUs
        with fast links.
        """
        return self.stored / 3e12 + self.work / 4e14 + self.traffic / 4e11 + self.calls * 1e-5


def exchange(size: int, ranks: int, *, reduces: bool) -> Cost:
    """Of a collective on a tensor of `size` bytes in all. An all-reduce goes round twice."""
    return Cost(traffic=size * (ranks - 1) / ranks * (1 + reduces), calls=1)


class HasWork(Hook[Callable[[Op, Sizes], int]]):
    """The op's multiply-adds, where neither a matmul's count nor one for each result is near."""


@HasWork.on("Conv", "ConvInteger")
def _convolution(op: Op, sizes: Sizes) -> int:
    kernel = op.operands[1]
    channels = max(map(sizes.dim, stated_dims(kernel)[:1]), default=1)
    return sizes.elements(op.results[0]) * sizes.elements(kernel) // max(channels, 1)


@HasWork.on("ConvTranspose")
def _transposed_convolution(op: Op, sizes: Sizes) -> int:
    x, kernel = op.operands[:2]
    return sizes.elements(x) * math.prod(map(sizes.dim, stated_dims(kernel)[1:]))


@HasWork.on("RNN", "GRU", "LSTM")
def _recurrence(op: Op, sizes: Sizes) -> int:
    """Each step of each sequence uses all the weights."""
    steps = math.prod(map(sizes.dim, stated_dims(op.operands[0])[:2]))
    return steps * sum(map(sizes.elements, op.operands[1:3]))


@HasWork.on(
    "Attention",
    *(f"com.microsoft::{kind}Attention" for kind in ("", "MultiHead", "GroupQuery")),
)
def _attention(op: Op, sizes: Sizes) -> int:
    """Each element of the result takes two products with every key, those in the cache too."""
    shapes = [stated_dims(value) for value in (*op.results[1:2], *op.operands[1::-1])]
    keys = next((shape[-2] for shape in shapes if len(shape) > 2), 1)
    return 2 * sizes.elements(op.results[0]) * sizes.dim(keys)


class Costs:
    """The costs of a graph's top-level ops, on the rank that has most, until it is edited."""

    def __init__(self, facts: GraphFacts, sizes: Sizes | None = None) -> None:
        self.facts, self.sizes = facts, sizes or Sizes({}, TYPICAL_SIZE)
        self._behind: dict[SSAValue, frozenset[Weight]] = {}

    def weights_behind(self, value: SSAValue) -> frozenset[Weight]:
        """The constants from which a weight is made, through transposes, scales and picking."""
        if value not in self._behind:
            found, todo, seen = set[Weight](), [value], {value}
            while todo:
                op = self.facts.top_producer(todo.pop())
                if isinstance(op, ConstantOp):
                    found.add(op.weight)
                elif op is not None:
                    sources = set(filter(self.facts.is_stored, op.operands)) - seen
                    todo += sources
                    seen |= sources
            self._behind[value] = frozenset(found)
        return self._behind[value]

    def weights(self, ops: Iterable[Op]) -> set[Weight]:
        """The constants that these ops need, those in their regions included."""
        found = set[Weight]()
        for op in ops:
            found.update(*map(self.weights_behind, filter(self.facts.is_stored, op.reads())))
            found.update(each.weight for each in nested_ops(op) if isinstance(each, ConstantOp))
        return found

    def work(self, op: Op) -> int:
        """Multiply-adds. Computing from constants alone is free, and a loop counts one turn."""
        if op.regions:
            return sum(self.work(each) for each in nested_ops(op) if not each.regions)
        if not op.results or op.results[0] in self.facts.static or op.has_trait(MovesData):
            return 0
        if (hook := op.get_trait(HasWork)) is not None:
            return hook.function(op, self.sizes)
        count = self.sizes.elements(op.results[0])
        factors = self.facts.factors(op) if op in self.facts.order else factors_of(op)
        if factors is not None and factors.is_matmul:
            shape = stated_dims(op.operands[0])
            for axis in axes_with(factors.operands[0], Role.REDUCED):
                count *= self.sizes.dim(shape[axis])
        return count

    def traffic(self, op: Op) -> Cost:
        if not (isinstance(op, MeshOp) and communicates(op)):
            return Cost()
        size = max(self.sizes(op.operands[0]), self.sizes(op.results[0]))
        ranks = self.facts.graph.axes.get(op.over, 1)
        return exchange(size, ranks, reduces=isinstance(op, AllReduceOp))

    def of(self, ops: Iterable[Op]) -> Cost:
        """What it costs to run these ops. A weight that several of them read is held once."""
        ops = list(ops)
        own = Cost(sum(w.nbytes for w in self.weights(ops)), sum(map(self.work, ops)))
        return sum((self.traffic(op) for op in ops if isinstance(op, MeshOp)), own)
