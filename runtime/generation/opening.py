"""The tokens that open an answer after an encoder: the start token, and for speech the language
and the task.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...base.companions import TokenRules
from ..steps import Values
from .decoder import Decoder


def with_openings(
    decoder: Decoder, rules: TokenRules, prompts: Sequence[list[int]], fixed: Values
) -> list[list[int]]:
    """Put the opening before each prompt that does not have the start token."""
    start = rules.decoder_start_token_id
    if (start := rules.bos_token_id if start is None else start) is None:
        if all(prompts):
            return list(prompts)
        raise decoder.plan.error(
            "the generation config has no decoder_start_token_id; if it lies elsewhere, "
            "name its folder with --tokenizer"
        )
    if all(start in prompt for prompt in prompts):
        return list(prompts)
    forced = _forced_tokens(rules)
    opening = [token for _, token in sorted(forced.items()) if token is not None]
    if (untimed := rules.no_timestamps_token_id) is not None and untimed not in opening:
        opening.append(untimed)
    languages: list[list[int]] = [[] for _ in prompts]
    if rules.lang_to_id and forced.get(1) is None:
        choices = sorted(rules.lang_to_id.values())
        languages = [[token] for token in _likeliest(decoder, start, choices, len(prompts), fixed)]
    return [
        prompt if start in prompt else [start, *language, *opening, *prompt]
        for prompt, language in zip(prompts, languages, strict=True)
    ]


def _forced_tokens(rules: TokenRules) -> dict[int, int | None]:
    """By position. As in transformers, `language` and `task` replace the older list."""
    if rules.language is None and rules.task is None:
        return dict(rules.forced_decoder_ids or ())
    return {1: rules.language_token, 2: (rules.task_to_id or {}).get(rules.task or "transcribe")}


def _likeliest(
    decoder: Decoder, start: int, choices: list[int], batch: int, fixed: Values
) -> list[int]:
    """Which of `choices` best follows `start` in each row. Speech models tell the language so."""
    states, ones = decoder.start(batch, fixed), np.ones((batch, 1), np.int64)
    scores = decoder.scores(states, {"tokens": ones * start, "mask": ones, "positions": ones * 0})
    best: list[int] = [] if scores is None else scores[:, choices].argmax(1).tolist()
    return decoder.announce([choices[index] for index in best])()
