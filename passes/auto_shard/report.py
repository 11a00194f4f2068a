"""The layouts that `auto-shard` liked best, as data and as a summary."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.passes import ModulePass

from ...base.load import Load
from ...base.machine import Machine
from ...base.registry import registry
from ...base.wording import counted
from ...rewrite.passes import Pass
from ...rewrite.pipeline import format_pass
from ..estimate.wording import format_ms, format_rate
from .search import Candidate


@dataclass(frozen=True)
class Command:
    """What the user asked for, from which every line that is printed for them is made."""

    machine: Machine
    load: Load
    pipeline: Sequence[ModulePass]

    def passes(self, instead: Sequence[str], *, and_search: bool = False) -> str:
        """The flag with these passes in the place of `auto-shard`, or else before it."""
        passes: list[str] = []
        for each in self.pipeline:
            if is_search := each.name == "auto-shard":
                passes += instead
            is_listed = each.name in registry().passes and (and_search or not is_search)
            if isinstance(each, Pass) and is_listed:
                passes.append(format_pass(each))
        return f"--pass={shlex.quote(','.join(passes))}"

    def flags(self, candidate: Candidate, *further: str) -> str:
        """Those that give this layout and its estimate, without a search."""
        words = [self.passes([*candidate.layout.passes(), *further])]
        if (machine := self.machine.only(candidate.layout.seats)) is not self.machine:
            words += ["--machine", shlex.quote(str(machine))]
        if candidate.forecast.load != self.load:
            words += ["--load", str(candidate.forecast.load)]
        return " ".join(words)

    def devices(self, candidate: Candidate) -> str:
        text = self.machine.describe(candidate.layout.seats)
        return (
            text
            if len(candidate.replicas) == 1
            else f"{len(candidate.replicas)} replicas of {text}"
        )


@dataclass(frozen=True)
class Choice(Command):
    """What `auto-shard` adds to the session's results."""

    aim: str
    priced: int
    good: Sequence[Candidate]
    """The best of those that fit and are fast enough. The first was applied."""

    def summary(self, count: int) -> str:
        machine, chosen = self.machine, self.good[0]
        lines = [
            f"auto-shard on {machine.describe(machine.usable)} for {self.load}: "
            f"the best of {counted(self.priced, 'layout')} for {self.aim}"
        ]
        for number, each in enumerate(self.good[:count], 1):
            found = each.forecast
            lines.append(
                f"{number}. {self.devices(each)}: first token {format_ms(found.first_token)}, then "
                f"{format_ms(found.token)}; {format_rate(each.tokens_per_second)} tokens/s; "
                f"memory {found.fullness:.0%} full"
            )
            lines.append(f"   {self.flags(each)}")
        if chosen.devices < len(machine.devices) or len(chosen.replicas) > 1:
            places = " and on ".join(",".join(map(str, seats)) for seats in chosen.replicas)
            what = "a copy of the plan" if chosen.replicas[1:] else "the plan"
            lines.append(f"run {what} on device{'s' * (len(chosen.layout.seats) > 1)} {places}")
        return "\n  ".join(lines)
