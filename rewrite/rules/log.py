"""What the user asks of the rules in one run, and what the rules did."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Final

from ...base.errors import Diagnostic, Place
from ...ir.op import Op
from .counter import RewriteCounter

_SHOWN_MISSES: Final = 3


@dataclass(frozen=True)
class Miss:
    """Why a rule did not fire at one op, and which part of the rule says so."""

    progress: int
    op: Place
    part: Place
    reason: str


@dataclass
class RuleLog:
    disabled: frozenset[str] = frozenset()
    explained: frozenset[str] = frozenset()
    fired: Counter[str] = field(default_factory=Counter[str])
    misses: dict[str, dict[Op, Miss]] = field(default_factory=dict[str, dict[Op, Miss]])
    """For each explained rule that has run, the last miss at each op."""
    faults: dict[str, Diagnostic] = field(default_factory=dict[str, Diagnostic])
    """For each rule that built an invalid op, and so did not fire there, the first such fault."""
    declined: dict[Op, str] = field(default_factory=dict[Op, str])
    """Why a rule that had matched at an op was refused, the last time that the op was tried."""
    counter: RewriteCounter | None = None
    """Is told of each firing, and may forbid more. Lowering has none, since it must finish."""

    def table(self) -> str:
        """How often each rule fired."""
        rows = [f"{count:7}  {name}" for name, count in self.fired.most_common()]
        return "\n".join(["  fired  rule", *rows]) if rows else "no rule fired"

    def explanations(self) -> list[Diagnostic]:
        """For each explained rule, the places where it came closest to firing."""
        remarks: list[Diagnostic] = []
        for name in sorted(self.explained):
            misses = sorted(self.misses.get(name, {}).values(), key=lambda miss: -miss.progress)
            remarks.append(Diagnostic("remark", f"rule {name} {self._outcome(name, len(misses))}"))
            distinct: dict[Place, Miss] = {}
            for miss in misses:
                distinct.setdefault(miss.part, miss)
            for miss in list(distinct.values())[:_SHOWN_MISSES]:
                text = f"{name} did not fire at {miss.op.node}: {miss.reason}"
                remarks.append(Diagnostic("remark", text, miss.part))
        return remarks

    def _outcome(self, name: str, misses: int) -> str:
        if name in self.disabled:
            return "is disabled"
        if name not in self.misses:
            return "did not run: no pass in the pipeline uses it"
        if not misses and not self.fired[name]:
            return "did not fire: the graph has no op of the kind that it starts from"
        return f"fired at {self.fired[name]} of the {self.fired[name] + misses} ops it was tried at"
