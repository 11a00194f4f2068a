"""Gathers the tokenizer and its companions, which are written beside a plan that has roles."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from ..base.companions import (
    GENAI_CONFIG,
    GENERATION_CONFIG,
    MODEL_CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER,
    companions_in,
    rules_of_model,
)
from ..base.errors import Diagnostic, Place
from ..base.files import read_bytes
from ..frontend.sources import Source
from ..ir.weight_files import WeightFiles

_VOCABULARIES: Final = ("vocab.json", "vocab.txt", "*.model", "*.spm", "tekken.json")


def home_of(source: Source, files: WeightFiles) -> Path | None:
    """The folder in which the model was published. Printed IR leads there through its weights."""
    if source.text is not None:
        for path in files.paths:
            if path.suffix == ".safetensors":
                return path.parent
    return source.folder if source.path else None


def inputs_in(home: Path, is_checkpoint: bool) -> list[Path]:
    """The files there, apart from weights, that compiling a model may read."""
    patterns = [MODEL_CONFIG, GENAI_CONFIG, "added_tokens.json", "merges.txt", *_VOCABULARIES]
    patterns += ["*.safetensors", "*.index.json", "*_config.json"] if is_checkpoint else []
    matches = (path for pattern in patterns for path in home.glob(pattern))
    return [*companions_in(home).values(), *matches]


@dataclass(frozen=True)
class Companions:
    """The files of `folder`.

    transformers does not use a checkpoint's `tokenizer.json` as it stands: it builds a tokenizer
    from that and other files. With `as_transformers`, that one is written, so that running gives
    the same tokens without transformers. So it is when there is only a vocabulary.
    """

    folder: Path
    as_transformers: bool

    def names(self) -> list[str]:
        """What `read` is expected to give, without the seconds that transformers takes."""
        names = [*companions_in(self.folder)]
        names += [GENERATION_CONFIG] if rules_of_model(self.folder) else []
        names += [TOKENIZER, SPECIAL_TOKENS] if self._converts else []
        return sorted(set(names))

    def read(self, diagnostics: list[Diagnostic]) -> dict[str, bytes]:
        found = companions_in(self.folder)
        contents = {name: read_bytes(path, name) for name, path in found.items()}
        if GENERATION_CONFIG not in contents and (rules := rules_of_model(self.folder)):
            contents[GENERATION_CONFIG] = f"{json.dumps(rules, indent=2)}\n".encode()
        if self._converts:
            from ..frontend.checkpoint.tokenizer import converted_tokenizer

            try:
                contents |= {
                    n: text.encode() for n, text in converted_tokenizer(self.folder).items()
                }
            except Exception as error:  # The model is of use without its tokenizer.
                outcome = (
                    f"{TOKENIZER} is copied as it is"
                    if TOKENIZER in contents
                    else "prompts must be token ids"
                )
                reason = " ".join(str(error).split())[:200]
                message = f"cannot get the tokenizer from transformers ({reason}); {outcome}"
                diagnostics.append(Diagnostic("warning", message, Place(str(self.folder))))
        return dict(sorted(contents.items()))

    @property
    def _converts(self) -> bool:
        if TOKENIZER in companions_in(self.folder):
            return self.as_transformers
        return any(any(self.folder.glob(pattern)) for pattern in _VOCABULARIES)
