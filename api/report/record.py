"""Notes what each pass changes and costs, and what the final program holds and sends."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...base.dims import Dim, on_rank, substitute, symbols
from ...dialects.collective.ops import MeshOp, communicates
from ...ir.graph import GraphOp, Mesh, walk
from ...ir.stages import models, whole_mesh
from ...ir.types import type_of
from ...passes.analysis.graph_facts import GraphFacts
from ...passes.sharding.pipeline import weight_bytes
from ...rewrite.passes import Session
from ..statistics import PassLog


@dataclass
class Traffic:
    """The calls of one collective over one mesh axis."""

    calls: int = 0
    bytes: Dim = 0
    """The size of what a rank passes to them, in all."""
    complete: bool = True


class Recorder(PassLog):
    """Also takes the measure of the module before its first pass, and after its last."""

    def __init__(self, module: ModuleOp, session: Session) -> None:
        super().__init__(module, session)
        self.matmuls: list[str] = []
        """The source's weight matmuls, in order."""
        self.bytes_before = 0
        self.mesh: dict[str, int] = {}
        self.weights: list[int] = []
        self.traffic: dict[tuple[str, str, int], Traffic] = {}
        """By collective, axis and stage."""
        self.positions: list[dict[str, int]] = []
        self.stage_axis: str | None = None
        stages = _first_model(module)
        self.bytes_before = sum(max(weight_bytes(graph)) for graph in stages)
        self.matmuls = [op.label for graph in stages for op in GraphFacts(graph).weight_index]

    def finish(self) -> None:
        for index, graph in enumerate(_first_model(self._module)):
            self.mesh, self.stage_axis = whole_mesh(graph), graph.stage and graph.stage.over
            self.weights += weight_bytes(graph)
            self._count_traffic(graph, index)
        self.positions = [*map(Mesh(self.mesh).position, range(len(self.weights)))]

    def _count_traffic(self, graph: GraphOp, stage: int) -> None:
        for op in walk(graph.block):
            if communicates(op) and isinstance(op, MeshOp):
                key = (op.name.removeprefix("collective."), op.over, stage)
                entry, kind = self.traffic.setdefault(key, Traffic()), type_of(op.operands[0])
                entry.calls += 1
                entry.complete &= kind.size is not None
                entry.bytes += (kind.size or 0) * max(kind.dtype.bits // 8, 1)

    def symbols(self) -> list[str]:
        return sorted({name for entry in self.traffic.values() for name in symbols(entry.bytes)})

    def sent(self, rank: int, sizes: dict[str, Any]) -> int:
        """The bytes that a rank passes to collectives in one step, at these symbol sizes."""
        own = self.positions[rank].get(self.stage_axis or "", 0)
        total: Dim = sum(entry.bytes for (*_, at), entry in self.traffic.items() if at == own)
        size = substitute(on_rank(total, self.positions[rank]), sizes)
        return size if isinstance(size, int) else 0


def _first_model(module: ModuleOp) -> list[GraphOp]:
    return next(iter(models(module)), list[GraphOp]())
