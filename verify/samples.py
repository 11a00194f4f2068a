"""The feeds that a verification runs on, each with what the source makes of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Final, TypeAlias

import numpy as np

from ..base.dtypes import Array
from ..base.errors import MeshwrightError, Place
from ..runtime.archive import read_arrays
from ..runtime.interface import Interface
from ..runtime.model import read_rank
from ..runtime.plan import Plan
from ..runtime.runner import Runner
from ..runtime.session import LoadError
from ..runtime.steps import Values
from . import comparison
from .feeds import Sample, made_up_samples
from .running import Reporter, open_runner
from .stages import whole_graph

_TRAINING_STEPS: Final = 3
"""A training step is verified by taking several, since later outputs depend on the updates."""

Eager: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]
"""Runs a source that is not ONNX. Arrays are in the order of the graph's inputs and outputs."""
Inputs: TypeAlias = Path | Mapping[str, Any] | None


def samples_for(
    source: Plan, described: Plan, inputs: Inputs, eager: Eager | None, report: Reporter | None
) -> list[Sample]:
    """The given feeds, or else made-up ones that follow the roles in the plan `described`."""
    with open_runner(source, report, "the source") as runner:

        def run(feeds: Values) -> Values:
            if eager is None:
                return runner.run(feeds)
            runner.interface.check(feeds)
            return dict(zip(runner.outputs, eager([feeds[n] for n in runner.inputs]), strict=True))

        if inputs is None:
            interface = _with_state_sizes(runner.interface, described)
            samples = list(made_up_samples(whole_graph(source), interface, run, described))
        else:
            samples = [_given(runner, inputs, run, by_position=eager is not None)]
    for sample in samples:
        _check_not_vacuous(sample)
    return _successive_steps(source, samples[0]) if source.trains else samples


def has_other_inputs(written: Plan, source: Plan) -> bool:
    """Whether a pass has given some input another element type."""
    ours, theirs = (
        {port.name: port.type.tensor_type.elem_type for port in whole_graph(plan).input}
        for plan in (written, source)
    )
    return any(ours.get(name, number) != number for name, number in theirs.items())


def for_other_ports(
    written: Plan, samples: Sequence[Sample], report: Reporter | None
) -> list[Sample]:
    """The samples for a model whose caches have other types, and which fills them itself.

    Only the outputs that are not states are expected of it.
    """
    states = written.generation.states if written.generation else ()
    adapted: list[Sample] = []
    with open_runner(written, report, "the result, filling its cache") as runner:
        for sample in samples:
            if not states or sample.filling is None:
                raise MeshwrightError(
                    "cannot measure the loss: the result takes its cache in other types, and the "
                    "names of its ports do not show how to fill it"
                )
            feeds, given = dict(sample.filling), sample.filling[states[0].input]
            for state in states:
                port = runner.inputs[state.input]
                assert port.dtype is not None and port.shape is not None
                rest = (dim if isinstance(dim, int) else 0 for dim in port.shape[1:])
                feeds[state.input] = np.zeros((len(given), *rest), port.dtype.numpy)
            filled = runner.run(feeds)
            feeds = sample.feeds | {state.input: filled[state.output] for state in states}
            results = {state.output for state in states}
            expected = {name: a for name, a in sample.expected.items() if name not in results}
            adapted.append(replace(sample, feeds=feeds, expected=expected, is_partial=True))
    return adapted


def _given(
    source: Runner,
    inputs: Path | Mapping[str, Any],
    run: Callable[[Values], Values],
    by_position: bool,
) -> Sample:
    path = str(inputs) if isinstance(inputs, Path) else None
    feeds = read_arrays(inputs) if isinstance(inputs, Path) else dict(inputs)
    if by_position and len(feeds) == len(source.inputs):  # torch.export chooses names itself.
        unnamed = (name for name in source.inputs if name not in feeds)
        feeds = {n if n in source.inputs else next(unnamed): a for n, a in feeds.items()}
    try:
        feeds = source.interface.check(feeds)
        return Sample(feeds, run(feeds), path or "the given feeds")
    except LoadError:
        raise
    except MeshwrightError as error:
        message = f"the source model does not take these feeds: {error.message}"
        raise MeshwrightError(message, Place(path)) from None


def _successive_steps(source: Plan, sample: Sample) -> list[Sample]:
    """What the source gives from its initial state, step after step on one batch."""
    with open_runner(source) as trainer:
        return [
            replace(
                sample,
                expected=trainer.run(sample.feeds),
                description=f"{sample.description}, step {count}",
            )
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


def _with_state_sizes(source: Interface, described: Plan) -> Interface:
    """A cache's head size, where the source only names it and import has worked it out."""
    states = described.generation.states if described.generation else ()
    shapes = {
        s.input: p.shape for s in states if s.grows == 2 and (p := source.inputs.get(s.input))
    }
    open_ended = {n: s for n, s in shapes.items() if s and len(s) == 4 and isinstance(s[3], str)}
    if not open_ended:
        return source
    inputs = dict(source.inputs)
    for rank in (stage[0] for stage in described.stages):
        written = Interface.of_rank(described, rank, read_rank(described, rank).graph).inputs
        for name in open_ended.keys() & written.keys():
            shape = (*open_ended[name][:3], *(written[name].shape or open_ended[name])[3:])
            inputs[name] = replace(inputs[name], shape=shape)
    return replace(source, inputs=inputs)
