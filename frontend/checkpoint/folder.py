"""Finds a checkpoint's folder, on disk or on the hub, and reads its configuration."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final, Literal, Self, TypeAlias

from ...base.dtypes import DTYPE_NAMES, DType
from ...base.errors import MeshwrightError, Place, UsageError
from ...base.typed_json import read_json, typed

Logits: TypeAlias = Literal["last", "all"]

CONFIG: Final = "config.json"
INDEX: Final = "model.safetensors.index.json"
SINGLE_FILE: Final = "model.safetensors"
SCHEME_FILES: Final = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
"""Where some libraries describe their quantization, with the method that each implies."""
COMPONENT_WEIGHTS: Final = "diffusion_pytorch_model"
"""How the names of the weight files start in diffusers."""

_DTYPES: Final = ("f32", "f16", "bf16")
_LOGITS: Final = ("last", "all")
_PIPELINE: Final = "model_index.json"
_WEIGHT_FILES: Final = [
    "model*.safetensors",
    f"{COMPONENT_WEIGHTS}.safetensors",
    f"{COMPONENT_WEIGHTS}-*.safetensors",
]
_SMALL_FILES: Final = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]


@dataclass(frozen=True)
class Checkpoint:
    """A folder as `save_pretrained` writes it, and the user's choices for it."""

    folder: Path
    dtype: DType | None = None
    """By default the checkpoint's own."""
    logits: Logits = "last"
    shapes: Mapping[str, tuple[str, ...]] = field(default_factory=dict[str, tuple[str, ...]])
    """What the user has stated of the inputs of a diffusers component."""

    @classmethod
    def named(cls, name: str, dtype: str | None, logits: str | None, with_weights: bool) -> Self:
        """The folder or repository `name`, with options as users write them."""
        for option, value, choices in (("dtype", dtype, _DTYPES), ("logits", logits, _LOGITS)):
            if value is not None and value not in choices:
                raise UsageError(f'{option} must be one of {", ".join(choices)}, not "{value}"')
        folder = Path(name) if Path(name).is_dir() else _download(name, with_weights)
        _check_not_pipeline(folder, name)
        return cls(folder, DTYPE_NAMES.get(dtype or ""), "all" if logits == "all" else "last")

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.folder / CONFIG
        if not path.exists():
            message = f"is a folder without {CONFIG}; give the one that save_pretrained wrote"
            raise MeshwrightError(message, Place(str(self.folder)))
        content = read_json(path, "the configuration", "the configuration is not text")
        return typed(content, dict[str, Any], path)

    @property
    def is_component(self) -> bool:
        """Whether diffusers wrote it, and not transformers."""
        return "_class_name" in self.config and "transformers_version" not in self.config

    def config_error(self, message: str) -> MeshwrightError:
        return MeshwrightError(message, Place(str(self.folder / CONFIG)))


def require(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise MeshwrightError(
            f"reading a checkpoint needs {' and '.join(missing)}; "
            "run pip install 'meshwright[checkpoint]'"
        )


def _check_not_pipeline(folder: Path, name: str) -> None:
    """A diffusers pipeline lists each component with its library and its class."""
    if not (path := folder / _PIPELINE).exists() or (folder / CONFIG).exists():
        return
    content = typed(read_json(path, "the pipeline", "it is not text"), dict[str, Any], path)
    models: list[str] = []
    start, at, revision = name.partition("@") if "://" in name else (name, "", "")
    for key, entry in content.items():
        match entry:
            case [str(), str() as kind] if not re.search("Scheduler|Tokeniz|Processor|Extr", kind):
                models.append(f"\n  {start.rstrip('/')}/{key}{at}{revision} ({kind})")
            case _:
                pass
    message = "is a whole diffusers pipeline; give one of its components:"
    raise MeshwrightError(message + "".join(models), Place(name))


def _download(name: str, with_weights: bool) -> Path:
    """The hub cache's folder for `hf://OWNER/NAME[/SUBFOLDER][@REVISION]`."""
    require("huggingface_hub")
    from huggingface_hub import snapshot_download  # pyright: ignore[reportUnknownVariableType]
    from huggingface_hub.utils import disable_progress_bars  # pyright: ignore

    if not sys.stderr.isatty():
        disable_progress_bars()
    path, _, revision = name.partition("://")[2].partition("@")
    steps = path.rstrip("/").split("/")
    repository, inside = "/".join(steps[:2]), "".join(f"{step}/" for step in steps[2:])
    settings = [CONFIG, _PIPELINE, *SCHEME_FILES]
    patterns = [*_SMALL_FILES, *_WEIGHT_FILES] if with_weights else settings
    try:
        snapshot = snapshot_download(
            repository,
            revision=revision or None,
            allow_patterns=[inside + pattern for pattern in patterns],
            ignore_patterns=f"{inside}*/*",
        )
    except Exception as error:  # The library passes on the errors of its HTTP client.
        reason = " ".join(str(error).split())
        raise MeshwrightError(f"cannot download: {reason}", Place(name)) from None
    if ".." in steps or not (folder := Path(snapshot, inside)).is_dir():
        raise MeshwrightError(f"{repository} has no model in {inside}", Place(name))
    return folder
