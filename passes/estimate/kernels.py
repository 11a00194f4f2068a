"""A graph as the kernels that an engine would launch for it.

Engines fuse, so a count of ops says little. Here a product or a collective is a kernel, matmuls
that read one activation share theirs, and all other ops between two products make one more. Ops
that only rearrange, repeat or convert a tensor are folded into its readers.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Final, Literal, TypeAlias

from xdsl.ir import Block, SSAValue

from ...base.dims import Dim
from ...base.plan import StatePair
from ...base.weights import Weight
from ...dialects.collective.ops import ShardOp, communicates
from ...dialects.memory import ops as memory
from ...dialects.quant.ops import DequantizeOp
from ...ir.core_ops import ConstantOp, DimsOp
from ...ir.graph import GraphOp, block_ops, nested_ops, walk
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import dims_of, producer
from ...ir.traits import Elementwise, MovesData, is_repeatable
from ...ir.types import stated_dims
from ..analysis.cost import Costs
from ..analysis.graph_facts import GraphFacts
from ..analysis.sizes import Sizes

Kind: TypeAlias = Literal["matmuls", "attention", "other ops", "collectives"]

_PROBE_SIZE: Final = 64
"""The size of every symbol, for telling which of two values is smaller."""
_FREE: Final = (memory.BufferOp, memory.OrderedOp, DimsOp)


@dataclass(eq=False)
class Kernel:
    kind: Kind
    turns: Dim = 1
    """How often it runs, in a loop."""
    ops: list[Op] = field(default_factory=list[Op])
    reads: dict[SSAValue, None] = field(default_factory=dict[SSAValue, None])
    """Activations from other kernels, each in its smallest form."""
    weights: dict[SSAValue, bool] = field(default_factory=dict[SSAValue, bool])
    """The constants that it needs, and whether it reads all of each, as a lookup does not."""


class Kernels:
    """It holds until the graph is edited."""

    def __init__(self, graph: GraphOp, states: Collection[StatePair]) -> None:
        self.graph, self.facts = graph, GraphFacts(graph)
        self._costs = Costs(self.facts, Sizes({}, _PROBE_SIZE))
        pairs = {state.input: state for state in states}
        self.states: list[SSAValue] = [
            value for value in graph.block.args if name_of(value) in pairs
        ]
        self.caches = {v for v in self.states if pairs[name_of(v) or ""].grows is not None}
        """The states that grow, and their longer versions, which take their place in memory."""
        self._grown = {state.output for state in states if state.grows is not None}
        self.constants: dict[Weight, SSAValue] = {}
        self.makers: dict[SSAValue, Kernel] = {}
        """The kernel that writes each activation, also for the forms that others read it in."""
        self._behind: dict[SSAValue, tuple[SSAValue, ...]] = {}
        self._smallest: dict[SSAValue, SSAValue] = {}
        self._depth: dict[SSAValue, int] = {}
        self._found: dict[tuple[int, bool, Hashable], Kernel] = {}
        for op, turns in _in_order(graph.block, 1):
            self._add(op, turns)
        self.all = [self._found[key] for key in sorted(self._found, key=lambda key: key[:2])]
        self.all = self.all or [Kernel("other ops")]
        self.place = {op: index for index, kernel in enumerate(self.all) for op in kernel.ops}
        end = graph.terminator
        for name, value in zip(end.names, end.operands, strict=True):
            if name in self._grown:
                self.caches.update([value, self._smallest.get(value, value)])
        self.outputs = [self._smallest.get(value, value) for value in end.operands]
        for op in walk(graph.block):  # Those of a branch that is not taken are held too.
            if isinstance(op, ConstantOp):
                self.constants.setdefault(op.weight, op.y)

    def _add(self, op: Op, turns: Dim) -> None:
        reads = op.reads() if op.regions else op.operands
        if isinstance(op, ConstantOp):
            self._behind[op.y] = (self.constants.setdefault(op.weight, op.y),)
        elif isinstance(op, memory.LoadOp) and _holds_weight(producer(op.buffer)):
            self._behind[op.y] = (op.y,)
        elif not op.results or (isinstance(op, _FREE) and not communicates(op)):
            return
        elif reads and all(value in self._behind for value in reads) and _is_foldable(op):
            behind = tuple({each: None for value in reads for each in self._behind[value]})
            self._behind.update(dict.fromkeys(op.results, behind))
        elif _is_view(op) and reads[0] not in self._behind:
            self._add_view(op, reads[0])
        elif op.kind == "Mul" and self.caches.issuperset(reads):  # A narrow cache and its scales.
            self._add_view(op, max(reads, key=self._costs.sizes))
        else:
            self._add_work(op, list(reads), turns)

    def _add_view(self, op: Op, source: SSAValue) -> None:
        sizes, smallest = self._costs.sizes, self._smallest.get(source, source)
        for value in op.results:
            self._depth[value] = self._depth.get(source, 0)
            self._smallest[value] = value if sizes(value) < sizes(smallest) else smallest
            if smallest in self.makers:
                self.makers[value] = self.makers[smallest]
            if smallest in self.caches:
                self.caches.add(value)

    def _add_work(self, op: Op, reads: list[SSAValue], turns: Dim) -> None:
        live = [self._smallest.get(value, value) for value in reads if value not in self._behind]
        depth = max((self._depth.get(value, 0) for value in reads), default=0)
        kind, company = self._kind(op, reads), None
        if kind != "other ops":
            depth, company = depth + 1, (op.kind, *live) if kind == "matmuls" else op
        kernel = self._found.setdefault((depth, company is None, company), Kernel(kind, turns))
        kernel.ops.append(op)
        # A lookup reads no more than it gives, and an append leaves the cache where it is.
        is_lookup = op.kind.removeprefix("com.microsoft::").startswith("Gather")
        appends = op.kind == "Concat" and not self.caches.isdisjoint(live)
        if appends:
            self.caches.update(op.results)
        for value in () if op.regions else reads:
            is_table = is_lookup and value is reads[0]
            if value in self._behind:
                for constant in self._behind[value]:
                    kernel.weights[constant] = kernel.weights.get(constant) or not is_table
                continue
            value = self._smallest.get(value, value)
            if self.makers.get(value) is not kernel and not (appends and value in self.caches):
                kernel.reads[value] = None
        for value in op.results:
            self.makers[value], self._depth[value] = kernel, depth

    def _kind(self, op: Op, reads: list[SSAValue]) -> Kind:
        if communicates(op):
            return "collectives"
        if op.regions or op.has_trait(Elementwise):
            return "other ops"
        if self._costs.work(op) <= self._costs.sizes.elements(op.results[0]):
            return "other ops"
        has_weight = any(value in self._behind and len(stated_dims(value)) > 1 for value in reads)
        return "matmuls" if has_weight and "Attention" not in op.kind else "attention"


def _holds_weight(buffer: Op | None) -> bool:
    return buffer is not None and buffer.attr("value") is not None


def _is_foldable(op: Op) -> bool:
    return is_repeatable(op) and not communicates(op)


def _is_view(op: Op) -> bool:
    if isinstance(op, DequantizeOp | ShardOp) or op.kind == "Cast":
        return True
    moves = op.get_trait(MovesData)
    is_plain = not (communicates(op) or op.kind.startswith("Gather"))
    return moves is not None and moves.operands == 1 and is_plain


def _in_order(block: Block, turns: Dim) -> Iterator[tuple[Op, Dim]]:
    """The ops that run, each with how often. Of an If, they are those of its longest branch."""
    for op in block_ops(block):
        if op.regions:
            longest = max(op.regions, key=lambda region: sum(1 for _ in walk(region.block)))
            if any(each.results and not isinstance(each, ConstantOp) for each in nested_ops(op)):
                yield from _in_order(longest.block, turns * _turns_of(op))
        yield op, turns


def _turns_of(op: Op) -> Dim:
    """One, unless the types tell."""
    if op.kind == "Loop" and (count := dims_of(op.input(0))):
        return count[0]
    if op.kind == "Scan" and (shape := stated_dims(op.operands[-1])):
        axis: int = op.attr("scan_input_axes", (0,))[-1]
        return shape[axis] or 1
    return 1
