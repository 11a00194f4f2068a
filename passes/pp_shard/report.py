"""What the stages hold and pass on: as plain data, as a summary, and as warnings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Final

from ...base.amounts import format_bytes
from ...base.shares import Shares, fractions
from ...base.wording import counted, some
from ...ir.graph import GraphOp
from ...ir.stages import output_types
from ...rewrite.passes import Session
from ..sharding.pipeline import weight_bytes
from .profile import Profile

_UNEVEN: Final = 1.5
"""How many times its share of the weights or of the time a stage may have without a warning."""


@dataclass(frozen=True)
class StageNote:
    span: str
    """Its first and last products."""
    weights: int
    """The bytes on its heaviest rank."""
    time: float
    """Its share of a step, by the cost analysis."""
    sends: list[str]
    """What it returns for later stages, with the types."""
    largest: str
    """The op with most weights."""


@dataclass(frozen=True)
class StagesReport:
    """What `pp-shard` adds to the session's results."""

    model: str
    stages: list[StageNote]
    weights_before: int
    shared_states: list[str]

    @staticmethod
    def of(profile: Profile, edges: Sequence[int], graphs: Sequence[GraphOp]) -> StagesReport:
        backbone, elapsed, notes = profile.backbone, profile.elapsed, list[StageNote]()
        results = set(backbone.graph.terminator.names)
        for (start, stop), graph in zip(pairwise(edges), graphs, strict=True):
            ops = backbone.ops[start:stop]
            named = [op for op in ops if op in backbone.products] or ops
            span = " ... ".join(op.label for op in dict.fromkeys([named[0], named[-1]]))
            time = float((elapsed[stop] - elapsed[start]) / (elapsed[-1] or 1))
            sends = [f"{n}: {kind}" for n, kind in output_types(graph).items() if n not in results]
            largest = max(ops, key=profile.stored).label
            notes.append(StageNote(span, max(weight_bytes(graph)), time, sends, largest))
        spans = {state.input: profile.span(state) for state in backbone.states}
        shared = [name for name, at in spans.items() if any(at.start <= e < at.stop for e in edges)]
        whole = backbone.graph
        return StagesReport(whole.sym_name, notes, max(weight_bytes(whole)), shared)

    def tell(self, session: Session, shares: Shares) -> None:
        count, before = len(self.stages), max(self.weights_before, 1)
        is_further = any(each.model != self.model for each in session.results_of(StagesReport))
        lines = [f"pp-shard into {counted(count, 'stage')}{f' of {self.model}' * is_further}:"]
        for index, note in enumerate(self.stages):
            lines.append(
                f"stage {index}: {format_bytes(note.weights)} ({note.weights / before:.0%} of "
                f"{format_bytes(self.weights_before)}), {note.time:.0%} of the time: {note.span}"
            )
            lines += [f"  passes on {some(note.sends)}"] if note.sends else []
        session.results.append(self)
        session.summaries.append("\n  ".join(lines))
        parts = zip(self.stages, fractions(shares), strict=True)
        loads = [max(note.weights / before, note.time) / part for note, part in parts]
        if max(loads) > _UNEVEN:
            note = self.stages[index := loads.index(max(loads))]
            session.warn(
                None,
                f"pp-shard: the stages are uneven: stage {index} of {count} has "
                f"{note.weights / before:.0%} of the weights and {note.time:.0%} of the time; its "
                f"largest op is {note.largest}, and a stage holds whole ops and all that they read",
            )
        if self.shared_states:
            session.warn(
                None,
                f"pp-shard: several stages use the state {some(self.shared_states)}, so it passes "
                "between them at every step, and they cannot work at the same time",
            )
