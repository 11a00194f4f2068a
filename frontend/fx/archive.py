"""Reads a `.pt2` archive without torch.

The graph is JSON and the weights are raw bytes in an uncompressed zip, so nothing is unpickled or
evaluated, and each weight becomes a reference into the archive.
"""

from __future__ import annotations

import json
import math
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from ...base.errors import BAD_DATA, MeshwrightError, Place
from ...base.files import check_not_pointer
from ...base.weights import Dense, File, Weight, views
from .program import Program, Ref, TensorMeta, range_guards
from .serialized import GraphReader

SCHEMA_MAJOR: Final = 8
_SAVE_AGAIN: Final = "save the program again with torch.export.save of torch 2.9 or newer"
_LOCAL_HEADER: Final = struct.Struct("<4s22xHH")
_MAX_JSON_BYTES: Final = 2 << 30
_WEIGHT_SPECS: Final = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}
_MUTATION_SPECS: Final = {
    "parameter_mutation": "parameter_name",
    "buffer_mutation": "buffer_name",
    "user_input_mutation": "user_input_name",
}
_DAMAGED: Final = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError)


def read_archive(path: Path) -> Program:
    place = Place(str(path))
    try:
        with zipfile.ZipFile(path) as archive:
            return _Archive(path.absolute(), archive).program()
    except MeshwrightError as error:
        raise MeshwrightError(error.message, place) from None
    except OSError as error:
        raise MeshwrightError(f"cannot read it: {error.strerror}", place) from None
    except _DAMAGED as error:
        with path.open("rb") as file:
            check_not_pointer(file.read(64), "it", place)
        message = f"it is not a whole .pt2 archive ({error}); copy or export it again"
        raise MeshwrightError(message, place) from None
    except (*BAD_DATA, RuntimeError) as error:
        message = f"its program is malformed ({type(error).__name__}: {error}); {_SAVE_AGAIN}"
        raise MeshwrightError(message, place) from None


