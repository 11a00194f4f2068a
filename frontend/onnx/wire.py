"""Reads a model file without its large tensors.

The scan copies the protobuf fields that are small, enters the large messages that can hold a
tensor, and puts a note of its position in place of each large payload. protobuf parses the rest.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Final

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from ...base.errors import MeshwrightError
from ...base.files import check_not_pointer
from ...ir.query import SMALL_CONSTANT_BYTES
from .limits import MAX_NESTING

_CHILDREN: Final[dict[str, dict[int, str]]] = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {},
}
"""For each message, the numbers of the fields that lead to tensors."""

_PAYLOADS: Final = {
    4: "float_data",
    5: "int32_data",
    7: "int64_data",
    9: "raw_data",
    10: "double_data",
    11: "uint64_data",
}
_TRAINING_INFO: Final = 20
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES: Final = {1: 8, 5: 4}
"""The lengths of the other wire types."""
_WINDOW_BYTES: Final = 1 << 16
_HEADER_BYTES: Final = 20
_NOTE_KEY: Final = "\0payload"


@dataclass(frozen=True)
class Payload:
    """Where the model file holds a tensor's elements, and in which of its fields."""

    field: str
    offset: int
    length: int


@dataclass(frozen=True)
class Skeleton:
    """A model whose large tensors are still on disk."""

    model: ModelProto
    payloads: dict[str, Payload]

    def payload(self, tensor: TensorProto) -> Payload | None:
        notes = (entry.value for entry in tensor.external_data if entry.key == _NOTE_KEY)
        return self.payloads.get(next(notes, ""))


def read_skeleton(path: Path) -> Skeleton:
    try:
        if not path.is_file() and path.exists():
            raise MeshwrightError("this is not a regular file; name a .onnx file")
        with path.open("rb", buffering=0) as file:
            check_not_pointer(file.read(64), "the model")
            scanner, size = _Scanner(file), os.fstat(file.fileno()).st_size
            data = scanner.message("model", 0, size, 0)
        model = ModelProto.FromString(data)
    except OSError as error:
        raise MeshwrightError(f"cannot read the model: {error.strerror}") from None
    except DecodeError as error:
        raise _corrupt(str(error)) from None
    if not model.HasField("graph"):
        raise _corrupt("it holds no graph" if size else "the file is empty")
    return Skeleton(model, scanner.payloads)


def _corrupt(reason: str) -> MeshwrightError:
    advice = "download or export it again"
    return MeshwrightError(f"not an ONNX model, or truncated or corrupt: {reason}; {advice}")


def _encode_varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 128:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes([*digits, value])


class _Scanner:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.payloads: dict[str, Payload] = {}
        self.window, self.base = b"", 0

    def read(self, start: int, stop: int) -> bytes:
        if start < self.base or stop > self.base + len(self.window):
            self.file.seek(start)
            self.window, self.base = self.file.read(max(stop - start, _WINDOW_BYTES)), start
        return self.window[start - self.base : stop - self.base]

    def field(self, start: int, limit: int) -> tuple[int, int, int]:
        """The tag of the field at `start`, where its contents begin, and where it ends."""
        header = self.read(start, min(start + _HEADER_BYTES, limit))
        tag, used = _varint(header, 0, start)
        wire_type, length = tag & 7, _FIXED_BYTES.get(tag & 7)
        if wire_type in (_VARINT, _DELIMITED):
            value, used = _varint(header, used, start)
            length = value if wire_type == _DELIMITED else 0
        if length is None or tag < 8:
            raise _corrupt(f"byte {start} starts no field")
        if (end := start + used + length) > limit:
            raise _corrupt(f"the field at byte {start} runs to byte {end}, past the end at {limit}")
        return tag, start + used, end

    def message(self, kind: str, start: int, end: int, depth: int) -> bytes:
        """The bytes from `start` to `end`, without the large payloads among them."""
        if depth > 3 * MAX_NESTING + 5:  # A graph, a node and an attribute for each level.
            raise MeshwrightError(f"subgraphs are nested more than {MAX_NESTING} deep")
        pieces: list[bytes] = []
        copied = position = start
        while position < end:
            tag, contents, stop = self.field(position, end)
            if stop - contents > SMALL_CONSTANT_BYTES:
                number = tag >> 3
                replacement = None
                if child := _CHILDREN[kind].get(number):
                    inner = self.message(child, contents, stop, depth + 1)
                    replacement = _encode_varint(tag) + _encode_varint(len(inner)) + inner
                elif kind == "tensor" and number in _PAYLOADS and self._alone(number, start, end):
                    replacement = self._note(Payload(_PAYLOADS[number], contents, stop - contents))
                elif kind == "model" and number == _TRAINING_INFO:
                    replacement = _encode_varint(tag) + _encode_varint(0)
                if replacement is not None:
                    pieces += (self.read(copied, position), replacement)
                    copied = stop
            position = stop
        return b"".join([*pieces, self.read(copied, end)])

    def _alone(self, number: int, start: int, end: int) -> bool:
        """Whether a field occurs once. A writer may give a repeated field in several runs."""
        count = 0
        while start < end and count < 2:
            tag, _, start = self.field(start, end)
            count += tag >> 3 == number
        return count == 1

    def _note(self, payload: Payload) -> bytes:
        self.payloads[str(payload.offset)] = payload
        note = TensorProto()
        note.external_data.add(key=_NOTE_KEY, value=str(payload.offset))
        return note.SerializeToString()


def _varint(data: bytes, position: int, place: int) -> tuple[int, int]:
    value = shift = 0
    for byte in data[position : position + 10]:
        value |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            return value, position + shift // 7
    raise _corrupt(f"the field at byte {place} is cut short")
