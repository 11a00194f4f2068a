"""Checks that the side files hold all that the models look for in them, without reading them."""

from __future__ import annotations

import math
from itertools import pairwise
from pathlib import Path

import onnx

from ...base.dtypes import DType
from ...base.errors import Place
from ...base.marks import TRAILER_BYTES, mark_in
from .findings import PlanFault


def stored_bytes(tensor: onnx.TensorProto) -> int:
    return (math.prod(tensor.dims) * DType(tensor.data_type).bits + 7) // 8


def check_side_files(model: onnx.ModelProto, path: Path, rank: int) -> None:
    """The marks have been compared when the model was read."""
    extents: dict[str, dict[tuple[int, int], str]] = {}
    marked: set[str] = set()

    def fault(name: str, message: str) -> PlanFault:
        return PlanFault(f"rank {rank} {message}", Place(str(path), node=name))

    for tensor in model.graph.initializer:
        if not (entries := {entry.key: entry.value for entry in tensor.external_data}):
            continue
        size, file = stored_bytes(tensor), entries.get("location", "")
        offset, length = entries.get("offset", "0"), entries.get("length", str(size))
        if not offset.isdecimal() or length != str(size):
            raise fault(tensor.name, f"needs {size} bytes, but is given {length} at {offset}")
        extents.setdefault(file, {})[int(offset), int(offset) + size] = tensor.name
        if mark_in(tensor.metadata_props):
            marked.add(file)
    for file, names in extents.items():
        side, spans = path.parent / file, sorted(names)
        if not side.is_file():
            raise fault(names[spans[0]], f"looks for it in {file}, which is missing")
        if marked and file not in marked:
            raise fault(names[spans[0]], f"looks for it in {file}, which is not its side file")
        available = side.stat().st_size - TRAILER_BYTES * (file in marked)
        for before, after in pairwise(spans):
            if after[0] < before[1]:
                raise fault(names[after], f"has it in the bytes of {names[before]}")
        if spans[-1][1] > available:
            message = f"needs {file} up to byte {spans[-1][1]}, but it has {available}"
            raise fault(names[spans[-1]], message)
