"""Has transformers build a folder's tokenizer, in a form that runs without transformers."""

from __future__ import annotations

import json
from importlib import import_module
from pathlib import Path
from typing import Any, Final

from ...base.companions import SPECIAL_TOKENS, TOKENIZER
from .cache import cached_json, checksum

_PROBE: Final = " A tokenizer's probe,\n  in 2 lines: é 123 "
_SUFFIXES: Final = (".json", ".txt", ".model", ".spm")


def converted_tokenizer(folder: Path) -> dict[str, str]:
    """The text of each of its files. It is cached, since importing transformers takes seconds."""
    files = (path for path in folder.iterdir() if path.suffix in _SUFFIXES and path.is_file())
    contents = {path.name: checksum(path.read_bytes()) for path in files}
    return cached_json(["tokenizer", contents], lambda: _convert(folder))


def _convert(folder: Path) -> dict[str, str]:
    auto: Any = import_module("transformers").AutoTokenizer
    tokenizer = auto.from_pretrained(str(folder), local_files_only=True, trust_remote_code=False)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or tokenizer(_PROBE)["input_ids"] != backend.encode(_PROBE).ids:
        raise ValueError(f"the tokenizers library cannot stand in for {type(tokenizer).__name__}")
    special = json.dumps(tokenizer.special_tokens_map, indent=2) + "\n"
    return {TOKENIZER: backend.to_str(), SPECIAL_TOKENS: special}
