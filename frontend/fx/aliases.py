"""Functionalisation: what each tensor holds now, given the writes to it and to its views."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.ir import SSAValue

from ...base.dims import product
from ...base.errors import MeshwrightError
from .call import Call, shape


@dataclass(eq=False)
class Cell:
    """A torch tensor. It owns its memory, or is a view that is recomputed after a write."""

    value: SSAValue
    view: TensorView | None = None
    version: int = 0
    """The number of writes to the memory that `value` reflects."""

    shared_by: str | None = None
    """An op that may have made a view of this memory that is not followed, which bars writes."""

    @property
    def root(self) -> Cell:
        cell = self
        while cell.view is not None:
            cell = cell.view.base
        return cell

    def read(self) -> SSAValue:
        version = self.root.version
        stale: list[tuple[Cell, TensorView]] = []
        cell = self
        while cell.view is not None and cell.version != version:
            stale.append((cell, cell.view))
            cell = cell.view.base
        for cell, view in reversed(stale):
            cell.value, cell.version = view.select(view.base.value), version
        return self.value

    def write(self, call: Call, value: SSAValue) -> None:
        self.read()
        root, written = self.root, value
        if root.shared_by is not None:
            message = f"cannot write in place to a tensor that {root.shared_by} may share; clone it"
            raise MeshwrightError(message, call.node.place)
        views: list[TensorView] = []
        while (view := (views[-1].base if views else self).view) is not None:
            views.append(view)
        # Elements of a view without an inverse may overlap, so only those written are put back.
        depth = max((i + 1 for i, view in enumerate(views) if not view.write_back), default=0)
        if depth:
            select = partial(_select_through, views[:depth])
            value = scatter_view(call, views[depth - 1].base.value, value, select)
        for view in views[depth:]:
            assert view.write_back is not None
            value = view.write_back(view.base.value, value)
        root.value, root.version = value, root.version + 1
        self.value, self.version = written, root.version


@dataclass(frozen=True)
class TensorView:
    base: Cell
    select: Callable[[SSAValue], SSAValue]
    """Takes the view of any tensor that has the base's shape."""
    write_back: Callable[[SSAValue, SSAValue], SSAValue] | None
    """Gives the base once the view holds a new value."""


def _select_through(views: Sequence[TensorView], value: SSAValue) -> SSAValue:
    for view in reversed(views):
        value = view.select(value)
    return value


def reshape_back(call: Call, base: SSAValue, value: SSAValue, *_: object, **__: object) -> SSAValue:
    """Write through a view that holds all of its base's elements, in their order."""
    return call.reshape(value, shape(base))


def scatter_view(
    call: Call, base: SSAValue, value: SSAValue, select: Callable[[SSAValue], SSAValue]
) -> SSAValue:
    """Write through any view: the same view of the base's positions says where elements go."""
    size, count = product(shape(base)) or 0, product(shape(value)) or 0
    positions = select(call.reshape(call.iota(size), shape(base)))
    operands = [(base, size), (positions, count), (value, count)]
    flat = [call.reshape(x, [length]) for x, length in operands]
    return call.reshape(call.op("ScatterElements", *flat), shape(base))


def is_viewable(sizes: Sequence[int], strides: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `reshape` returns a view: no new axis may span a gap in memory."""
    if math.prod(sizes) == 0:
        return True
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    boundaries = {math.prod(target[:count]) for count in range(len(target) + 1)}
    leading = [math.prod(size for size, _ in axes[: index + 1]) for index in range(len(axes))]
    return all(
        outer == size * inner or count in boundaries
        for count, (_, outer), (size, inner) in zip(leading, axes, axes[1:], strict=False)
    )
