"""The files that go with a model and say how its tokens are read, under Hugging Face's names."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Final

from msgspec import Struct

from .plan import Count
from .typed_json import read_json, typed

TOKENIZER: Final = "tokenizer.json"
TOKENIZER_CONFIG: Final = "tokenizer_config.json"
SPECIAL_TOKENS: Final = "special_tokens_map.json"
CHAT_TEMPLATE: Final = "chat_template.jinja"
PROCESSOR_TEMPLATE: Final = "chat_template.json"
GENERATION_CONFIG: Final = "generation_config.json"
MODEL_CONFIG: Final = "config.json"
GENAI_CONFIG: Final = "genai_config.json"
"""What onnxruntime-genai's builder writes in place of `config.json`."""
COMPANIONS: Final = (
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    CHAT_TEMPLATE,
    PROCESSOR_TEMPLATE,
    GENERATION_CONFIG,
    "preprocessor_config.json",
)


class TokenRules(Struct, frozen=True):
    """The keys of a generation config that generation follows."""

    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None
    decoder_start_token_id: Count | None = None
    forced_bos_token_id: Count | None = None
    forced_decoder_ids: tuple[tuple[int, Count | None], ...] | None = None
    """Pairs of a position and its token. None leaves the language to the model."""
    lang_to_id: dict[str, Count] | None = None
    task_to_id: dict[str, Count] | None = None
    language: str | None = None
    task: str | None = None
    no_timestamps_token_id: Count | None = None
    suppress_tokens: tuple[int, ...] | None = None
    begin_suppress_tokens: tuple[int, ...] | None = None

    @property
    def end_tokens(self) -> tuple[int, ...]:
        ends = self.eos_token_id
        return (ends,) if isinstance(ends, int) else ends or ()

    @property
    def language_token(self) -> int | None:
        """Known if `language` is a code, as `hi` or `<|hi|>`, and not if it is a name."""
        code = (self.language or "").lower().strip("<|>")
        return (self.lang_to_id or {}).get(f"<|{code}|>")


def companions_in(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in COMPANIONS if os.path.isfile(folder / name)}


def read_settings(path: Path) -> dict[str, Any]:
    """The content of one of the JSON files."""
    return typed(read_json(path, "the file", "this is not a JSON file"), dict[str, Any], path)


def rules_of_model(folder: Path) -> dict[str, Any]:
    """A generation config for a folder that has none, from the token ids in its `config.json`."""
    paths = (folder / name for name in (MODEL_CONFIG, GENAI_CONFIG))
    if (path := next(filter(os.path.isfile, paths), None)) is None:
        return {}
    config = read_settings(path)
    sections = [config.get("text_config"), config.get("decoder"), config.get("model"), config]
    return {
        key: value
        for section in sections
        if isinstance(section, dict)
        for key, value in typed(section, dict[str, Any], path).items()
        if key in TokenRules.__struct_fields__ and value is not None
    }
