"""Compares the outputs of a whole run with the source's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ..base.dtypes import Array
from ..base.errors import MeshwrightError, Place
from ..runtime.runner import Runner
from ..runtime.steps import Values
from . import comparison
from .feeds import Sample
from .outcome import VerificationError


@dataclass(frozen=True)
class OutputCheck:
    """With no `tolerance`, errors are only measured, but NaN must still be in the same places."""

    tolerance: float | None
    exact_integers: bool = False
    lossy: bool = False

    def errors(self, runner: Runner, sample: Sample) -> dict[str, float]:
        """Each output's error, if all are within the tolerance."""
        errors: dict[str, float] = {}
        results = run_on(runner, sample, runner.run_ranks)
        scales = {
            name: [comparison.scale_of(each, self.lossy) for each in comparison.tensors_in(whole)]
            for name, whole in sample.expected.items()
        }
        for name, rank, actual, expected in pairs(runner, sample, results):
            error = comparison.worst(
                map(
                    partial(comparison.difference, lossy=self.lossy), actual, expected, scales[name]
                )
            )
            exact = not any(map(comparison.is_inexact, expected))
            limit = 0 if exact and self.exact_integers else self.tolerance
            if error == math.inf or (limit is not None and error > limit):
                raise mismatch(
                    runner, sample, f"output {name}", rank, _too_far(error, limit, exact)
                )
            errors[name] = max(error, errors.get(name, 0))
        return errors


def run_on(
    runner: Runner, sample: Sample, run: Callable[[Values], dict[int, Values]]
) -> dict[int, Values]:
    if list(runner.outputs) != list(sample.expected) and not sample.is_partial:
        raise VerificationError(
            f"verification failed: the outputs are {list(runner.outputs)}, "
            f"but the source's are {list(sample.expected)}"
        )
    try:
        return run(sample.feeds)
    except MeshwrightError as error:
        message = f"verification failed on {sample.description}: {error.message}"
        raise VerificationError(message, Place(node=error.place.node)) from None


def pairs(
    runner: Runner, sample: Sample, results: Mapping[int, Values]
) -> Iterator[tuple[str, int, list[Array], list[Array]]]:
    """Each output on each rank, with its tensors and the source's, once their types are equal."""
    for name, whole in sample.expected.items():
        split = runner.plan.split.get(name)
        if split and split.size != whole.shape[split.axis]:
            fault = f"covers {split.size} of {whole.shape[split.axis]} along axis {split.axis}"
            raise mismatch(runner, sample, f"output {name}", None, fault)
        for rank in runner.plan.stages[runner.routes.giver[name]]:
            actual = comparison.tensors_in(results[rank][name])
            expected = comparison.tensors_in(runner.plan.part(name, whole, rank))
            if _types(actual) != _types(expected):
                fault = f"is {_types(actual)}, not {_types(expected)}"
                raise mismatch(runner, sample, f"output {name}", rank, fault)
            yield name, rank, actual, expected


def _types(tensors: Sequence[Array]) -> str:
    return ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors) or "empty"


def _too_far(error: float, limit: float | None, exact: bool) -> str:
    if error == math.inf:
        return "has NaN or infinity in other places than the source's"
    if exact:
        return f"differs in {error:.1%} of its elements"
    return f"has an error of {error:.1e}, above the tolerance {limit:g} (see --tolerance)"


def mismatch(
    runner: Runner, sample: Sample, what: str, rank: int | None, fault: str
) -> VerificationError:
    where = f" of rank {rank}" if rank is not None and len(runner.ranks) > 1 else ""
    return VerificationError(f"verification failed: {what}{where} {fault}, on {sample.description}")