class _Archive:
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path, self.archive = path, archive
        self.members = {item.filename.partition("/")[2]: item for item in archive.infolist()}
        self.reader = GraphReader()

    def json(self, name: str) -> Any:
        if name not in self.members:
            raise MeshwrightError(f"it has no {name}; {_SAVE_AGAIN}")
        if self.members[name].file_size > _MAX_JSON_BYTES:
            raise MeshwrightError(f"{name} is larger than the limit of 2 GiB")
        return json.loads(self.archive.read(self.members[name]))

    def model_name(self) -> str:
        names = [Path(name).stem for name in self.members if name.startswith("models/")]
        if len(names) > 1 and "model" not in names:
            raise MeshwrightError(f"it holds several programs ({', '.join(names)}); save only one")
        return names[0] if len(names) == 1 else "model"

    def program(self) -> Program:
        if "archive_format" not in self.members:
            raise zipfile.BadZipFile("it is cut short, or of a format before torch 2.9")
        name = self.model_name()
        model = self.json(f"models/{name}.json")
        if (major := model["schema_version"]["major"]) != SCHEMA_MAJOR:
            raise MeshwrightError(
                f"it has schema version {major}, and only {SCHEMA_MAJOR} is understood; "
                "load it with torch.export.load and pass the program to the Python API"
            )
        if "byteorder" in self.members and self.archive.read(self.members["byteorder"]) == b"big":
            raise MeshwrightError("it was saved on a big-endian machine")
        stored: dict[str, tuple[str, Any]] = {}
        for folder in ("weights", "constants"):
            entries = self.json(f"data/{folder}/{name}_{folder}_config.json")["config"]
            stored |= {path: (folder, entry) for path, entry in entries.items()}
        program = Program(self.reader.graph(model["graph_module"]["graph"]))
        program.guards = [str(guard) for guard in model.get("guards_code", ())]
        for symbol, bounds in model["range_constraints"].items():
            program.guards += range_guards(symbol, bounds["min_val"], bounds["max_val"])
        program.hints = self.reader.hints
        self.read_signature(program, model["graph_module"]["signature"], stored)
        _check_interface(program)
        return program

    def read_signature(
        self, program: Program, signature: Any, stored: Mapping[str, tuple[str, Any]]
    ) -> None:
        for spec in signature["input_specs"]:
            [(kind, fields)] = spec.items()
            if kind in _WEIGHT_SPECS:
                path = fields[_WEIGHT_SPECS[kind]]
                weight = self.weight(path, *stored[path])
                program.weights[str(fields["arg"]["name"])] = (path, weight)
            elif kind == "user_input":
                if isinstance(value := self.reader.argument(fields["arg"]), Ref):
                    program.inputs.append(value.name)
            elif kind != "constant_input":
                raise MeshwrightError(f"an input of kind {kind} has no form in ONNX")
        targets: list[tuple[str, bool] | None] = []
        for spec in signature["output_specs"]:
            [(kind, fields)] = spec.items()
            key = _MUTATION_SPECS.get(kind)
            targets.append((str(fields[key]), "user" in kind) if key else None)
        program.sort_outputs(targets)

    def weight(self, path: str, folder: str, entry: Any) -> Weight:
        if entry["use_pickle"]:
            raise MeshwrightError(
                f"{path} is stored as a pickle, which could run code when read; "
                "export the model with plain tensors"
            )
        meta = self.reader.tensor_meta(entry["tensor_meta"])
        sizes = tuple(map(int, meta.sizes))
        if 0 in sizes:
            return Dense(meta.dtype, sizes, b"")
        member = self.members[f"data/{folder}/{entry['path_name']}"]
        if member.compress_type != zipfile.ZIP_STORED:
            raise MeshwrightError(f"the archive was compressed after saving; {_SAVE_AGAIN}")
        if not member.file_size:
            raise MeshwrightError(f"{path} has no data: the model was exported with fake tensors")
        start = int(entry["tensor_meta"]["storage_offset"]["as_int"])
        last = start + sum((n - 1) * int(s) for n, s in zip(sizes, meta.strides, strict=True))
        width = meta.dtype.bits // 8
        if start < 0 or (last + 1) * width > member.file_size:
            raise MeshwrightError(f"{path} needs more bytes than {member.filename} has")
        return self.strided(path, meta, self.data_offset(member) + start * width)

    def data_offset(self, member: zipfile.ZipInfo) -> int:
        with self.path.open("rb") as file:
            file.seek(member.header_offset)
            magic, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            offset = file.tell() + name_length + extra_length
            if magic != b"PK\x03\x04" or offset + member.file_size > file.seek(0, 2):
                raise zipfile.BadZipFile(f"{member.filename} is damaged")
        return offset

    def strided(self, path: str, meta: TensorMeta, offset: int) -> Weight:
        """A tensor with any strides, as views of a row-major block of the file."""
        sizes, strides = tuple(map(int, meta.sizes)), tuple(map(int, meta.strides))
        order = sorted((a for a, n in enumerate(sizes) if n > 1), key=lambda a: -strides[a])
        kept = tuple(sizes[axis] for axis in order)
        if all(strides[a] == math.prod(kept[i + 1 :]) for i, a in enumerate(order)):
            if order == sorted(order):
                return File(meta.dtype, sizes, self.path, offset)
            weight: Weight = File(meta.dtype, kept, self.path, offset)
            weight = views.Transpose(weight, tuple(order.index(axis) for axis in sorted(order)))
            return weight if weight.shape == sizes else views.Reshape(weight, sizes)
        if min(strides) < 0:
            raise MeshwrightError(f"{path} has a negative stride")
        span = 1 + sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True))
        return views.Strided(File(meta.dtype, (span,), self.path, offset), sizes, strides)


def _check_interface(program: Program) -> None:
    """The importer takes for granted that torch recorded the type of each input and output."""
    results = [*dict(program.outputs).values(), *program.updates.values()]
    for name in (*program.inputs, *(result.name for result in results)):
        if name not in program.graph.meta:
            raise ValueError(f"{name} has no type")
