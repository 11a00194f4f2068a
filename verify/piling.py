"""Judges an unusually large error from end to end, which may be rounding that has piled up.

Values that each pass where they are computed can all lean one way. The run from end to end is also
the only one that follows a memory schedule.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..runtime.plan import Plan
from .comparison import difference, scale_of, tensors_in
from .feeds import Sample
from .local import expected_output
from .outcome import VerificationError
from .rounding import MOST_TRIALS, TIMES_TRIALS, trial
from .running import Reporter, WatchedRunner
from .trace import Trace


def check_piled_up(
    source: Plan, sample: Sample, errors: Mapping[str, float], report: Reporter | None
) -> None:
    """Other roundings of the whole source must move each of these outputs about as far."""
    with WatchedRunner(source, report, "the source's rounding") as runner, Trace() as trace:
        runner.run_watched(sample.feeds, trace.keep)
        tensors = [
            (name, expected_output(trace, source, name, index))
            for name in errors
            for index in range(len(tensors_in(sample.expected[name])))
        ]
        keys = [key for _, expected in tensors for key in expected.keys]
        stretch, moved = trace.stretch(keys, ()), dict.fromkeys(errors, 0.0)
        unexplained = list(errors)
        for number in range(MOST_TRIALS):
            values = trial(trace, stretch, keys, number)
            for name, expected in tensors:
                if (other := expected.within(values)) is not None:
                    value = expected.value()
                    moved[name] = max(moved[name], difference(other, value, scale_of(value)))
            unexplained = [name for name in errors if errors[name] > TIMES_TRIALS * moved[name]]
            if not unexplained:
                return
    name = max(unexplained, key=errors.__getitem__)
    raise VerificationError(
        f"verification failed: output {name} has an error of {errors[name]:.1e} from end to end, "
        f"though no single value is far off; rounding moves it by {moved[name]:.1e} at most, "
        f"on {sample.description}"
    )
