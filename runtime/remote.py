"""Remote memory: a model's weights where they lie on disk, and a file for what is stored."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Final, NamedTuple

import numpy as np
import onnx

from ..base.dtypes import Array, DType, pack
from ..base.errors import MeshwrightError, Place
from .model import read_tensor
from .session import Packed

_WORTH_MAPPING: Final = 1 << 20
_POPULATE: Final = getattr(mmap, "MAP_POPULATE", 0)


class Extent(NamedTuple):
    """A tensor's bytes: in a file at an offset, or else in the model itself."""

    dtype: DType
    shape: tuple[int, ...]
    source: IO[bytes] | onnx.TensorProto
    offset: int = 0

    @property
    def size(self) -> int:
        return (math.prod(self.shape) * self.dtype.bits + 7) // 8


class Remote:
    """`read` may be called from another thread."""

    def __init__(self, folder: Path, tensors: Mapping[str, onnx.TensorProto]) -> None:
        self._folder, self._closing = folder, ExitStack()
        self._files: dict[str, IO[bytes]] = {}
        self._spill: IO[bytes] | None = None
        self._rooms: dict[str, tuple[int, int]] = {}
        self._end = 0
        try:
            self.extents = {name: self._locate(name, tensor) for name, tensor in tensors.items()}
        except MeshwrightError:
            self.close()
            raise

    def _locate(self, name: str, tensor: onnx.TensorProto) -> Extent:
        if not 0 < tensor.data_type < len(DType) or tensor.data_type == DType.STRING:
            raise MeshwrightError(f"{name} has no fixed size, so it cannot be streamed")
        extent = Extent(DType(tensor.data_type), tuple(tensor.dims), tensor)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return extent
        fields = {item.key: item.value for item in tensor.external_data}
        location, offset = fields.get("location", ""), fields.get("offset", "0")
        if Path(location).is_absolute() or ".." in Path(location).parts or not offset.isdecimal():
            raise MeshwrightError(f"{name} must be at an offset of a file in the model's folder")
        place = Place(str(self._folder / location))
        if location not in self._files:
            try:
                file = (self._folder / location).open("rb", buffering=0)
            except OSError as error:
                raise MeshwrightError(f"cannot read weights: {error.strerror}", place) from None
            self._files[location] = self._closing.enter_context(file)
        file = self._files[location]
        if (end := int(offset) + extent.size) > (size := os.fstat(file.fileno()).st_size):
            raise MeshwrightError(f"{name} ends at byte {end}, but the file has {size}", place)
        return extent._replace(source=file, offset=int(offset))

    def can_map(self, name: str) -> bool:
        """Whether a tensor is large, and lies aligned in a file that this process never writes."""
        extent = self.extents[name]
        in_file = any(extent.source is file for file in self._files.values())
        is_aligned = extent.offset % 64 == 0
        return bool(_POPULATE) and in_file and is_aligned and extent.size >= _WORTH_MAPPING

    def map(self, name: str, *, populate: bool = True) -> Array:
        """A tensor's bytes. Paging them all in now takes a quarter of the time that a copy does."""
        extent = self.extents[name]
        assert not isinstance(extent.source, onnx.TensorProto)
        skipped = extent.offset % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(
                extent.source.fileno(),
                skipped + extent.size,
                flags=mmap.MAP_SHARED | _POPULATE * populate,
                prot=mmap.PROT_READ,
                offset=extent.offset - skipped,
            )
        except (OSError, ValueError) as error:
            raise MeshwrightError(f"cannot map {name}: {error}") from None
        return np.frombuffer(pages, np.uint8, offset=skipped)

    def read(self, name: str, buffer: Array) -> Array | Packed:
        """Fill `buffer`, which has the tensor's size in bytes, and return it as that tensor."""
        _, _, source, offset = self.extents[name]
        if isinstance(source, onnx.TensorProto):
            buffer[:] = pack(read_tensor(source, self._folder))
        else:
            _read_fully(source, buffer, offset, name)
        return self.typed(name, buffer)

    def typed(self, name: str, buffer: Array) -> Array | Packed:
        dtype, shape, _, _ = self.extents[name]
        if dtype.bits < 8:
            return Packed(dtype, shape, buffer)
        return buffer.view(dtype.numpy).reshape(shape)

    def write(self, name: str, value: Array | Packed) -> None:
        if isinstance(value, Packed):
            dtype, data = value.element, value.data
        else:
            dtype, data = DType.of(value.dtype), pack(value)
        offset, room = self._rooms.get(name, (0, -1))
        if data.size > room:  # Doubling keeps the file short while a sequence grows.
            offset, room = self._rooms[name] = self._end, max(data.size, 2 * room)
            self._end += room
        try:
            if self._spill is None:
                self._spill = self._closing.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            done = 0
            while done < data.size:
                done += os.pwrite(self._spill.fileno(), data[done:].data, offset + done)
        except OSError as error:
            raise MeshwrightError(
                f"cannot store {name} in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with more room"
            ) from None
        self.extents[name] = Extent(dtype, tuple(value.shape), self._spill, offset)

    def close(self) -> None:
        self._closing.close()


def _read_fully(file: IO[bytes], buffer: Array, offset: int, name: str) -> None:
    done = 0
    while done < buffer.size:
        try:
            count = os.preadv(file.fileno(), [buffer[done:].data], offset + done)
        except OSError as error:
            raise MeshwrightError(f"cannot read {name}: {error.strerror}") from None
        if not count:
            raise MeshwrightError(f"cannot read {name}: its file has become shorter")
        done += count
