"""The hints file, as `polygraphy template shard-hints` writes it."""

from __future__ import annotations

import json
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Final, Literal, cast, get_args, get_origin, get_type_hints

from ....base.errors import MeshwrightError, Place

# Each class and field is named as in the file.


@dataclass(frozen=True)
class DistCollective:
    group_size: int = 0
    root: int = -1
    nb_rank: int = 1
    reduce_op: Literal["sum", "prod", "min", "max", "avg"] = "max"
    groups: tuple[int, ...] = ()


@dataclass(frozen=True)
class FusedAttention:
    is_causal: bool = False
    q_shuffle: tuple[int, ...] | None = None
    k_shuffle: tuple[int, ...] | None = None
    v_shuffle: tuple[int, ...] | None = None
    nb_rank: int = 1


@dataclass(frozen=True)
class AttentionLayerHint:
    q: str
    gather_kv: bool = True
    gather_q: bool = False
    replace: FusedAttention | None = None


@dataclass(frozen=True)
class ShardTensor:
    name: str
    seq_len_idx: int
    rank: int | None = None


@dataclass(frozen=True)
class ShardHints:
    parallelism: Literal["CP", "TP"]
    attention_layers: tuple[AttentionLayerHint, ...] = ()
    dist_collectives: DistCollective = field(kw_only=True)
    inputs: tuple[ShardTensor, ...] = ()
    outputs: tuple[ShardTensor, ...] = ()
    k_seq_len_idx: int | None = None
    v_seq_len_idx: int | None = None
    kv_rank: int | None = None

    @property
    def pass_name(self) -> str:
        return f"{self.parallelism.lower()}-shard"


_CLASS_KEY: Final = "polygraphy_class"
_NOUNS: Final[dict[Any, str]] = {int: "an integer", bool: "true or false", str: "a string"}


def read_hints(path: Path) -> ShardHints:
    place = Place(str(path))
    try:
        return _convert(json.loads(path.read_bytes()), ShardHints, "")
    except OSError as error:
        raise MeshwrightError(f"cannot read the hints: {error.strerror}", place) from None
    except json.JSONDecodeError as error:
        place = Place(str(path), error.lineno, error.colno)
        raise MeshwrightError(f"the hints are not valid JSON: {error.msg}", place) from None
    except (UnicodeError, RecursionError):
        raise MeshwrightError("this is not a JSON file of hints", place) from None
    except ValueError as error:
        raise MeshwrightError(str(error), place) from None


def _convert(value: Any, kind: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return (
            None
            if value is None and NoneType in arguments
            else _convert(value, arguments[0], where)
        )
    if is_dataclass(kind) and isinstance(value, dict):
        return _convert_object(cast("dict[str, Any]", value), kind, where)
    if origin is tuple and isinstance(value, list):
        items = enumerate(cast("list[Any]", value))
        return tuple(_convert(item, arguments[0], f"{where}[{i}]") for i, item in items)
    if value in arguments if origin is Literal else type(value) is kind:
        return value
    expected = _NOUNS.get(kind, "a list" if origin is tuple else "an object")
    expected = f"one of {', '.join(arguments)}" if origin is Literal else expected
    raise ValueError(f"{where or 'the hints'} must be {expected}, not {json.dumps(value)[:60]}")


def _convert_object(entries: dict[str, Any], kind: Any, where: str) -> Any:
    types, prefix = get_type_hints(kind), f"{where}." if where else ""
    for key in sorted(entries.keys() - types.keys() - {_CLASS_KEY}):
        raise ValueError(f"unknown key {prefix}{key}; the keys there are {', '.join(types)}")
    for spec in fields(kind):
        if spec.name not in entries and spec.default is MISSING:
            raise ValueError(f"{prefix}{spec.name} is missing")
    given = {key: value for key, value in entries.items() if key in types}
    return kind(**{key: _convert(value, types[key], prefix + key) for key, value in given.items()})


def format_hints(hints: ShardHints) -> str:
    def tagged(value: Any) -> dict[str, Any]:
        return {**vars(value), _CLASS_KEY: type(value).__name__}

    return json.dumps(hints, default=tagged, indent=4) + "\n"
