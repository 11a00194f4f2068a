"""Generates text from prompts."""

from __future__ import annotations

import itertools
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, Self, TypeAlias

from ...base.errors import Diagnostic, MeshwrightError, UsageError
from ...base.windows import DEFAULT_WINDOW, token_windows
from ...base.wording import counted
from ..plan import Plan
from .batch import Batch, run_in_turns
from .decoder import Decoder
from .encoder import Encoder
from .perplexity import Perplexity, measure
from .request import prepare
from .row import Completion, Row, RowPolicy
from .sampling import Sampling
from .vocabulary import Vocabulary

Prompt: TypeAlias = str | Iterable[int]

DEFAULT_NEW_TOKENS: Final = 128


class Generator:
    """A plan, or an exported decoder, that is ready to generate. It takes a `Runner`'s options.

    `tokenizer` is a `tokenizer.json` or its folder, in place of the model's own. `encoder` is
    the plan or model that was exported beside a decoder. Under `mpiexec` all processes must make
    the same calls, and all get the same results.

    `runner` is the decoder's `Runner`. `diagnostics` has remarks on the model, and warnings about
    the latest request.
    """

    def __init__(
        self,
        plan: str | os.PathLike[str],
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        encoder: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        opened = Plan.read(Path(plan))
        self.vocabulary = Vocabulary(opened, None if tokenizer is None else Path(tokenizer))
        self._encoder = Encoder.of(opened, None if encoder is None else Path(encoder), options)
        self.runner = Decoder(opened, **options)
        self.diagnostics: list[Diagnostic] = list(self.vocabulary.remarks)
        """Remarks on the model, and warnings about the latest request."""

    def chat(self, messages: str | Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The prompt for a user's message or a conversation, by the model's chat template.

        A conversation is a list of `{"role": ..., "content": ...}`. `variables`, such as `tools`,
        go to the template, which runs in jinja's sandbox.
        """
        from .chat import render_chat

        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        text = render_chat(self.vocabulary.files, messages, variables)
        return self.vocabulary.encode(text, add_special_tokens=False)

    def generate(
        self,
        *prompts: Prompt,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        chunk: int | None = None,
        micro_batches: int | None = None,
        inputs: Mapping[str, Any] | None = None,
        logits: bool = False,
        on_text: Callable[[int, str], object] | None = None,
    ) -> list[Completion]:
        """Continue each prompt, which is text or token ids. Together they are one batch.

        It is greedy unless `temperature`, `top_k` or `top_p` is given. `inputs` has an encoder's
        audio or images. `on_text` is told a prompt's index and each piece of its text as it comes.
        The rows run as `micro_batches` in turn: by default one for each stage under MPI, else one.

        It returns a `Completion` for each prompt, with the model's scores if `logits` is set.
        """
        sampling = Sampling(temperature, top_k, top_p, seed)
        stops = [stop] if isinstance(stop, str) else list(stop)
        _check_counts(max_new_tokens=max_new_tokens, chunk=chunk, micro_batches=micro_batches)
        if "" in stops:
            raise UsageError("a stop string cannot be empty")
        decoder, vocabulary = self.runner, self.vocabulary
        stop_tokens = vocabulary.special_tokens_among(stops)
        asked = decoder.of_all((self._token_ids(prompts), logits))
        # Only one stage has scores, which it must keep if the process of another wants them.
        is_staged = len(decoder.plan.stages) > 1
        ids, keeps = asked[0][0], any(wanted for _, wanted in asked) if is_staged else logits
        request = prepare(decoder, self._encoder, vocabulary.rules, ids, dict(inputs or {}))

        batch, longest = len(request.prompts), max(map(len, request.prompts))
        if decoder.fixed_batch not in (None, batch):
            raise decoder.plan.error(f"its batch is fixed at {decoder.fixed_batch}, not {batch}")
        parts = decoder.micro_batches(batch, request.fixed, micro_batches)
        is_free = chunk is None and request.features is None  # An image is best read at once.
        count, most_rows = self._new_tokens(longest, max_new_tokens), -(-batch // parts)
        chunk = decoder.chunk_size(chunk, most_rows)
        if is_free:
            chunk = decoder.smaller_chunk(chunk, longest, most_rows)
        oversize = decoder.check_sizes(
            batch, min(chunk, longest), longest + count - 1, request.fixed
        )
        decoder.expect(batch, min(chunk, longest), longest + count - 1)
        self.diagnostics = [*vocabulary.remarks, *decoder.diagnostics, *request.warnings, *oversize]

        placeholder = decoder.generation.placeholder
        policy = RowPolicy(count, sampling, vocabulary.rules, stop_tokens, placeholder, keeps)
        rows = [Row(prompt, policy, vocabulary.stream(prompt, stops)) for prompt in request.prompts]
        edges = (batch * index // parts for index in range(parts + 1))
        try:
            batches = [
                Batch(decoder, request.part(span, placeholder), {i: rows[i] for i in span})
                for span in itertools.starmap(range, itertools.pairwise(edges))
            ]
            for index, piece in run_in_turns(batches, chunk):
                if piece and on_text is not None:
                    on_text(index, piece)
        finally:
            decoder.reset()
        if keeps and is_staged:
            for row in rows:
                scores = decoder.of_scoring_stage(row.logits)
                row.logits = scores if logits else []
        return [row.completion() for row in rows]

    def perplexity(
        self,
        text: Prompt,
        *,
        window: int | None = None,
        windows: int | None = None,
        chunk: int | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> Perplexity:
        """How well the model predicts a text or its token ids. Lower is better.

        The text is cut into pieces of `window` tokens, of which at most `windows` are used.

        The result has the `value`, and the number of `tokens` that were predicted.
        """
        _check_counts(windows=windows, chunk=chunk)
        if window is not None and operator.index(window) < 2:
            raise UsageError(f"window must be 2 or more, not {window}")
        decoder, vocabulary = self.runner, self.vocabulary
        length = window or min(DEFAULT_WINDOW, decoder.generation.max_length or DEFAULT_WINDOW)
        if isinstance(text, str):
            rows = vocabulary.windows(text, length, windows)
        else:
            rows = token_windows(_as_ids(text), length, windows)
        self._token_ids(rows.tolist())  # Refuses tokens outside the vocabulary.
        return measure(decoder, self._encoder, vocabulary.rules, rows, chunk, dict(inputs or {}))

    def close(self) -> None:
        """Free the sessions. The generator cannot be used afterwards."""
        self.runner.close()
        if self._encoder is not None:
            self._encoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _token_ids(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        decoder, encoder = self.runner, self._encoder
        # After audio, a prompt is only the start of the answer: optional, and not a whole text.
        is_whole = encoder is None or encoder.takes_tokens or "features" in decoder.roles.values()
        ids = [
            self.vocabulary.encode(prompt, add_special_tokens=is_whole)
            if isinstance(prompt, str)
            else _as_ids(prompt)
            for prompt in prompts
        ]
        if is_whole and not (ids and all(ids)):
            raise MeshwrightError("a prompt of at least one token is needed")
        size = decoder.vocabulary_size
        for token in {token for prompt in ids for token in prompt}:
            is_beyond = size is not None and token >= size
            if token < 0 or (is_beyond and token != decoder.generation.placeholder):
                limit = f" of {size}" if size else ""
                raise MeshwrightError(f"the prompt's token {token} is not in the vocabulary{limit}")
        return ids

    def _new_tokens(self, longest: int, asked: int | None) -> int:
        if (limit := self.runner.generation.max_length) is None:
            return asked or DEFAULT_NEW_TOKENS
        room = limit - longest + 1  # The last token is never fed.
        if room < (asked or 1):
            way_out = f"ask for at most {counted(room, 'new token')}" if room > 0 else "shorten it"
            raise self.runner.plan.error(
                f"the model is right for up to {limit} tokens, and the prompt has {longest}; "
                + way_out
            )
        return asked or min(room, DEFAULT_NEW_TOKENS)


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and operator.index(count) < 1:
            raise UsageError(f"{name} must be 1 or more, not {count}")


def _as_ids(prompt: Iterable[int]) -> list[int]:
    try:
        return [operator.index(token) for token in prompt]
    except TypeError:
        message = "a prompt is a string or a list of token ids; give several as separate arguments"
        raise UsageError(message) from None
