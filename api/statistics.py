"""Notes what each pass changes and costs."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ..ir.graph import graphs, walk
from ..rewrite.passes import Session


@dataclass(frozen=True)
class PassRecord:
    name: str
    seconds: float
    before: Counter[str]
    after: Counter[str]
    summaries: list[str]
    fired: Counter[str]

    def lines(self) -> Iterator[str]:
        sizes = f"{self.before.total()} -> {self.after.total()} ops"
        yield f"{self.name}: {sizes} in {self.seconds:.3f} s"
        changes = {kind: self.after[kind] - self.before[kind] for kind in self.before | self.after}
        yield from (f"{change:+7}  {kind}" for kind, change in sorted(changes.items()) if change)
        yield from (f"{count:7}  rule {rule}" for rule, count in self.fired.most_common())


class PassLog:
    """Follows a module from before its first pass."""

    def __init__(self, module: ModuleOp, session: Session) -> None:
        self._module, self.session = module, session
        self.passes: list[PassRecord] = []

    @contextmanager
    def running(self, name: str) -> Generator[None]:
        summaries, rules = self.session.summaries, self.session.rules
        before, said, fired = self._kinds(), len(summaries), rules.fired.copy()
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self.passes.append(
            PassRecord(name, seconds, before, self._kinds(), summaries[said:], rules.fired - fired)
        )

    def _kinds(self) -> Counter[str]:
        return Counter(op.kind for graph in graphs(self._module) for op in walk(graph.block))

    def __str__(self) -> str:
        lines = (line for record in self.passes for line in record.lines())
        return "\n".join(["Pass statistics report", *lines])
