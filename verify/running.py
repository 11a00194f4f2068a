"""Opens plans for verification, in memory that does not grow with the model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Final, Protocol

from ..runtime.model import read_model, side_file
from ..runtime.on_demand import OnDemand, Watcher
from ..runtime.plan import Plan
from ..runtime.runner import Runner
from ..runtime.steps import Values
from ..runtime.trainer import Trainer

HELD_BYTES = 256 << 20
"""Up to this size, a model runs with all its weights at hand, as it will for its user."""
PLAINLY: Final[Mapping[str, Any]] = {"prepack": False, "optimize": False, "use_mpi": False}


class Reporter(Protocol):
    def __call__(self, done: int, total: int, part: str = "") -> None:
        """Be told the bytes of weights that one `part` of the work has read, and their total."""


def options_for(plan: Plan, report: Reporter | None = None, what: str = "") -> dict[str, Any]:
    """Those of a `Runner` with all ranks in this process, and no second copy of the weights."""
    if plan.memory is None and stored_bytes(plan) > HELD_BYTES:
        return {**PLAINLY, "on_demand": OnDemand(report and partial(report, part=what))}
    return dict(PLAINLY)


def open_runner(plan: Plan, report: Reporter | None = None, what: str = "") -> Runner:
    """For a training step, each run is a whole step."""
    return (_WholeSteps if plan.trains else Runner)(plan, **options_for(plan, report, what))


def stored_bytes(plan: Plan) -> int:
    models = set(plan.ranks)
    sides = {side_file(t, path) for path in models for t in read_model(path).graph.initializer}
    return sum(path.stat().st_size for path in models | sides if path and path.is_file())


class WatchedRunner(Runner):
    """Runs a node at a time, whatever the model's size."""

    def __init__(self, plan: Plan, report: Reporter | None = None, what: str = "") -> None:
        self._asked = OnDemand(report and partial(report, part=what))
        super().__init__(plan, **PLAINLY, on_demand=self._asked)

    def run_watched(self, feeds: Mapping[str, Any], watcher: Watcher) -> dict[int, Values]:
        self._asked.watcher = watcher
        return self.run_ranks(feeds)


class _WholeSteps(Trainer):
    """Every micro-batch of a step is the same."""

    def _step(self, feeds: Mapping[str, Any]) -> dict[int, Values]:
        for _ in range(self.accumulation - 1):
            super()._step(feeds)
        return super()._step(feeds)
