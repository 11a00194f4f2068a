"""Turns ONNX tensors into weights: small ones are read, and large ones stay where they are."""

from __future__ import annotations

import math
import os
import stat
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Final

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper

from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from ...base.files import check_not_pointer
from ...base.marks import check_side_file, mark_in
from ...base.weights import Dense, File, Weight
from ...base.weights.varints import Varints, elements_per_entry, from_entries
from ...dialects.tensor.protos import element_type
from ...ir.query import SMALL_CONSTANT_BYTES
from .declared import text
from .limits import MAX_RANK, MAX_SPARSE_BYTES
from .wire import Payload, Skeleton

_FIXED_WIDTH: Final = {"float_data": np.float32, "double_data": np.float64}


class SideFiles:
    """Finds the files that hold a model's external weights, and decides whether they may be read.

    A model may read from its own folder and from the folders that the user names. Links are
    followed first. The folder that the model's own link leads to counts as its own, which is how
    a Hugging Face cache stores every file.
    """

    def __init__(self, model: Path, folders: Sequence[Path], *, required: bool) -> None:
        allowed = (model.parent, Path(os.path.realpath(model)).parent, *folders)
        self.searched = [Path(os.path.realpath(folder)) for folder in allowed]
        self.required = required
        self.find = cache(self._examine)

    def _examine(self, location: str) -> tuple[Path, int | None]:
        """The file and its size, which is None where it is missing and that is allowed."""
        if not location or "\0" in location:
            raise MeshwrightError("its data is external, but it names no valid file")
        candidates = [Path(os.path.realpath(folder / location)) for folder in self.searched]
        path = next(filter(os.path.exists, candidates), candidates[0])
        if not any(path.is_relative_to(folder) for folder in self.searched):
            raise MeshwrightError(
                f'its data "{location}" is outside the model\'s folder, at {path}; '
                f"if you trust the model, allow that with --weights-dir {path.parent}"
            )
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise MeshwrightError(f"its data {path} is not a regular file")
            with path.open("rb") as file:
                check_not_pointer(file.read(64), str(path))
        except FileNotFoundError:
            if not self.required:
                return path, None
            raise MeshwrightError(
                f"its data file {path} is missing; put it beside the model, "
                "or name its folder with --weights-dir"
            ) from None
        except OSError as error:
            raise MeshwrightError(f"cannot read {path}: {error.strerror}") from None
        return path, status.st_size


class TensorReader:
    def __init__(self, path: Path, skeleton: Skeleton, side_files: SideFiles) -> None:
        self.path, self.skeleton, self.side_files = path.resolve(), skeleton, side_files

    def read(self, tensor: TensorProto) -> Weight:
        dtype, dims = element_type(tensor.data_type), tuple(tensor.dims)
        if dtype is DType.UNKNOWN or len(dims) > MAX_RANK or min(dims, default=0) < 0:
            raise MeshwrightError(f"{dtype}{list(dims)} is not a valid type for a constant")
        if math.prod(max(dim, 1) for dim in dims) >= 1 << 56:
            raise MeshwrightError(f"{dtype}{list(dims)} is too large to be a constant")
        if dtype is DType.STRING:
            return Dense(dtype, dims, tuple(map(text, tensor.string_data)))
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._external(tensor, dtype, dims)
        if tensor.external_data and (payload := self.skeleton.payload(tensor)):
            return self._inline(payload, dtype, dims)
        if tensor.HasField("raw_data"):
            return Dense(dtype, dims, tensor.raw_data)
        field = helper.tensor_dtype_to_field(dtype)
        entries = list(getattr(tensor, field))
        if field in _FIXED_WIDTH:
            return Dense(dtype, dims, np.array(entries, _FIXED_WIDTH[field]).tobytes())
        _check_entries(len(entries), len(entries), dtype, dims)
        wide = np.array(entries, np.uint64 if field == "uint64_data" else np.int64)
        return Dense.of(from_entries(wide, dtype)[: math.prod(dims)].reshape(dims))

    def _inline(self, payload: Payload, dtype: DType, dims: tuple[int, ...]) -> Weight:
        if payload.field not in ("raw_data", helper.tensor_dtype_to_field(dtype)):
            raise MeshwrightError(f"{dtype} elements cannot be stored in {payload.field}")
        if payload.field == "raw_data" or payload.field in _FIXED_WIDTH:
            weight = File(dtype, dims, self.path, payload.offset)
            _check_length(weight, payload.length)
            return weight
        _check_entries(payload.length // 10, payload.length, dtype, dims)
        return _loaded_if_small(Varints(dtype, dims, self.path, payload.offset, payload.length))

    def _external(self, tensor: TensorProto, dtype: DType, dims: tuple[int, ...]) -> Weight:
        entries = {text(entry.key): text(entry.value) for entry in tensor.external_data}
        path, size = self.side_files.find(entries.get("location", ""))
        weight = File(dtype, dims, path, _count(entries, "offset") or 0)
        # Some writers give a length of 0 to mean that they leave it out.
        _check_length(weight, _count(entries, "length") or weight.nbytes)
        if size is None:
            return weight
        if mark := mark_in(tensor.metadata_props):
            check_side_file(path, mark, self.path)
        if (end := weight.end) > size:
            raise MeshwrightError(
                f"needs bytes {weight.offset} to {end} of {path}, which has only {size}; "
                "the file is truncated or belongs to another model"
            )
        return _loaded_if_small(weight)

    def read_sparse(self, sparse: SparseTensorProto) -> Weight:
        values, indices = self.read(sparse.values), self.read(sparse.indices)
        dims = tuple(sparse.dims)
        size = math.prod(max(dim, 1) for dim in dims) * values.dtype.numpy.itemsize
        if size > MAX_SPARSE_BYTES:
            limit = f"a sparse constant may expand to {MAX_SPARSE_BYTES >> 20} MiB"
            raise MeshwrightError(f"{limit}; store this one densely")
        try:
            dense = np.full(dims, "" if values.dtype is DType.STRING else 0, values.dtype.numpy)
            where = indices.array()
            flat = where if where.ndim == 1 else np.ravel_multi_index(tuple(where.T), dims)
            dense.reshape(-1)[flat] = values.array()
        except (IndexError, TypeError, ValueError):
            raise MeshwrightError("the sparse indices do not fit its values and shape") from None
        return Dense.of(dense)


def _count(entries: dict[str, str], key: str) -> int | None:
    word = entries.get(key)
    if word and not (word.isascii() and word.isdigit() and len(word) < 20):
        raise MeshwrightError(f'the {key} of its external data, "{word}", is not a byte count')
    return int(word) if word else None


def _check_length(weight: Weight, length: int) -> None:
    if length != weight.nbytes:
        kind = f"{weight.dtype}{list(weight.shape)}"
        raise MeshwrightError(f"has {length} bytes of data, but {kind} takes {weight.nbytes}")


def _check_entries(fewest: int, most: int, dtype: DType, dims: tuple[int, ...]) -> None:
    if not fewest <= -(-math.prod(dims) // elements_per_entry(dtype)) <= most:
        raise MeshwrightError(f"the data does not fill {dtype}{list(dims)}")


def _loaded_if_small(weight: Weight) -> Weight:
    return Dense.of(weight.array()) if weight.nbytes <= SMALL_CONSTANT_BYTES else weight
