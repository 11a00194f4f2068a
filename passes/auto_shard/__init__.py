"""The `auto-shard` pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final, Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from ...base.errors import MeshwrightError, UsageError
from ...base.wording import counted
from ...ir.graph import graphs, sharded_axes
from ...rewrite.passes import Pass, Session
from ...rewrite.pipeline import parse_pipeline
from ..estimate import estimate_module, linked_models
from ..estimate.points import default_load
from ..estimate.wording import format_ms
from .advice import refusal
from .report import Choice, Command
from .search import Candidate, Goal, Search

_ATTEMPTS: Final = 4
"""How many layouts are applied in turn, while their exact estimates disappoint."""
_REPORTED: Final = 12


@dataclass(frozen=True)
class AutoShard(Pass):
    """Chooses a layout for `--machine` and `--load`, and applies it.

    It prints the best few, each with the explicit passes that give it. A pipeline holds this pass
    back as it does `pp-shard`. See [Choosing a layout](auto-shard.md).

    `tp-shard{sequence}` and `cp-shard` are tried when prompts or caches take over a fifth of the
    time or memory. For throughput it takes as many requests as fit, up to 256 for each stage.

    goal: the shortest time for a request, the most tokens a second, or the fewest devices.
    token-ms: the longest time between two tokens that is acceptable.
    first-token-ms: the same for the first token.
    ranks: the ranks of the plan; by default --ranks, else as many as serve the goal.
    show: how many layouts to print.
    """

    name = "auto-shard"
    makes_stages = True

    goal: Literal["latency", "throughput", "fewest"] = "latency"
    token_ms: float | None = None
    first_token_ms: float | None = None
    ranks: int | None = None
    show: int = 3

    def __post_init__(self) -> None:
        for key in ("token_ms", "first_token_ms", "ranks", "show"):
            if (value := getattr(self, key)) is not None and not value > 0:
                raise MeshwrightError(f"{self.name}: {key.replace('_', '-')} must be above 0")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not isinstance(session := ctx, Session) or (machine := session.machine) is None:
            raise UsageError(f"{self.name} needs --machine, as in --machine 4xh100")
        for graph in graphs(op):
            if graph.mesh.ranks > 1 or graph.stage or graph.memory or sharded_axes(graph):
                raise graph.error(
                    f"{self.name} needs a model that no pass has divided or scheduled"
                )
        if (ranks := self.ranks or session.ranks) is not None:
            machine.seats(ranks)
        limits = ((ms or math.inf) / 1e3 for ms in (self.first_token_ms, self.token_ms))
        whole = [graph for [graph] in linked_models(op)]
        load = session.load or default_load(whole[0].generation)
        search = Search(whole, load, Goal(self.goal, *limits), session)
        if not (found := search.candidates(machine, ranks)):
            raise MeshwrightError(f"{self.name}: no pass can divide the model over {ranks} ranks")
        command, priced = Command(machine, load, session.pipeline or [self]), len(found)
        said, tried = len(session.summaries), list[Candidate]()
        while True:
            if not found[0].forecast.fits:
                raise MeshwrightError(refusal(search, command, found, ranks))
            self._check_speed(search, found[0])
            exact, is_applied = _try(found, op, session, search)
            found[0] = exact
            if is_applied:
                break
            tried.append(exact)
            if len(tried) == _ATTEMPTS:  # No further one is taken on trust.
                found = tried + [c for c in found[1:] if not search.goal.accepts(c.forecast)]
            found.sort(key=search.rank)
        best = _distinct(found, search.goal)[: max(self.show, _REPORTED)]
        aim = {"fewest": "the fewest devices"}.get(self.goal, self.goal)
        choice = Choice(machine, load, command.pipeline, aim, priced, best)
        session.results += [choice, exact.forecast]
        session.summaries.insert(said, choice.summary(self.show))

    def _check_speed(self, search: Search, best: Candidate) -> None:
        nearest = best.forecast
        if search.goal.slowness(nearest) > 1:
            raise MeshwrightError(
                f"{self.name}: no layout is that fast for {search.load}; the nearest, on "
                f"{counted(best.devices, 'device')}, has its first token after "
                f"{format_ms(nearest.first_token)} and then one every {format_ms(nearest.token)}; "
                f"try narrower weights, {'fewer requests, ' * (search.load.requests > 1)}"
                "or more or faster devices"
            )


def _try(
    found: Sequence[Candidate], module: ModuleOp, session: Session, search: Search
) -> tuple[Candidate, bool]:
    """Apply the first layout, and price what comes of it.

    If that is no good, or falls behind the next one, the module is put back.
    """
    candidate = found[0]
    expected, saved = candidate.forecast, [graph.clone() for graph in graphs(module)]
    trial = replace(session, diagnostics=[], summaries=[], results=[])
    for instance in parse_pipeline(",".join(candidate.layout.passes())):
        instance.apply(trial, module)
    machine = expected.machine.only(candidate.layout.seats)
    exact = estimate_module(module, machine, expected.load, session.sizes)
    candidate = replace(candidate, forecast=exact)
    is_beaten = any(search.is_clearly_better(rival, candidate) for rival in found[1:2])
    if is_good := search.goal.accepts(exact) and not is_beaten:
        session.diagnostics += trial.diagnostics
        session.summaries += trial.summaries
        session.results += trial.results
    else:
        for graph in graphs(module):
            module.body.block.erase_op(graph)
        module.body.block.add_ops(saved)
    return candidate, is_good


def _distinct(found: Sequence[Candidate], goal: Goal) -> list[Candidate]:
    """The good ones, each layout with its best number of replicas only."""
    best: dict[object, Candidate] = {}
    for each in found:
        if goal.accepts(each.forecast):
            best.setdefault(replace(each.layout, shares=()), each)
    return list(best.values())
