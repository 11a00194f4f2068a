"""The `memory` section of a plan: the events of a lowered graph, in the names of its files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import structs

from ..base.dims import Expr
from ..base.plan import MemoryFigures, MemorySection, ScheduleEntry, StateEntry
from ..base.weights import Leaf, Weight
from ..dialects.memory.ops import EventOp
from ..dialects.tensor.standard import OnnxOp
from ..ir.core_ops import CustomOp
from ..ir.graph import GraphOp, ops_of
from ..ir.op import Op
from ..ir.query import weight_of
from .program import OnnxProgram
from .side_file import stays_inline


class _Load(NamedTuple):
    name: str
    weight: Weight
    entry: ScheduleEntry
    readers: tuple[int, ...]
    event: int


class _ScheduleBuilder:
    def __init__(self, graph: GraphOp, program: OnnxProgram) -> None:
        self.names = program.names
        events = ops_of(graph, EventOp)
        self.variables = {op.operands[0] for op in events if op.action == "variable"}
        self.upload = ScheduleEntry("upload")
        self.entries = [self.upload, ScheduleEntry("main")]
        self.state: dict[str, StateEntry] = {}
        self.events = 0
        self.loads: dict[Leaf, list[_Load]] = {}
        self.served: dict[str, int] = {}
        """For each initializer, the event of its latest load."""

    def add(self, op: Op) -> None:
        if isinstance(op, EventOp):
            self.events += 1
            self._act(op)
        elif isinstance(op, OnnxOp | CustomOp):
            for value in op.reads():
                if (weight := weight_of(value)) is not None:
                    self._serve(self.names[value], weight)
            entry = self._open(not self.entries[-1].store)
            entry.until = next((self.names[v] for v in op.results if v in self.names), entry.until)

    def _open(self, can_continue: bool) -> ScheduleEntry:
        if not can_continue:
            last = self.entries[-1]
            self.entries.append(ScheduleEntry(last.context, last.phase, last.activations))
        return self.entries[-1]

    def _act(self, op: EventOp) -> None:
        # Lowering may have found that an activation is an input or a constant, which never moves.
        computed = {value for value in op.operands if isinstance(value.owner, OnnxOp | CustomOp)}
        names = [self.names[v] for v in op.operands if v in computed or v in self.variables]
        if op.action == "enter":
            self.entries.append(ScheduleEntry(op.attr("context"), op.phase, op.activations))
        elif op.action == "store":
            self.entries[-1].store += names
        elif op.action == "variable":
            facts = {**op.attr("facts"), "versions": names[1:]}
            if facts.pop("resident"):
                self.upload.load.append(names[0])
            if "shape" in facts:
                facts["shape"] = [str(d) if isinstance(d, Expr) else d for d in facts["shape"]]
            self.state[names[0]] = StateEntry(**facts)
        else:
            entry = self._open(self.entries[-1].until is None and not self.entries[-1].store)
            entry.load += names
            if (weight := op.value) is not None:
                load = _Load(op.attr("name"), weight, entry, op.attr("readers"), self.events)
                for leaf in set(weight.leaves()):
                    self.loads.setdefault(leaf, []).append(load)

    def _serve(self, name: str, weight: Weight) -> None:
        """Lowering may have repacked a weight: it then moves when the one it came from did."""
        related = [load for leaf in set(weight.leaves()) for load in self.loads.get(leaf, ())]

        def closeness(load: _Load) -> tuple[bool, bool, int]:
            is_same = load.weight == weight or load.name == name
            return is_same, self.events in load.readers, load.event

        load = max(related, key=closeness, default=None)
        if load is None and name not in self.served and not stays_inline(weight):
            self.served[name] = 0
            self.upload.load.append(name)
        elif load is not None and self.served.get(name, -1) not in (0, load.event):
            self.served[name] = 0 if load.entry.context == "upload" else load.event
            load.entry.load.append(name)


def memory_section(graph: GraphOp, program: OnnxProgram) -> MemorySection | None:
    if graph.memory is None:
        return None
    builder = _ScheduleBuilder(graph, program)
    for op in graph.ops:
        builder.add(op)
    return MemorySection(
        **structs.asdict(graph.memory),
        tensorrt_weight_streaming_budget=graph.memory.resident,
        accumulation=graph.accumulation if builder.state else None,
        state=builder.state,
        schedule=[entry for entry in builder.entries if entry.load or entry.until or entry.store],
    )


def staged_section(sections: Sequence[MemorySection | None]) -> MemorySection | None:
    """The section of a pipeline, with the most that a stage needs and the sizes that all allow."""
    if not (stages := [section for section in sections if section is not None]):
        return None
    shapes: dict[str, int] = {}
    for name, size in (item for stage in stages for item in (stage.shapes or {}).items()):
        shapes[name] = min(size, shapes.get(name, size))
    figures: dict[str, Any] = {
        key: max((n for stage in stages if (n := getattr(stage, key)) is not None), default=None)
        for key in MemoryFigures.__struct_fields__
        if key != "shapes"
    }
    return MemorySection(**figures, shapes=shapes or None, schedule=[], stages=stages)
