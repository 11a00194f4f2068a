"""Compares the files written for a checkpoint with what transformers computes from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, TypeAlias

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
from ..runtime.model import all_nodes
from ..runtime.plan import Plan
from ..runtime.runner import Runner
from . import comparison
from .outcome import VerificationError
from .running import Reporter, open_runner, options_for
from .stages import whole_graph

_Run: TypeAlias = Callable[[Mapping[str, Array]], dict[str, Array]]
_Result: TypeAlias = tuple[str, Array, Callable[[_Run], Array]]
"""An output's name, its value from the files, and how to get it from transformers."""

_PROMPT_LENGTHS: Final = (9, 5)
_CHUNK: Final = 4
_NEW_TOKENS: Final = 6
_F32_TOLERANCE: Final = 1e-4
_TIMES_OWN: Final = 4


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
        lengths = _PROMPT_LENGTHS[: _fixed_batch(plan)]
        results = _decoding(plan, plan.generation, lengths, reference, random, options)
        feeds = (
            f"{counted(len(lengths), 'prompt')} and up to {_NEW_TOKENS} tokens generated from each"
        )
    largest = 0.0
    for name, actual, expect in list(results):
        expected = expect(reference.run)
        errors = _errors_by_token(actual, expected)
        error, limit = comparison.worst(errors), _F32_TOLERANCE if tolerance is None else tolerance
        largest = max(largest, error)
        if error > limit and tolerance is None and reference.is_narrow:
            own = _errors_by_token(expect(reference.run_narrow), expected)
            # A router's near tie may flip on either side, for a few tokens.
            typical = np.median if _chooses(plan) and error < math.inf else np.max
            error, limit = float(typical(errors)), max(limit, _TIMES_OWN * float(typical(own)))
        if error > limit:
            raise VerificationError(
                f"verification failed: output {name} differs from transformers' by {error:.1e}, "
                f"above the tolerance {limit:.2g} (see --tolerance), on {feeds}"
            )
    return f"{feeds}, against transformers: error {largest:.1e}"


def _errors_by_token(actual: Array, expected: Array) -> list[float]:
    scale, width = comparison.scale_of(expected), expected.shape[-1] if expected.ndim else 1
    rows = (array.reshape(-1, width) for array in (actual.astype(expected.dtype), expected))
    return [comparison.difference(a, b, scale) for a, b in zip(*rows, strict=True)]


def _chooses(plan: Plan) -> bool:
    return any(node.op_type in ("TopK", "ArgMax") for node in all_nodes(whole_graph(plan)))


def _fixed_batch(plan: Plan) -> int | None:
    with Decoder(plan, **options_for(plan)) as decoder:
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
        yield name, value, lambda run, name=name: run(feeds)[name]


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

    def expect(run: _Run) -> Array:
        expected: list[Array] = []
        for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            feeds = {key: value[index : index + 1] for key, value in data.items()}
            if reads_text:
                feeds["input_ids"] = np.array([prompt])
            for count in range(len(completion.tokens)):
                feeds[name] = np.array([[*completion.prompt, *completion.tokens[:count]]])
                expected.append(run(feeds)["logits"][0, -1])
        return np.stack(expected)

    logits = [each.logits for each in completions if each.logits is not None]
    yield generation.logits, np.concatenate(logits), expect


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
