"""The plan file: one model per rank, and which inputs and outputs are divided."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, cast

import numpy as np

from ..base.dtypes import Array
from ..base.errors import MeshwrightError, Place

FORMAT: Final = 1
_MAX_SIZE: Final = 1 << 62


@dataclass(frozen=True)
class Split:
    """Each rank holds its half-open `ranges` along `axis`, concatenated in order."""

    axis: int
    ranges: tuple[tuple[tuple[int, int], ...], ...]

    @property
    def size(self) -> int:
        """The length of the whole axis."""
        return max((stop for spans in self.ranges for _, stop in spans), default=0)

    def local_size(self, rank: int) -> int:
        return sum(stop - start for start, stop in self.ranges[rank])

    def first_gap(self) -> int | None:
        """The first index that no rank holds."""
        covered = 0
        for start, stop in sorted(span for spans in self.ranges for span in spans):
            if start > covered:
                return covered
            covered = max(covered, stop)
        return None

    def part(self, whole: Array, rank: int) -> Array:
        return np.take(whole, self._indices(rank), self.axis)

    def join(self, parts: Sequence[Array]) -> Array:
        """The whole array. Where ranks overlap, the lowest rank's copy is kept."""
        shape = list(parts[0].shape)
        shape[self.axis] = self.size
        whole = np.empty(shape, parts[0].dtype)
        for rank in reversed(range(len(parts))):
            rows = np.moveaxis(parts[rank], self.axis, 0)
            np.moveaxis(whole, self.axis, 0)[self._indices(rank)] = rows
        return whole

    def _indices(self, rank: int) -> Array:
        return np.concatenate([np.arange(*span) for span in ((0, 0), *self.ranges[rank])])


@dataclass(frozen=True)
class Plan:
    """A compiled model. A lone `.onnx` file is a plan of one rank."""

    path: Path
    ranks: tuple[Path, ...]
    split: Mapping[str, Split] = field(default_factory=dict[str, Split])
    document: Mapping[str, Any] = field(default_factory=dict[str, Any])
    """The file as it was read, for its further keys."""

    @staticmethod
    def read(path: Path) -> Plan:
        """Read a `.plan.json`, a model, or the plan that `opt-tool -o path` wrote."""
        beside = path.parent / f"{path.stem}.plan.json"
        if path.suffix.lower() == ".onnx" and beside.is_file():
            plan = Plan.read(beside)
            if not path.exists() or plan.ranks == (path,):
                return plan
        if path.suffix.lower() == ".onnx":
            return Plan.of_model(path)
        try:
            return _parse(path, json.loads(path.read_bytes(), object_pairs_hook=_unique_keys))
        except OSError as error:
            raise _error(path, f"cannot read the plan: {error.strerror}") from None
        except json.JSONDecodeError as error:
            place = Place(str(path), error.lineno, error.colno)
            raise MeshwrightError(f"the plan is not valid JSON: {error.msg}", place) from None
        except (UnicodeError, RecursionError):
            raise _error(path, "this is not a plan; give a .plan.json or an .onnx file") from None
        except ValueError as error:
            raise _error(path, str(error)) from None

    @staticmethod
    def of_model(path: Path) -> Plan:
        return Plan(path, (path,))

    @property
    def devices(self) -> Sequence[int]:
        """Each rank's number in the communicator, which `groups` of a collective refers to."""
        return self.document.get("devices", range(len(self.ranks)))

    def part(self, name: str, whole: Any, rank: int) -> Any:
        """What `rank` holds of an input or output."""
        return self.split[name].part(whole, rank) if name in self.split else whole

    def error(self, message: str) -> MeshwrightError:
        return _error(self.path, message)


def _error(path: Path, message: str) -> MeshwrightError:
    return MeshwrightError(message, Place(str(path)))


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f'the key "{key}" appears twice in one object')
        found[key] = value
    return found


def _object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object")
    return cast("dict[str, Any]", value)


def _list(value: object, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"{what} must be a list")
    return cast("list[Any]", value)


def _parse(path: Path, content: object) -> Plan:
    document = _object(content, "the plan")
    version = document.get("format")
    if version is None:
        raise ValueError('this is not a plan: it has no "format"')
    if type(version) is not int or version != FORMAT:
        raise ValueError(f'"format" is {json.dumps(version)}, but this version reads {FORMAT}')
    names = _list(document.get("ranks"), '"ranks"')
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError('"ranks" must name one model file for each rank')
    for rank, name in enumerate(names):
        if not (path.parent / name).is_file():
            raise ValueError(f"the model of rank {rank}, {name}, is not beside the plan")
    devices = _list(document.get("devices", list(range(len(names)))), '"devices"')
    if not len({d for d in devices if type(d) is int}) == len(devices) == len(names):
        raise ValueError('"devices" must give each rank a different integer')
    split = {
        name: _parse_split(f'the split of "{name}"', entry, len(names))
        for name, entry in _object(document.get("split", {}), '"split"').items()
    }
    return Plan(path, tuple(path.parent / name for name in names), split, document)


def _parse_split(what: str, content: object, ranks: int) -> Split:
    entry = _object(content, what)
    if type(entry.get("axis")) is not int:
        raise ValueError(f'{what} needs an integer "axis"')
    ranges = _list(entry.get("ranges"), f'"ranges" in {what}')
    if len(ranges) != ranks:
        raise ValueError(f"{what} has ranges for {len(ranges)} ranks, but the plan has {ranks}")

    def span(item: object) -> tuple[int, int]:
        match item:
            case [int(start), int(stop)] if 0 <= start <= stop < _MAX_SIZE:
                if type(start) is int and type(stop) is int:
                    return start, stop
            case _:
                pass
        raise ValueError(f"{what} has the range {json.dumps(item)}; write [start, stop]")

    per_rank = (_list(spans, f"each rank's ranges in {what}") for spans in ranges)
    split = Split(entry["axis"], tuple(tuple(map(span, spans)) for spans in per_rank))
    if (gap := split.first_gap()) is not None:
        raise ValueError(f"{what} gives index {gap} to no rank")
    return split
