"""Reads the headers of a checkpoint's safetensors files: where each tensor's bytes lie."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any, Final

from msgspec import Struct

from ...base.dtypes import DType
from ...base.errors import MeshwrightError, Place
from ...base.files import check_not_pointer
from ...base.plan import Count, Range
from ...base.typed_json import read_json, typed
from ...base.weights import File
from .folder import COMPONENT_WEIGHTS, INDEX, SINGLE_FILE

_MAX_HEADER_BYTES: Final = 100_000_000
"""The format's own limit."""
_LENGTH_BYTES: Final = 8
_PICKLES: Final = ("*pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt")
_DTYPES: Final = {
    **{
        name: DType[name] for name in ("BOOL", "U8", "U16", "U32", "U64", "I8", "I16", "I32", "I64")
    },
    **{name: DType[name] for name in ("BF16", "F16", "F32", "F64")},
    "F8_E4M3": DType.F8E4M3FN,
    "F8_E5M2": DType.F8E5M2,
    "F8_E8M0": DType.F8E8M0,
}


class _Index(Struct):
    weight_map: dict[str, str]


class _Entry(Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: Range


def stored_tensors(folder: Path) -> dict[str, File]:
    """Every tensor of the checkpoint, by its key."""
    single, index = (folder / name for name in _file_names(folder))
    # Where there are both, transformers reads the single file, and diffusers the index.
    if os.path.lexists(single) and (single.name == SINGLE_FILE or not os.path.lexists(index)):
        return _read_header(single)
    if not os.path.lexists(index):
        raise MeshwrightError(_why_no_weights(folder), Place(str(folder)))
    content = read_json(index, "the index", "the index is not text")
    places = typed(content, _Index, index).weight_map
    headers = {name: _read_header(_shard(index, name)) for name in sorted({*places.values()})}
    for key, name in places.items():
        if key not in headers[name]:
            message = f"lacks {key}, which {index.name} says it holds"
            raise MeshwrightError(message, Place(str(folder / name)))
    unlisted = {key: tensor for header in headers.values() for key, tensor in header.items()}
    return unlisted | {key: headers[name][key] for key, name in places.items()}


def variant_in(folder: Path) -> str | None:
    """Such as `fp16`, if a diffusers component has weights only under such a name."""
    pattern = re.compile(
        rf"{COMPONENT_WEIGHTS}(?:\.safetensors\.index)?(?:\.(\w+))?\.(?:safetensors|json)"
    )
    matches = (pattern.fullmatch(path.name) for path in folder.glob(f"{COMPONENT_WEIGHTS}*"))
    return min((match[1] or "" for match in matches if match), default="") or None


def _file_names(folder: Path) -> tuple[str, str]:
    """Of the single file and of the index."""
    if not any(folder.glob(f"{COMPONENT_WEIGHTS}*")):
        return SINGLE_FILE, INDEX
    tag = f".{variant}" if (variant := variant_in(folder)) else ""
    return (
        f"{COMPONENT_WEIGHTS}{tag}.safetensors",
        f"{COMPONENT_WEIGHTS}.safetensors.index{tag}.json",
    )


def _why_no_weights(folder: Path) -> str:
    if pickles := sorted(path.name for pattern in _PICKLES for path in folder.glob(pattern)):
        return (
            f"its weights are pickled ({pickles[0]}), and opening a pickle can run code; "
            "if you trust it, load it in its library and call save_pretrained"
        )
    if any(folder.glob("*.safetensors")):
        single, index = _file_names(folder)
        return f"has safetensors files, but neither {single} nor {index}, which lists them"
    return "has no weights in safetensors files; only --dry-run can do without"


def _shard(index: Path, name: str) -> Path:
    """Links are followed, since the hub's cache is made of them."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or "\0" in name:
        message = f"names {json.dumps(name)}, which is outside the checkpoint's folder"
        raise MeshwrightError(message, Place(str(index)))
    return index.parent / relative


def _read_header(path: Path) -> dict[str, File]:
    place = Place(str(path))
    header, start, size = _header_of(path)
    header.pop("__metadata__", None)
    tensors: dict[str, File] = {}
    end = start
    entries = typed(header, dict[str, _Entry], path)
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _DTYPES:
            raise MeshwrightError(f"{key} has the unknown element type {entry.dtype}", place)
        first, last = (start + offset for offset in entry.data_offsets)
        tensor = tensors[key] = File(_DTYPES[entry.dtype], entry.shape, path.absolute(), first)
        if tensor.end != last:
            wanted = f"{tensor.element}{list(tensor.dims)}"
            raise MeshwrightError(f"{key} has {last - first} bytes, which is not {wanted}", place)
        if first < end:
            raise MeshwrightError(f"the bytes of {key} overlap another tensor's", place)
        end = last
    if end > size:
        raise _truncated(path, size, end)
    return tensors


def _header_of(path: Path) -> tuple[dict[str, Any], int, int]:
    """The header, the offset of the data after it, and the file's size."""
    place = Place(str(path))
    if not path.is_file():
        raise MeshwrightError("this shard of the checkpoint is missing; download it again", place)
    with path.open("rb") as file:
        head, size = file.read(64), os.fstat(file.fileno()).st_size
        check_not_pointer(head, "it", place)
        length = int.from_bytes(head[:_LENGTH_BYTES], "little")
        if size > _LENGTH_BYTES and (length > _MAX_HEADER_BYTES or head[_LENGTH_BYTES] != ord("{")):
            raise MeshwrightError("is not a safetensors file", place)
        if (start := _LENGTH_BYTES + length) > size:
            raise _truncated(path, size, start)
        file.seek(_LENGTH_BYTES)
        try:
            return json.loads(file.read(length)), start, size
        except (ValueError, RecursionError):
            raise MeshwrightError("its header is damaged; download it again", place) from None


def _truncated(path: Path, size: int, needed: int) -> MeshwrightError:
    message = f"is truncated: it has {size} bytes and needs at least {needed}; download it again"
    return MeshwrightError(message, Place(str(path)))
