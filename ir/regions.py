"""One interface for ops with regions: which values they hand on, and which decide what runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from xdsl.ir import Block, OpTraits, SSAValue, SSAValues
from xdsl.traits import Pure

from .factors import Factor, FactorMap, HasFactors, Layout, NoFactorsError, Role, ranked
from .graph import block_ops
from .op import Op
from .traits import Hook


class Slot(NamedTuple):
    """One of the inputs of an op with regions, or of the return of one of its regions."""

    op: Op
    position: int

    @property
    def value(self) -> SSAValue:
        return cast("SSAValue", self.op.input(self.position))


def _edge_factors(op: Op) -> FactorMap:
    """All ends share their dims. One that is not the same in all of them cannot be divided."""
    edge = cast("Edge", op)
    ends = [(v, edge.attrs.get("unstack")) for v in edge.operands]
    ends += [(v, edge.attrs.get("stack")) for v in edge.results]
    shapes = [list(ranked(value)) for value, _ in ends]
    steps = [
        None if axis is None else (axis % len(shape), Factor(shape.pop(axis), Role.WHOLE))
        for (_, axis), shape in zip(ends, shapes, strict=True)
    ]
    if not edge.results or len(set(map(len, shapes))) != 1:
        raise NoFactorsError
    shared = [
        Factor(sizes[0]) if len(set(sizes)) == 1 and sizes[0] is not None else None
        for sizes in zip(*shapes, strict=True)
    ]
    layouts: list[Layout] = []
    for shape, step in zip(shapes, steps, strict=True):
        layout = [f or Factor(size, Role.WHOLE) for f, size in zip(shared, shape, strict=True)]
        if step is not None:
            layout.insert(*step)
        layouts.append(layout)
    return FactorMap(layouts[: len(edge.slots)], layouts[len(edge.slots) :])


class Edge(Op):
    """Values that an op with regions hands on: its results take one of its inputs' values.

    An edge is in no block and uses nothing, but an analysis can read it as an op with a row. An
    edge with `unstack` gives one slice along that axis on each turn, and one with `stack` joins
    all turns along it. An edge with no results is a condition or a count: it decides what runs.
    """

    name = "onnx.edge"
    traits = OpTraits(lambda: (Pure(), HasFactors(_edge_factors)))

    def __init__(
        self, owner: Op, slots: Sequence[Slot], targets: Sequence[SSAValue] = (), **axes: int
    ) -> None:
        super().__init__(location=owner.location)
        self.owner, self.results = owner, SSAValues(cast("Any", targets))
        self.kind = owner.kind  # pyright: ignore[reportAttributeAccessIssue]
        self.idle = [slot for slot in slots if slot.value in targets]
        """Where a loop hands a value back as it came, which asks nothing of that value."""
        self.slots = [slot for slot in slots if slot not in self.idle]
        for name, axis in axes.items():
            self.set_attr(name, axis)

    @property
    def enters(self) -> bool:
        """Whether it gives a region an argument."""
        return any(isinstance(target.owner, Block) for target in self.results)

    @property
    def is_carried(self) -> bool:
        """Whether each turn of a loop hands it to the next. It then gives argument and result."""
        return len(self.results) == 2

    @property
    def operands(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.reads()

    @operands.setter
    def operands(self, _: Sequence[SSAValue]) -> None:
        """xDSL's constructor sets these, but an edge reads them from its slots."""

    @property
    def inputs(self) -> list[SSAValue | None]:
        return list(self.reads())

    def reads(self) -> list[SSAValue]:
        return [slot.value for slot in self.slots]

    def set_input(self, index: int, value: SSAValue | None) -> None:
        op, position = self.slots[index]
        op.set_input(position, value)


class HasEdges(Hook[Callable[[Op], list[Edge]]]):
    """All that goes into, out of and round the op's regions. Without it they are a black box."""


def edges_of(op: Op) -> list[Edge]:
    trait = op.get_trait(HasEdges)
    return trait.function(op) if trait else []


def slot_of(op: Op, index: int) -> Slot:
    """Where an input of an op or an edge is in the graph."""
    return op.slots[index] if isinstance(op, Edge) else Slot(op, index)


def open_blocks(block: Block) -> Iterator[Block]:
    """`block`, and those below it that edges lead into."""
    yield block
    for op in block_ops(block):
        if op.regions and op.has_trait(HasEdges):
            for region in op.regions:
                yield from open_blocks(region.block)


def open_ops(block: Block) -> list[Op]:
    """The ops of `open_blocks`, block by block."""
    return [op for each in open_blocks(block) for op in block_ops(each)]


def open_values(block: Block) -> list[SSAValue]:
    """The arguments and results in `open_blocks`."""
    values: list[SSAValue] = []
    for each in open_blocks(block):
        values += each.args
        values += [result for op in block_ops(each) for result in op.results]
    return values
