"""Finds a checkpoint's scheme, in `config.json` or in the file that its library writes."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from ....base.errors import MeshwrightError, Place
from ....base.typed_json import read_json, typed
from ..folder import CONFIG, SCHEME_FILES, Checkpoint
from .schemes import SCHEMES, Scheme

_Object: Final = dict[str, Any]


@dataclass(frozen=True)
class Quantization:
    scheme: Scheme
    path: Path
    """The file that describes it."""

    @contextmanager
    def placing_errors(self) -> Generator[None]:
        try:
            yield
        except MeshwrightError as error:
            raise MeshwrightError(error.message, error.place or Place(str(self.path))) from None


def quantization_of(checkpoint: Checkpoint) -> Quantization | None:
    path, settings = _settings(checkpoint)
    if not settings:
        return None
    method = str(settings.get("quant_method") or "").lower()
    if method not in SCHEMES:
        named = f'with "{method}", which' if method else "in a way that has no quant_method, and"
        message = f"the checkpoint is quantized {named} cannot be read; {', '.join(SCHEMES)} can"
        raise MeshwrightError(message, Place(str(path)))
    quantization = Quantization(typed(settings, SCHEMES[method], path), path)
    with quantization.placing_errors():
        quantization.scheme.all_layouts()
    return quantization


def _settings(checkpoint: Checkpoint) -> tuple[Path, dict[str, Any]]:
    path = checkpoint.folder / CONFIG
    text_model = typed(checkpoint.config.get("text_config") or {}, _Object, path)
    for holder in (checkpoint.config, text_model):
        if found := holder.get("quantization_config") or holder.get("compression_config"):
            return path, _flat(typed(found, _Object, path), path)
    for name, method in SCHEME_FILES.items():
        if (path := checkpoint.folder / name).exists():
            content = typed(read_json(path, "the scheme", "the scheme is not text"), _Object, path)
            return path, {"quant_method": method} | _flat(content, path)
    return path, {}


def _flat(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """ModelOpt may nest its settings, and its older releases name no method."""
    flat = settings | typed(settings.get("quantization") or {}, _Object, path)
    return {"quant_method": "modelopt"} | flat if "quant_algo" in flat else flat
