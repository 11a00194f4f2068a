"""Tells from a torch call's shapes what it does with the rows of a batch.

A forward pass is watched twice, on the whole batch and on one part. An axis whose size differs
between the two holds the rows, wherever reshapes and transposes have put them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

Shape: TypeAlias = tuple[int | None, ...]
"""None is a size that depends on data."""

_ALONG: Final = {
    **dict.fromkeys(("softmax", "softmin", "log_softmax", "sort", "argsort"), (1, -1)),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "flip"), (1, -1)),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), (1, 0)),
    **dict.fromkeys(("index_select", "index_add", "index_copy"), (1, 0)),
    **dict.fromkeys(("flipud", "multi_head_attention_forward"), (None, 0)),
    **dict.fromkeys(("scaled_dot_product_attention", "tril", "triu"), (None, -2)),
    "normalize": (2, 1),
    "roll": (2, None),
}
"""Functions that keep a shape but mix along an axis: that argument's place, and its default."""
_READS_FIRST: Final = ("to", "type_as", "expand_as", "view_as", "reshape_as")


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]


def shape_of(x: torch.Tensor) -> Shape:
    return tuple(size if type(size) is int else None for size in x.shape)


def elements(shape: Shape) -> int:
    """A size that depends on data counts as 1."""
    return math.prod(1 if size is None else size for size in shape)


@dataclass(frozen=True)
class Seen:
    """A call that gives or writes tensors."""

    name: str
    operands: list[Shape]
    results: list[Shape]
    numbers: list[Any]
    """The Python numbers among its arguments; None for one that depends on data."""


@dataclass(frozen=True)
class TorchCall:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        """`add` for `add_` and `__add__` too."""
        return getattr(self.function, "__name__", "").strip("_")

    @property
    def operands(self) -> list[torch.Tensor]:
        return tensors_in([self.args, self.kwargs])

    @property
    def read(self) -> list[torch.Tensor]:
        """The operands whose elements it reads, and not only their shapes or types."""
        if self.name.startswith("new_") or self.name.endswith("_like"):
            return self.operands[1:]
        return self.operands[:1] if self.name in _READS_FIRST else self.operands

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def written(self, result: Any) -> list[torch.Tensor]:
        return tensors_in(self.args[0] if self.name == "setitem" else result)

    def seen(self, result: Any) -> Seen | None:
        if not (results := self.written(result)):
            return None
        numbers = filter(_is_number, pytree.tree_leaves([self.args, self.kwargs]))
        return Seen(
            self.name,
            [*map(shape_of, self.operands)],
            [*map(shape_of, results)],
            [number if type(number) in (int, float) else None for number in numbers],
        )

    def with_numbers(self, numbers: Sequence[Any]) -> TorchCall:
        given = iter(numbers)

        def swapped(value: Any) -> Any:
            number = next(given, None) if _is_number(value) else None
            return value if number is None else number

        return TorchCall(self.function, *pytree.tree_map(swapped, (self.args, self.kwargs)))

    def mixed_axes(self) -> Sequence[int]:
        """The axes of the first operand along which it moves or combines elements."""
        if self.name == "getitem":
            index: Any = self.args[1]
            first: Any = index[:1] if type(self.args[1]) is tuple else index
            return [0] if any(x.dtype is torch.int64 for x in tensors_in(first)) else []
        if self.name in ("layer_norm", "rms_norm") and len(self.args) > 1:
            return range(-len(self.args[1]), 0)
        if self.name not in _ALONG:
            return []
        place, axes = _ALONG[self.name]
        given = self.args[place:] if place else ()
        axes = self.kwargs.get("dim", self.kwargs.get("dims", given[0] if given else axes))
        if self.name == "flip" and given:
            axes = pytree.tree_leaves(given)
        return range(self.operands[0].dim()) if axes is None else pytree.tree_leaves(axes)


def _is_number(value: object) -> bool:
    return type(value) in (int, float, torch.SymInt, torch.SymFloat)


class Watcher(TorchFunctionMode):
    """Gives each call of a torch function to `watch`, which makes it."""

    def watch(self, call: TorchCall) -> Any:
        return call.run()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return self.watch(TorchCall(func, args, kwargs or {}))


class Rehearsal(Watcher):
    """Notes the calls of a forward pass on the whole batch."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Seen] = []

    def watch(self, call: TorchCall) -> Any:
        if seen := call.seen(result := call.run()):
            self.calls.append(seen)
        return result
