"""A torch tensor that stands for a weight, so that torch code which rearranges it reads nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Final, Self

import torch

from ...base.weights import Leaf, Weight
from ...base.weights.views import Cast, Concat, Reshape, Take, Transpose
from ..fx.capture import dtype_from_torch
from .empty_model import torch_dtype


class LazyTensor(torch.Tensor):
    """Each op on it gives a view of its `weight`. Ops that compute new values are refused."""

    weight: Weight

    def __new__(cls, weight: Weight) -> Self:
        make: Any = cls._make_wrapper_subclass
        tensor = make(cls, weight.static_shape, dtype=torch_dtype(weight.dtype), device="cpu")
        tensor.weight = weight
        return tensor

    def __repr__(self, **_: Any) -> str:
        return f"LazyTensor({self.weight!r})"

    @classmethod
    def __torch_dispatch__(  # pyright: ignore[reportIncompatibleMethodOverride]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if (view := VIEWS.get(op.overloadpacket.__name__)) is None:
            if (parts := op.decompose(*args, **kwargs or {})) is not NotImplemented:
                return parts
            raise NotImplementedError(f"{op} computes new values")
        first = args[0].weight if isinstance(args[0], cls) else [each.weight for each in args[0]]
        result = view(first, *args[1:], **kwargs or {})
        return cls(result) if isinstance(result, Weight) else [*map(cls, result)]


def _same(weight: Weight, **_: Any) -> Weight:
    return weight


def _cast(weight: Weight, dtype: torch.dtype | None = None, **_: Any) -> Weight:
    element = weight.dtype if dtype is None else dtype_from_torch(dtype)
    return weight if element is weight.dtype else Cast(weight, element)


def _reshape(weight: Weight, shape: Sequence[int]) -> Weight:
    rest = math.prod(weight.static_shape) // max(-math.prod(shape), 1)
    dims = tuple(rest if size == -1 else size for size in shape)
    view = Reshape(weight, dims)
    if dims == weight.shape:
        return weight
    return replace(weight, dims=dims) if isinstance(weight, Leaf) else view


def _unsqueeze(weight: Weight, dim: int) -> Weight:
    shape = list(weight.static_shape)
    shape.insert(dim % (len(shape) + 1), 1)
    return _reshape(weight, shape)


def _squeeze(weight: Weight, dim: int | Sequence[int] | None = None) -> Weight:
    shape = weight.static_shape
    asked = range(len(shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {axis % len(shape) for axis in asked}
    return _reshape(weight, [n for axis, n in enumerate(shape) if n != 1 or axis not in axes])


def _permute(weight: Weight, dims: Sequence[int]) -> Weight:
    return Transpose(weight, tuple(axis % len(dims) for axis in dims))


def _transpose(weight: Weight, a: int = 0, b: int = -1) -> Weight:
    axes = list(range(len(weight.shape)))
    axes[a], axes[b] = axes[b], axes[a]
    return _permute(weight, axes)


def _slice(
    weight: Weight, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Weight:
    picked = range(weight.static_shape[dim])[start:end:step]
    if len(picked) == weight.shape[dim]:
        return weight
    runs = (
        [(i, i + 1) for i in picked] if step > 1 else [(picked.start, picked.start + len(picked))]
    )
    return Take(weight, dim % len(weight.shape), tuple(runs))


def _select(weight: Weight, dim: int, index: int) -> Weight:
    return _squeeze(_slice(weight, dim, index, index + 1 or None), dim)


def _split(weight: Weight, sizes: int | Sequence[int], dim: int = 0) -> list[Weight]:
    if isinstance(sizes, int):
        sizes = [sizes] * math.ceil(weight.static_shape[dim] / sizes)
    return [_slice(weight, dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


def _unbind(weight: Weight, dim: int = 0) -> list[Weight]:
    return [_select(weight, dim, index) for index in range(weight.static_shape[dim])]


def _concat(weights: Sequence[Weight], dim: int = 0) -> Weight:
    return Concat(tuple(weights), dim % len(weights[0].shape))


def _stack(weights: Sequence[Weight], dim: int = 0) -> Weight:
    return _concat([_unsqueeze(weight, dim) for weight in weights], dim)


VIEWS: Final[dict[str, Callable[..., Weight | list[Weight]]]] = {
    "alias": _same,
    "clone": _same,
    "detach": _same,
    "_to_copy": _cast,
    "view": _reshape,
    "_unsafe_view": _reshape,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "permute": _permute,
    "transpose": _transpose,
    "t": _transpose,
    "slice": _slice,
    "select": _select,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": _unbind,
    "cat": _concat,
    "stack": _stack,
}
