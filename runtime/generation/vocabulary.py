"""What a model's companion files say: its tokenizer, and the tokens that start and end a text."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Final

from ...base.companions import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    TOKENIZER,
    TokenRules,
    companions_in,
    read_settings,
    rules_of_model,
)
from ...base.dtypes import Array
from ...base.errors import Diagnostic, MeshwrightError, Place
from ...base.files import read_bytes
from ...base.typed_json import typed
from ...base.windows import parse_tokenizer, text_windows
from ..plan import Plan
from .text import TextStream, spell_ids

_NOT_APPLIED: Final = {
    "num_beams": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": None,
    "sequence_bias": None,
    "forced_eos_token_id": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "stop_strings": None,
    "return_timestamps": False,
}
"""Keys with which transformers would choose other tokens, and the values that change nothing."""


class Vocabulary:
    """The files that a plan lists, or else those in its folder. `tokenizer` overrides them."""

    def __init__(self, plan: Plan, tokenizer: Path | None = None) -> None:
        self._plan, folder = plan, plan.path.parent
        self.files = dict(plan.files or companions_in(folder))
        settings = rules_of_model(folder) if self._lacks_rules and not plan.files else {}
        if tokenizer is None:
            plan.check_file(TOKENIZER)
        else:
            is_folder = os.path.isdir(tokenizer)
            folder = tokenizer if is_folder else tokenizer.parent
            self.files |= companions_in(folder)
            self.files[TOKENIZER] = folder / TOKENIZER if is_folder else tokenizer
            settings |= rules_of_model(folder) if self._lacks_rules else {}
        path = self.files.get(GENERATION_CONFIG)
        settings = read_settings(path) if path else settings
        path = path or folder / MODEL_CONFIG
        self.rules = typed(settings, TokenRules, path)
        self.remarks = [
            Diagnostic("remark", text, Place(str(path))) for text in _unheeded(settings, self.rules)
        ]

    @property
    def _lacks_rules(self) -> bool:
        return GENERATION_CONFIG not in self.files

    @property
    def has_tokenizer(self) -> bool:
        return TOKENIZER in self.files

    @cached_property
    def _tokenizer(self) -> Any:
        if (path := self.files.get(TOKENIZER)) is None:
            raise self._plan.error(
                f"text needs a tokenizer, and the model has no {TOKENIZER}; "
                "name one with --tokenizer, or work with token ids"
            )
        return parse_tokenizer(read_bytes(path, "the tokenizer"), path)

    def windows(self, text: str, length: int, count: int | None) -> Array:
        return text_windows(self._tokenizer, text, length, count)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise MeshwrightError("the prompt is not valid UTF-8") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def stream(self, prompt: Sequence[int], stops: Sequence[str]) -> TextStream:
        """The text that follows `prompt`, without special tokens and end tokens."""
        if not self.has_tokenizer and not stops:
            return TextStream(spell_ids, [])
        tokenizer, ends = self._tokenizer, self.rules.end_tokens

        def text_of(tokens: Sequence[int]) -> str:
            return tokenizer.decode([token for token in tokens if token not in ends])

        return TextStream(text_of, prompt, stops)

    def special_tokens_among(self, texts: Sequence[str]) -> list[int]:
        """These never show in decoded text, so a stop string that is one must be met by its id."""
        added = self._tokenizer.get_added_tokens_decoder().items() if texts else ()
        return [index for index, token in added if token.special and token.content in texts]


def _unheeded(settings: Mapping[str, Any], rules: TokenRules) -> Iterator[str]:
    if keys := [key for key, idle in _NOT_APPLIED.items() if settings.get(key) not in (None, idle)]:
        yield f"not applied: {', '.join(keys)}"
    if rules.lang_to_id and rules.language is not None and rules.language_token is None:
        yield f'the language is detected, since "{rules.language}" is not a code such as "en"'
