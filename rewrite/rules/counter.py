"""Numbers the rewrites of a run, and stops them at a limit, so that a fault can be bisected."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class RewriteCounter:
    """A rewrite is the start of a pass, or one firing of a rule within it."""

    limit: int | None = None
    applied: list[str] = field(default_factory=list[str])
    """What each did, in words."""

    @property
    def is_spent(self) -> bool:
        return self.limit is not None and len(self.applied) >= self.limit

    def __str__(self) -> str:
        if not self.applied:
            return "no rewrite was applied"
        return f"the last rewrite was number {len(self.applied)}: {self.applied[-1]}"
