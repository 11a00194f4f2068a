"""Applies the rule files that the user names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..base.errors import MeshwrightError, Place
from ..ir.edit import remove_dead
from ..ir.graph import GraphOp
from ..rewrite.passes import Pass, Session
from ..rewrite.rules import RuleSet, apply_rules


@dataclass(frozen=True)
class UserRules(Pass):
    """Applies the files given with `--rules` until none of their rules fires."""

    name = "rules"
    is_local = True
    sets: tuple[RuleSet, ...] = ()

    @classmethod
    def load(cls, paths: Iterable[Path]) -> UserRules:
        """Reads and checks the files, so that a fault shows before any model is read."""
        sets = tuple(map(RuleSet, dict.fromkeys(paths)))
        first: dict[str, Path] = {}
        for each in sets:
            if not each.rules:
                raise MeshwrightError("the file has no rule", Place(str(each.path)))
            for rule in each.rules:
                if first.setdefault(rule.name, each.path) != each.path:
                    raise rule.text.error(f"{first[rule.name]} has a rule named {rule.name} too")
        return cls(sets)

    @property
    def names(self) -> list[str]:
        return [name for each in self.sets for name in each.names]

    def around(self, passes: Sequence[Pass]) -> list[Pass]:
        """A pipeline with these rules before its first pass and after every pass."""
        if not self.sets:
            return list(passes)
        return [self, *(step for instance in passes for step in (instance, self))]

    def run(self, graph: GraphOp, session: Session) -> None:
        if apply_rules(list(self.sets), graph, session.rules):
            remove_dead(graph)
        for name in self.names:
            fault = session.rules.faults.get(name)
            if fault is not None and fault not in session.diagnostics:
                session.diagnostics.append(fault)
