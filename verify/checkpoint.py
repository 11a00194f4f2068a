"""Compares the files written for a checkpoint with what transformers computes from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final, TypeAlias

import numpy as np

from ..base.dtypes import Array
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
from . import comparison
from .files import Verification, VerificationError
from .probing import open_runner

_Pair: TypeAlias = tuple[str, Array, Array]
"""An output's name, its value from the files, and its value from transformers."""

_PROMPT_LENGTHS: Final = (9, 5)
_CHUNK: Final = 4
_NEW_TOKENS: Final = 6


def against_transformers(
    checkpoint: Checkpoint, written: Plan, so_far: Verification, lossy: bool
) -> Verification:
    """Add this check to `so_far`, at its tolerance."""
    reference, random = TransformersReference(checkpoint), np.random.default_rng(0)
    if written.generation is None:
        pairs, feeds = _one_run(written, reference, random), "a padded batch"
    else:
        lengths = _PROMPT_LENGTHS[: _fixed_batch(written)]
        pairs = _decoding(written, written.generation, lengths, reference, random)
        feeds = (
            f"{counted(len(lengths), 'prompt')} and up to {_NEW_TOKENS} tokens generated from each"
        )
    errors: dict[str, float] = {}
    for name, actual, expected in pairs:
        scale = comparison.scale_of(expected, lossy)
        error = comparison.difference(actual.astype(expected.dtype), expected, scale, lossy)
        if error > so_far.tolerance:
            raise VerificationError(
                f"verification failed: output {name} differs from transformers' by {error:.1e}, "
                f"above the tolerance {so_far.tolerance:g} (see --tolerance), on {feeds}"
            )
        errors[name] = max(error, errors.get(name, 0))
    return replace(
        so_far,
        errors={name: max(error, errors.get(name, 0)) for name, error in so_far.errors.items()},
        feeds=(*so_far.feeds, f"{feeds}, against transformers: error {max(errors.values()):.1e}"),
    )


def _fixed_batch(plan: Plan) -> int | None:
    with Decoder(plan, prepack=False, optimize=False, use_mpi=False) as decoder:
        return decoder.fixed_batch


def _one_run(
    plan: Plan, reference: TransformersReference, random: np.random.Generator
) -> Iterator[_Pair]:
    with open_runner(plan) as runner:
        feeds = _data(runner, len(_PROMPT_LENGTHS), random)
        lengths = np.array(_PROMPT_LENGTHS[: len(next(iter(feeds.values())))])[:, None]
        for name, role in plan.roles.items():
            if role == "tokens":
                feeds[name] = _tokens(random, reference.vocabulary_size, feeds[name].shape)
            elif role == "mask":
                feeds[name] = np.int64(1) * np.less(np.arange(max(_PROMPT_LENGTHS)), lengths)
        results = runner.run(feeds)
    expected = reference.run(feeds)
    return ((name, value, expected[name]) for name, value in results.items())


def _decoding(
    plan: Plan,
    generation: Generation,
    lengths: Sequence[int],
    reference: TransformersReference,
    random: np.random.Generator,
) -> Iterator[_Pair]:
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
    with Generator(plan.path, prepack=False, optimize=False, use_mpi=False) as generator:
        # A long prompt is read in a few chunks too, since each runs the whole model.
        chunk = max(_CHUNK, len(prompts[0]) // 3)
        try:
            completions = generator.generate(
                *prompts, max_new_tokens=_NEW_TOKENS, chunk=chunk, inputs=data, logits=True
            )
        except MeshwrightError as error:
            raise VerificationError(f"verification failed: {error.message}") from None
    for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        feeds = {name: value[index : index + 1] for name, value in data.items()}
        if reads_text:
            feeds["input_ids"] = np.array([prompt])
        is_two_sided = encoder is not None and generation.placeholder is None
        name, expected = "decoder_input_ids" if is_two_sided else "input_ids", list[Array]()
        for count in range(len(completion.tokens)):
            feeds[name] = np.array([[*completion.prompt, *completion.tokens[:count]]])
            expected.append(reference.run(feeds)["logits"][0, -1])
        assert completion.logits is not None
        yield generation.logits, completion.logits, np.stack(expected)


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
