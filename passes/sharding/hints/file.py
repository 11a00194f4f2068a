"""The hints file, as `polygraphy template shard-hints` writes it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Final, Literal

from msgspec import Struct, structs

from ....base.typed_json import read_json, typed


class _Hint(Struct, frozen=True, forbid_unknown_fields=True):
    """Each subclass and field is named as in the file."""


class DistCollective(_Hint, frozen=True):
    group_size: int = 0
    root: int = -1
    nb_rank: int = 1
    reduce_op: Literal["sum", "prod", "min", "max", "avg"] = "max"
    groups: tuple[int, ...] = ()


class FusedAttention(_Hint, frozen=True):
    is_causal: bool = False
    q_shuffle: tuple[int, ...] | None = None
    k_shuffle: tuple[int, ...] | None = None
    v_shuffle: tuple[int, ...] | None = None
    nb_rank: int = 1


class AttentionLayerHint(_Hint, frozen=True):
    q: str
    gather_kv: bool = True
    gather_q: bool = False
    replace: FusedAttention | None = None


class ShardTensor(_Hint, frozen=True):
    name: str
    seq_len_idx: int
    rank: int | None = None


class _PositionalHints(_Hint, frozen=True):
    """The first fields of `ShardHints`: a class's own fields are all keyword-only, or none."""

    parallelism: Literal["CP", "TP"]
    attention_layers: tuple[AttentionLayerHint, ...] = ()


class ShardHints(_PositionalHints, frozen=True, kw_only=True):
    dist_collectives: DistCollective
    inputs: tuple[ShardTensor, ...] = ()
    outputs: tuple[ShardTensor, ...] = ()
    k_seq_len_idx: int | None = None
    v_seq_len_idx: int | None = None
    kv_rank: int | None = None

    @property
    def pass_name(self) -> str:
        return f"{self.parallelism.lower()}-shard"


_CLASS_KEY: Final = "polygraphy_class"


def read_hints(path: Path) -> ShardHints:
    def untagged(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if key != _CLASS_KEY}

    if_binary = "this is not a JSON file of hints"
    content = read_json(path, "the hints file", if_binary, object_hook=untagged)
    return typed(content, ShardHints, path)


def format_hints(hints: ShardHints) -> str:
    def tagged(value: _Hint) -> dict[str, Any]:
        return {**structs.asdict(value), _CLASS_KEY: type(value).__name__}

    return json.dumps(hints, default=tagged, indent=4) + "\n"
