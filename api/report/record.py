"""Notes what each pass changes and costs, and what the final program holds and sends."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...base.dims import Dim, on_rank, substitute, symbols
from ...dialects.collective.ops import MeshOp, communicates
from ...ir.graph import GraphOp, graphs, walk
from ...ir.types import type_of
from ...passes.analysis.graph_facts import GraphFacts
from ...passes.sharding.pipeline import weight_bytes
from ...rewrite.passes import Session


@dataclass(frozen=True)
class PassRecord:
    name: str
    seconds: float
    before: Counter[str]
    after: Counter[str]
    summaries: list[str]


@dataclass
class Traffic:
    """The calls of one collective over one mesh axis."""

    calls: int = 0
    bytes: Dim = 0
    """The size of what a rank passes to them, in all."""
    complete: bool = True


class Recorder:
    """Follows a module from before its first pass."""

    def __init__(self, module: ModuleOp, session: Session) -> None:
        self._module, self.session = module, session
        self.passes: list[PassRecord] = []
        self.matmuls: list[str] = []
        """The source's weight matmuls, in order."""
        self.bytes_before = 0
        self.mesh: dict[str, int] = {}
        self.weights: list[int] = []
        self.traffic: dict[tuple[str, str], Traffic] = {}
        self.positions: list[dict[str, int]] = []
        for graph in graphs(module)[:1]:
            self.bytes_before = max(weight_bytes(graph))
            self.matmuls = [op.label for op in GraphFacts(graph).weight_index]

    @contextmanager
    def running(self, name: str) -> Generator[None]:
        module, summaries = self._module, self.session.summaries
        before, said, start = _kinds(module), len(summaries), time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self.passes.append(PassRecord(name, seconds, before, _kinds(module), summaries[said:]))

    def finish(self) -> None:
        for graph in graphs(self._module)[:1]:
            self.mesh, self.weights = dict(graph.axes), weight_bytes(graph)
            self.positions = [graph.mesh.position(rank) for rank in range(graph.mesh.ranks)]
            self._count_traffic(graph)

    def _count_traffic(self, graph: GraphOp) -> None:
        for op in walk(graph.block):
            if communicates(op) and isinstance(op, MeshOp):
                key = (op.name.removeprefix("collective."), op.over)
                entry, kind = self.traffic.setdefault(key, Traffic()), type_of(op.operands[0])
                entry.calls += 1
                entry.complete &= kind.size is not None
                entry.bytes += (kind.size or 0) * max(kind.dtype.bits // 8, 1)

    def symbols(self) -> list[str]:
        return sorted({name for entry in self.traffic.values() for name in symbols(entry.bytes)})

    def sent(self, rank: int, sizes: dict[str, Any]) -> int:
        """The bytes that a rank passes to collectives in one step, at these symbol sizes."""
        total: Dim = sum(entry.bytes for entry in self.traffic.values())
        size = substitute(on_rank(total, self.positions[rank]), sizes)
        return size if isinstance(size, int) else 0


def _kinds(module: ModuleOp) -> Counter[str]:
    return Counter(op.kind for graph in graphs(module) for op in walk(graph.block))
