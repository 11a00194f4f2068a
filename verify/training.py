"""Verifies a training step by taking several: later outputs depend on the updates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

from ..runtime.plan import Plan
from ..runtime.steps import Values
from ..runtime.trainer import Trainer
from .feeds import Sample

STEPS: Final = 3


class WholeSteps(Trainer):
    """A run is a whole step, in which every micro-batch is the same."""

    def run_ranks(self, feeds: Mapping[str, Any]) -> dict[int, Values]:
        for _ in range(self.accumulation - 1):
            super().run_ranks(feeds)
        return super().run_ranks(feeds)


def successive_steps(source: Plan, sample: Sample) -> list[Sample]:
    """What the source gives from its initial state, step after step on one batch."""
    with WholeSteps(source, use_mpi=False) as trainer:
        return [
            Sample(sample.feeds, trainer.run(sample.feeds), f"{sample.description}, step {count}")
            for count in range(1, STEPS + 1)
        ]
