"""Compares the files written for a checkpoint with what transformers computes from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, Final, NamedTuple

import numpy as np

from ..base.dtypes import Array, DType
from ..base.errors import MeshwrightError
from ..base.plan import Generation
from ..base.wording import counted
from ..frontend.checkpoint.conditions import FEWEST_SAMPLES
from ..frontend.checkpoint.folder import Checkpoint
from ..frontend.checkpoint.reference import TransformersReference
from ..runtime.generation.decoder import Decoder
from ..runtime.generation.generator import Generator
from ..runtime.interface import Port
from ..runtime.plan import Plan
from ..runtime.runner import Runner
from ..runtime.steps import Values
from . import comparison
from .outcome import VerificationError
from .rounding import TIMES_TRIALS
from .running import Reporter, open_runner, options_for

_PROMPT_LENGTHS: Final = (9, 5)
_CHUNK: Final = 4
_NEW_TOKENS: Final = 6
_TIMES_OWN: Final = 4
_TRIAL_BATCHES: Final = 8


class _Result(NamedTuple):
    """An output of the files, and how to get the same from transformers."""

    name: str
    actual: Array
    feeds: Values
    within: Callable[[Values], Array]


def against_transformers(
    checkpoint: Checkpoint, plan: Plan, tolerance: float | None, report: Reporter | None
) -> str:
    """Compare, and say what was found.

    transformers shows no inner values. So without a `tolerance`, a token's results may differ a few
    times as much as transformers' own do between f32 and the model's element type.
    """
    reference, random = TransformersReference(checkpoint), np.random.default_rng(0)
    options = options_for(plan, report, "generating")
    if plan.generation is None:
        results, feeds = _one_run(plan, reference, random), "a padded batch"
    else:
        lengths = _PROMPT_LENGTHS[: _fixed_batch(plan, options)]
        results = _decoding(plan, plan.generation, lengths, reference, random, options)
        feeds = (
            f"{counted(len(lengths), 'prompt')} and up to {_NEW_TOKENS} tokens generated from each"
        )
    every = list(results)
    expected = [each.within(reference.run(each.feeds)) for each in every]
    scales: dict[str, float] = {}
    for each, value in zip(every, expected, strict=True):
        scales[each.name] = max(comparison.scale_of(value), scales.get(each.name, 0))
    judged = [_Judged(each, v, scales[each.name]) for each, v in zip(every, expected, strict=True)]
    errors = [each.errors_of(each.result.actual) for each in judged]
    largest, limit = max(each.max(initial=0) for each in errors), tolerance
    is_rounded = limit is None and reference.is_narrow
    limit = comparison.TOLERANCES[DType.F32] if limit is None else limit
    if is_rounded and largest > limit:
        own = (each.errors_in(reference.run_narrow(each.result.feeds)) for each in judged)
        limit = max(limit, _TIMES_OWN * max(each.max(initial=0) for each in own))
    for each, found in zip(judged, errors, strict=True):
        if (found > limit).any() and not (is_rounded and each.can_tip(reference, found, limit)):
            raise VerificationError(
                f"verification failed: output {each.result.name} differs from transformers' by "
                f"{found.max():.1e}, above the tolerance {limit:.2g} (see --tolerance), on {feeds}"
            )
    return f"{feeds}, against transformers: error {largest:.1e}"


class _Judged(NamedTuple):
    result: _Result
    expected: Array
    scale: float

    def errors_of(self, actual: Array) -> Array:
        """One for each token."""
        width = self.expected.shape[-1] if self.expected.ndim else 1
        rows = (x.reshape(-1, width) for x in (actual.astype(self.expected.dtype), self.expected))
        pairs = zip(*rows, strict=True)
        return np.array([comparison.difference(ours, theirs, self.scale) for ours, theirs in pairs])

    def errors_in(self, outputs: Values) -> Array:
        return self.errors_of(self.result.within(outputs))

    def can_tip(self, reference: TransformersReference, errors: Array, limit: float) -> bool:
        """Whether other roundings move the tokens that are over `limit` about as far.

        A router's near tie does that, and so does a token at the edge of a massive activation.
        """
        moved = np.zeros_like(errors)
        for seed in range(_TRIAL_BATCHES):
            for outputs in reference.run_disturbed(self.result.feeds, seed):
                moved = np.maximum(moved, np.nan_to_num(self.errors_in(outputs), posinf=0))
            if (errors <= np.maximum(limit, TIMES_TRIALS * moved)).all():
                return True
        return False


def _fixed_batch(plan: Plan, options: Mapping[str, Any]) -> int | None:
    with Decoder(plan, **options) as decoder:
        return decoder.fixed_batch


def _one_run(
    plan: Plan, reference: TransformersReference, random: np.random.Generator
) -> Iterator[_Result]:
    with open_runner(plan) as runner:
        feeds = _data(runner, len(_PROMPT_LENGTHS), random)
        lengths = np.array(_PROMPT_LENGTHS[: len(next(iter(feeds.values())))])[:, None]
        for name, role in plan.roles.items():
            if role == "tokens":
                feeds[name] = _tokens(random, reference.vocabulary_size, feeds[name].shape)
            elif role == "mask":
                feeds[name] = np.int64(1) * np.less(np.arange(max(_PROMPT_LENGTHS)), lengths)
        results = runner.run(feeds)
    for name, value in results.items():
        yield _Result(name, value, feeds, itemgetter(name))


def _decoding(
    plan: Plan,
    generation: Generation,
    lengths: Sequence[int],
    reference: TransformersReference,
    random: np.random.Generator,
    options: Mapping[str, Any],
) -> Iterator[_Result]:
    """Generate as a batch, in chunks, and score each row's sequence alone in transformers."""
    size = min(reference.vocabulary_size, generation.placeholder or reference.vocabulary_size)
    prompts: list[list[int]] = [_tokens(random, size, (n,)).tolist() for n in lengths]
    data: dict[str, Array] = {}
    encoder = plan.linked(generation.encoder) if generation.encoder else None
    reads_text = encoder is not None and "tokens" in encoder.roles.values()
    if encoder is not None and not reads_text:
        with open_runner(encoder) as runner:
            examples = [_data(runner, 1, random) for _ in prompts]
            data = {name: np.concatenate([each[name] for each in examples]) for name in examples[0]}
            if generation.placeholder is not None:
                (rows,) = runner.run(examples[0]).values()
                prompts = [[a, *[generation.placeholder] * len(rows), *b] for a, *b in prompts]
    with Generator(plan.path, **options) as generator:
        # A long prompt is read in a few chunks too, since each runs the whole model.
        chunk = max(_CHUNK, len(prompts[0]) // 3)
        try:
            completions = generator.generate(
                *prompts, max_new_tokens=_NEW_TOKENS, chunk=chunk, inputs=data, logits=True
            )
        except MeshwrightError as error:
            raise VerificationError(f"verification failed: {error.message}") from None
    is_two_sided = encoder is not None and generation.placeholder is None
    name = "decoder_input_ids" if is_two_sided else "input_ids"
    for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        feeds = {key: value[index : index + 1] for key, value in data.items()}
        if reads_text:
            feeds["input_ids"] = np.array([prompt])
        assert completion.logits is not None
        for count, logits in enumerate(completion.logits):
            tokens = {name: np.array([[*completion.prompt, *completion.tokens[:count]]])}
            yield _Result(generation.logits, logits, feeds | tokens, _last_logits)


def _last_logits(outputs: Values) -> Array:
    return outputs["logits"][0, -1]


def _tokens(random: np.random.Generator, size: int, shape: tuple[int, ...]) -> Array:
    """The first few ids are special, and some models treat them so."""
    return random.integers(min(4, size - 1), size, shape)


def _data(runner: Runner, batch: int, random: np.random.Generator) -> dict[str, Array]:
    """Noise for each float input, and zeros for the others."""

    def made_up(port: Port) -> Array:
        assert port.dtype is not None and port.shape is not None
        length = FEWEST_SAMPLES if port.dtype.is_float else max(_PROMPT_LENGTHS)
        free = (batch, *[length] * len(port.shape))
        shape = [
            n if isinstance(n, int) else size for n, size in zip(port.shape, free, strict=False)
        ]
        return (random.standard_normal(shape) * port.dtype.is_float).astype(port.dtype.numpy)

    return {name: made_up(port) for name, port in runner.inputs.items()}
