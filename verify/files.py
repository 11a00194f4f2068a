"""Runs the written files and compares their results with the source model's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final, TypeAlias

from ..base.dtypes import Array
from ..base.errors import MeshwrightError, Place
from ..base.wording import counted
from ..lowering.legalize import find_target
from ..runtime.archive import read_arrays
from ..runtime.on_demand import with_schedule
from ..runtime.plan import Plan
from ..runtime.runner import Runner
from ..runtime.session import LoadError
from ..runtime.steps import Values
from ..runtime.trainer import Trainer
from . import comparison
from .feeds import Sample, made_up_samples
from .stages import whole_graph
from .tensorrt import check_builds

_TRAINING_STEPS: Final = 3
"""A training step is verified by taking several, since later outputs depend on the updates."""

Eager: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]
"""Runs a source that is not ONNX. Arrays are in the order of the graph's inputs and outputs."""


@dataclass(frozen=True)
class Verification:
    """A check that passed."""

    errors: Mapping[str, float]
    """Each output's relative error, on the rank and the feeds where it is largest."""
    tolerance: float
    ranks: int
    feeds: tuple[str, ...]
    """What the check ran on, in words."""
    notes: tuple[str, ...] = ()

    @property
    def error(self) -> float:
        return max(self.errors.values())

    def __str__(self) -> str:
        name = max(self.errors, key=self.errors.__getitem__)
        summary = (
            f"verified {counted(len(self.errors), 'output')} on {counted(self.ranks, 'rank')}: "
            f"largest error {self.error:.1e} ({name}), tolerance {self.tolerance:g}"
        )
        return "\n  ".join([summary, *(f"on {feeds}" for feeds in self.feeds), *self.notes])


class VerificationError(MeshwrightError):
    """The written files do not compute what the source does."""

    check: Check | None = None
    """The comparison that failed, if it came to one."""


@dataclass(frozen=True)
class Check:
    """A comparison on one set of feeds."""

    sample: Sample
    tolerance: float
    exact_integers: bool
    lossy: bool

    def run(self, runner: Runner) -> dict[str, float]:
        """Each output's error, if all are within the tolerance."""
        errors: dict[str, float] = {}
        try:
            for name, rank, error, exact in _compare(runner, self.sample, self.lossy):
                limit = 0 if exact and self.exact_integers else self.tolerance
                if error > limit:
                    raise _mismatch(runner, self.sample, name, rank, _too_far(error, limit, exact))
                errors[name] = max(error, errors.get(name, 0))
        except VerificationError as failure:
            failure.check = self
            raise
        return errors


