"""Attribute values, weights and types that differ from rank to rank."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, cast

from ..base import dims
from ..base.weights import Leaf, Weight
from ..base.weights.views import Concat
from .types import TensorType, tensor


def first_per_rank(value: Any) -> dims.PerRank | None:
    """A rank-dependent dim of an attribute value, weight or type, if it has any."""
    if isinstance(value, tuple):
        return next(filter(None, map(first_per_rank, cast("tuple[Any, ...]", value))), None)
    if isinstance(value, Concat):
        return _in_concat(value)
    if isinstance(value, Weight):
        return None if isinstance(value, Leaf) else first_per_rank(value.arguments)
    if isinstance(value, TensorType):
        return first_per_rank(value.shape)
    return value if isinstance(value, dims.PerRank) else None


@lru_cache(maxsize=1 << 10)
def _in_concat(weight: Concat) -> dims.PerRank | None:
    """A stack of experts has hundreds of sources, and is asked once for each expert and rank."""
    return first_per_rank(weight.sources)


def depends_on_rank(value: Any) -> bool:
    """Whether `for_rank` would change an attribute value, weight or type."""
    return first_per_rank(value) is not None


def for_rank(value: Any, position: Mapping[str, int]) -> Any:
    """An attribute value, weight or type with its rank-dependent dims resolved."""
    if isinstance(value, dims.PerRank):
        return dims.on_rank(value, position)
    if isinstance(value, tuple):
        return tuple(for_rank(item, position) for item in cast("tuple[Any, ...]", value))
    if isinstance(value, Concat) and _in_concat(value) is None:
        return value
    if isinstance(value, Weight) and not isinstance(value, Leaf):
        arguments = for_rank(value.arguments, position)
        # A view that is the same on all ranks keeps what it has cached.
        return value if arguments == value.arguments else type(value)(*arguments)
    if isinstance(value, TensorType) and value.shape is not None:
        return tensor(value.dtype, for_rank(value.shape, position), value.sharding)
    return value
