"""Runs the written files and compares their results with the source model's."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import TypeAlias

from ..base.errors import MeshwrightError
from ..lowering.legalize import find_target
from ..runtime.plan import Plan
from ..runtime.runner import Runner
from . import comparison
from .feeds import Sample
from .lockstep import Lockstep
from .outcome import Failure, Verification, VerificationError
from .outputs import OutputCheck
from .piling import check_piled_up
from .running import Reporter, open_runner
from .samples import Eager, Inputs, for_other_ports, has_other_inputs, samples_for
from .stages import whole_graph
from .tensorrt import check_builds

_Comparison: TypeAlias = Callable[[Plan, Sample], object]


def verify_files(
    written: Plan,
    source: Plan,
    *,
    inputs: Inputs = None,
    tolerance: float | None = None,
    lossy: bool = False,
    eager: Eager | None = None,
    target: str = "onnx",
    report: Reporter | None = None,
) -> Verification:
    """Compare `written` with `source`, and that with `eager` if it is given.

    Each value is judged where it is computed. Only the outputs are judged if there is a
    `tolerance`, in a training step, or if the pipeline is `lossy`: meant to change results.
    """
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise MeshwrightError(f"the tolerance must be a number from 0 up, not {tolerance!r}")
    samples = samples_for(source, written, inputs, eager, report)
    if lossy and has_other_inputs(written, source):
        samples = for_other_ports(written, samples, report)
    if (limit := tolerance) is None:
        usual = comparison.lossy_tolerance if lossy else comparison.default_tolerance
        limit = usual(whole_graph(written if lossy else source))
    is_local = tolerance is None and not lossy and not source.trains
    count = _compare_values(written, source, samples, eager is not None, report) if is_local else 0
    check = OutputCheck(None if is_local else limit, source.trains and tolerance is None, lossy)
    errors = _compare_outputs(written, source, samples, check, limit, report)
    builds = find_target(target).builds_with_tensorrt
    notes = [check_builds(written, [s.feeds for s in samples])] if builds else []
    for name, path in source.graphs.items():
        try:
            if name not in written.graphs:
                raise VerificationError("verification failed: the plan lacks a graph")
            plans = written.linked(name), Plan.read(path)
            further = verify_files(
                *plans, tolerance=tolerance, lossy=lossy, target=target, report=report
            )
        except VerificationError as error:
            raise VerificationError(f"{error.message}, in the graph {name}") from None
        errors |= {f"{output} of {name}": error for output, error in further.errors.items()}
        notes += (f"{name}: {note}" for note in further.notes)
        count += further.compared or 0
    feeds = tuple(sample.description for sample in samples)
    compared = count if is_local else None
    return Verification(errors, limit, len(written.ranks), feeds, tuple(notes), compared, lossy)


def _compare_values(
    written: Plan,
    source: Plan,
    samples: Sequence[Sample],
    is_foreign: bool,
    report: Reporter | None,
) -> int:
    def again(plan: Plan, sample: Sample) -> None:
        with Lockstep(plan, source, is_foreign) as other:
            other.compare(sample)

    count = 0
    with Lockstep(written, source, is_foreign, report) as lockstep:
        for sample in samples:
            with _repeatable(again, sample, None):
                count += lockstep.compare(sample)
    return count


def _compare_outputs(
    written: Plan,
    source: Plan,
    samples: Sequence[Sample],
    check: OutputCheck,
    limit: float,
    report: Reporter | None,
) -> dict[str, float]:
    """Errors above `limit` that `check` lets through must be shown to be rounding."""

    def errors_of(runner: Runner, sample: Sample) -> dict[str, float]:
        found = check.errors(runner, sample)
        if unusual := {name: error for name, error in found.items() if error > limit}:
            check_piled_up(source, sample, unusual, report)
        return found

    def again(plan: Plan, sample: Sample) -> None:
        with open_runner(plan) as other:
            errors_of(other, sample)

    errors: dict[str, float] = {}
    with open_runner(written, report, "the result, from end to end") as runner:
        for sample in samples:
            with _repeatable(again, sample, check.tolerance):
                latest = errors_of(runner, sample)
            errors = {name: max(error, errors.get(name, 0)) for name, error in latest.items()}
    return errors


@contextmanager
def _repeatable(compare: _Comparison, sample: Sample, tolerance: float | None) -> Generator[None]:
    """Give a failure the means to make its comparison on other files."""

    def passes(plan: Plan) -> bool:
        try:
            compare(plan, sample)
        except VerificationError:
            return False
        return True

    try:
        yield
    except VerificationError as error:
        if not sample.is_partial:  # Otherwise the source cannot take the feeds.
            error.failure = Failure(sample.feeds, tolerance, passes)
        raise
