"""Runs a reference and then the written ranks, a node at a time, and words what differs."""

from __future__ import annotations

import math
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Self

from ..runtime.plan import Plan
from ..runtime.steps import Values
from .comparison import same, tensors_in
from .feeds import Sample
from .local import Fault, FaultFound, LocalComparison, expected_output
from .outcome import VerificationError
from .outputs import mismatch, pairs, run_on
from .running import Reporter, WatchedRunner
from .trace import Trace


class Lockstep:
    """`is_foreign` says that the samples' results are not the source's own, but torch's."""

    def __init__(
        self, written: Plan, source: Plan, is_foreign: bool = False, report: Reporter | None = None
    ) -> None:
        with ExitStack() as stack:
            self._source = stack.enter_context(WatchedRunner(source, report, "the source's values"))
            self._written = stack.enter_context(
                WatchedRunner(written, report, "the result's values")
            )
            self._closing, self._is_foreign = stack.pop_all(), is_foreign

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def compare(self, sample: Sample) -> int:
        """Returns how many values agree."""
        runner = self._written
        try:
            with self._traced(sample.feeds) as (reference, local):
                if self._is_foreign:
                    self._check_import(reference, sample)
                results = run_on(runner, sample, partial(runner.run_watched, watcher=local.watch))
                for name, rank, *_ in list(pairs(runner, sample, results)):
                    local.check_output(runner.plan, rank, name, results[rank][name])
        except FaultFound as found:
            fault = found.fault
            what = f"output {fault.name}" if fault.name in runner.outputs else fault.name
            raise mismatch(runner, sample, what, fault.rank, _described(fault)) from None
        return local.agreed

    def first_fault(self, feeds: Values) -> Fault | None:
        runner = self._written
        try:
            with self._traced(feeds) as (_, local):
                for rank, results in runner.run_watched(feeds, local.watch).items():
                    for name in (name for name in results if name in runner.outputs):
                        local.check_output(runner.plan, rank, name, results[name])
        except FaultFound as found:
            return found.fault
        return None

    @contextmanager
    def _traced(self, feeds: Values) -> Generator[tuple[Trace, LocalComparison]]:
        with Trace() as reference, Trace() as trace:
            self._source.run_watched(feeds, reference.keep)
            yield reference, LocalComparison(reference, self._source.plan, trace)

    def _check_import(self, reference: Trace, sample: Sample) -> None:
        """torch shows no inner values, so the stretch before each output is the whole model."""
        for name, whole in sample.expected.items():
            for index, theirs in enumerate(tensors_in(whole)):
                expected = expected_output(reference, self._source.plan, name, index)
                ours = expected.value()
                if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                    fault = f"is {ours.dtype}{[*ours.shape]}, not {theirs.dtype}{[*theirs.shape]}"
                elif not same(theirs, ours) and (excess := expected.judge(theirs)) > 1:
                    fault = _described(Fault.of((0, name), None, theirs, ours, excess))
                else:
                    continue
                raise VerificationError(
                    f"verification failed: as imported, output {name} {fault}, "
                    f"on {sample.description}"
                )


def _described(fault: Fault) -> str:
    where = f"; it arises at or just before the {fault.op} node {fault.node}" if fault.op else ""
    if fault.is_exact:
        return f"differs in {fault.error:.1%} of its elements{where}"
    if fault.error == math.inf:
        return f"has NaN or infinity in other places than the source's{where}"
    if fault.excess == math.inf:
        return f"has an error of {fault.error:.1e}, which no rounding explains{where}"
    times = f"{fault.excess:.1f}" if fault.excess < 10 else f"{fault.excess:,.0f}"
    return f"has an error of {fault.error:.1e}, {times} times what rounding explains{where}"