def verify_files(
    written: Plan,
    source: Plan,
    *,
    inputs: Path | Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    lossy: bool = False,
    eager: Eager | None = None,
    target: str = "onnx",
) -> Verification:
    """Compare every rank's outputs with those of `source`, or of `eager` if that is given.

    `lossy` says that the pipeline is meant to change results: errors are then root mean
    squares, and the default tolerance is wider.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise MeshwrightError(f"the tolerance must be a number from 0 up, not {tolerance}")
    exact_integers = tolerance is None and not lossy
    if written.memory is not None:
        source = with_schedule(source)
    open_plan = _WholeSteps if source.trains else Runner
    with open_plan(source, prepack=False, optimize=False, use_mpi=False) as runner:
        samples = _samples(runner, inputs, eager)
        if source.trains:
            samples = _successive_steps(source, samples[0])
        if tolerance is None and not lossy:
            tolerance = comparison.default_tolerance(whole_graph(runner.plan))
    with open_plan(written, prepack=False, optimize=False, use_mpi=False) as runner:
        if tolerance is None:
            tolerance = comparison.lossy_tolerance(whole_graph(written))
        errors: dict[str, float] = {}
        for sample in samples:
            latest = Check(sample, tolerance, exact_integers, lossy).run(runner)
            errors = {name: max(error, errors.get(name, 0)) for name, error in latest.items()}
    feeds = tuple(sample.description for sample in samples)
    builds = find_target(target).builds_with_tensorrt
    notes = [check_builds(written, [s.feeds for s in samples])] if builds else []
    for name, path in source.graphs.items():
        try:
            if name not in written.graphs:
                raise VerificationError("verification failed: the plan lacks a graph")
            plans = written.linked(name), Plan.read(path)
            further = verify_files(*plans, tolerance=tolerance, lossy=lossy, target=target)
        except VerificationError as error:
            raise VerificationError(f"{error.message}, in the graph {name}") from None
        errors |= {f"{output} of {name}": error for output, error in further.errors.items()}
        notes += (f"{name}: {note}" for note in further.notes)
    return Verification(errors, tolerance, len(written.ranks), feeds, tuple(notes))


def _samples(
    source: Runner, inputs: Path | Mapping[str, Any] | None, eager: Eager | None
) -> list[Sample]:
    def run(feeds: Values) -> Values:
        if eager is None:
            return source.run(feeds)
        source.interface.check(feeds)
        return dict(zip(source.outputs, eager([feeds[n] for n in source.inputs]), strict=True))

    if inputs is None:
        samples = list(made_up_samples(whole_graph(source.plan), source.interface, run))
    else:
        path = str(inputs) if isinstance(inputs, Path) else None
        feeds = read_arrays(inputs) if isinstance(inputs, Path) else dict(inputs)
        if eager and len(feeds) == len(source.inputs):  # torch.export chooses names itself.
            unnamed = (name for name in source.inputs if name not in feeds)
            feeds = {n if n in source.inputs else next(unnamed): a for n, a in feeds.items()}
        try:
            feeds = source.interface.check(feeds)
            samples = [Sample(feeds, run(feeds), path or "the given feeds")]
        except LoadError:
            raise
        except MeshwrightError as error:
            message = f"the source model does not take these feeds: {error.message}"
            raise MeshwrightError(message, Place(path)) from None
    for sample in samples:
        _check_not_vacuous(sample)
    return samples


class _WholeSteps(Trainer):
    """A run is a whole step, in which every micro-batch is the same."""

    def _step(self, feeds: Mapping[str, Any]) -> dict[int, Values]:
        for _ in range(self.accumulation - 1):
            super()._step(feeds)
        return super()._step(feeds)


def _successive_steps(source: Plan, sample: Sample) -> list[Sample]:
    """What the source gives from its initial state, step after step on one batch."""
    with _WholeSteps(source, optimize=False, use_mpi=False) as trainer:
        return [
            Sample(sample.feeds, trainer.run(sample.feeds), f"{sample.description}, step {count}")
            for count in range(1, _TRAINING_STEPS + 1)
        ]


def _check_not_vacuous(sample: Sample) -> None:
    counts = {name: comparison.count_numbers(value) for name, value in sample.expected.items()}
    for name, count in counts.items():
        if not count and comparison.has_nan(sample.expected[name]):
            raise MeshwrightError(
                f"cannot verify {name}: the source model gives only NaN on {sample.description}"
            )
    if not any(counts.values()):
        raise MeshwrightError(
            f"nothing to verify: the source model's outputs are empty on {sample.description}"
        )


def _compare(runner: Runner, sample: Sample, lossy: bool) -> Iterator[tuple[str, int, float, bool]]:
    """Each output on each rank, with its error and whether it is of an exact type."""
    if list(runner.outputs) != list(sample.expected):
        raise VerificationError(
            f"verification failed: the outputs are {list(runner.outputs)}, "
            f"but the source's are {list(sample.expected)}"
        )
    try:
        results = runner.run_ranks(sample.feeds)
    except MeshwrightError as error:
        message = f"verification failed on {sample.description}: {error.message}"
        raise VerificationError(message, Place(node=error.place.node)) from None
    for name, whole in sample.expected.items():
        scales = [comparison.scale_of(tensor, lossy) for tensor in comparison.tensors_in(whole)]
        split = runner.plan.split.get(name)
        if split and split.size != whole.shape[split.axis]:
            fault = f"covers {split.size} of {whole.shape[split.axis]} along axis {split.axis}"
            raise _mismatch(runner, sample, name, None, fault)
        for rank in runner.plan.stages[runner.routes.giver[name]]:
            actual = comparison.tensors_in(results[rank][name])
            expected = comparison.tensors_in(runner.plan.part(name, whole, rank))
            if _types(actual) != _types(expected):
                fault = f"is {_types(actual)}, not {_types(expected)}"
                raise _mismatch(runner, sample, name, rank, fault)
            error = comparison.worst(
                map(partial(comparison.difference, lossy=lossy), actual, expected, scales)
            )
            yield name, rank, error, not any(map(comparison.is_inexact, expected))


def _types(tensors: Sequence[Array]) -> str:
    return ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors) or "empty"


def _too_far(error: float, limit: float, exact: bool) -> str:
    if error == math.inf:
        return "has NaN or infinity in other places than the source's"
    if exact:
        return f"differs in {error:.1%} of its elements"
    return f"has an error of {error:.1e}, above the tolerance {limit:g} (see --tolerance)"


def _mismatch(
    runner: Runner, sample: Sample, name: str, rank: int | None, fault: str
) -> VerificationError:
    where = f" of rank {rank}" if rank is not None and len(runner.ranks) > 1 else ""
    return VerificationError(
        f"verification failed: output {name}{where} {fault}, on {sample.description}"
    )
