"""Says where a tensor has its experts, tokens and features, through any reshape or transpose.

A tensor's elements, in order, are the product of its pieces. A reshape keeps that list as it is.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple, TypeAlias

from xdsl.ir import SSAValue

from ...base.dims import Dim, Shape, exact_div
from ...base.weights import views
from ...dialects.tensor.routing import REGROUPINGS
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.factors import Axis, Factor, Role, Sum, factors_in, factors_of, size_of
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_dims, weight_of
from ..analysis.division import layout_at

EXPERT: Final = "expert"
TOKEN: Final = "token"
FEATURE: Final = "feature"
INNER: Final = "inner"
"""What an op sums over: a matmul's contraction, or a token's choices."""


class Piece(NamedTuple):
    label: str
    key: tuple[int, ...]
    """Orders the pieces of one label, the outermost first."""
    size: Dim


Pieces: TypeAlias = tuple[Piece, ...]


def labelled(shape: Iterable[Dim], labels: Iterable[str]) -> Pieces:
    """A piece for each axis but those of size 1."""
    axes = enumerate(zip(labels, shape, strict=True))
    return tuple(Piece(label, (axis,), size) for axis, (label, size) in axes if size != 1)


def size_in(pieces: Iterable[Piece], label: str) -> Dim:
    size: Dim = 1
    for piece in pieces:
        size = size * piece.size if piece.label == label else size
    return size


def joined(axes: Iterable[Pieces]) -> Pieces:
    return tuple(piece for axis in axes for piece in axis)


def spread(pieces: Pieces, shape: Shape) -> list[Pieces]:
    """The pieces of each axis. One that spans two axes is cut in two."""
    waiting, axes = list(reversed(pieces)), list[Pieces]()
    for size in shape:
        own: list[Piece] = []
        while size != 1:
            if size is None or size == 0 or not waiting:
                raise Declined("a dim is unknown or empty")
            label, key, length = piece = waiting.pop()
            if (rest := exact_div(size, length)) is None:
                if (inner := exact_div(length, size)) is None:
                    raise Declined("a reshape mixes experts, tokens and features")
                waiting.append(Piece(label, (*key, 1), inner))
                piece, rest = Piece(label, (*key, 0), size), 1
            own.append(piece)
            size = rest
        axes.append(tuple(own))
    return axes


def behind(op: Op, result: SSAValue, pieces: Pieces, label: str) -> list[Pieces | None]:
    """The pieces of each of `op.inputs`, or None for a setting such as a list of axes.

    Axes that do not reach the result get `label`. The op must treat experts and tokens apart.
    """
    if op.kind in REGROUPINGS:
        return [pieces, *[None] * (len(op.inputs) - 1)]
    if (factors := factors_of(op)) is None:
        raise Declined("has no factors")
    layout, known = factors.results[op.results.index(result)] or (), dict[Factor, Pieces]()
    for axis, own in zip(layout, spread(pieces, known_dims(result)), strict=True):
        members = list(factors_in(axis))
        is_apart = op.kind == "Tile" or all(f.role is Role.PARALLEL for f in members)
        if is_apart and not isinstance(axis, Sum):
            known.update(zip(members, spread(own, tuple(f.size for f in members)), strict=True))
        elif any(piece.label in (EXPERT, TOKEN) for piece in own):
            raise Declined("mixes experts or tokens")

    def pieces_of(index: int, axis: Axis) -> Pieces:
        if isinstance(axis, Factor) and axis in known:
            return known[axis]
        labels = {piece.label for factor in factors_in(axis) for piece in known.get(factor, ())}
        if (size := size_of(axis)) is None or not labels.isdisjoint((EXPERT, TOKEN)):
            raise Declined("regroups an axis")
        return () if size == 1 else (Piece(label, (-1, index), size),)

    layouts = (layout_at(factors.operands, index) for index in range(len(op.inputs)))
    return [
        None if each is None else joined(pieces_of(*pair) for pair in enumerate(each))
        for each in layouts
    ]


def arranged(b: Builder, value: SSAValue, pieces: Pieces, *labels: str) -> SSAValue:
    """`value` with one axis for each label. A weight becomes a view, and so is not copied."""
    if any(piece.label not in labels for piece in pieces):
        raise Declined("has an axis too many")
    order = sorted(range(len(pieces)), key=lambda i: (labels.index(pieces[i].label), pieces[i].key))
    shape = tuple(size_in(pieces, label) for label in labels)
    return permuted(b, value, [piece.size for piece in pieces], order, shape)


def permuted(
    b: Builder, value: SSAValue, sizes: Sequence[Dim], order: Sequence[int], shape: Sequence[Dim]
) -> SSAValue:
    """`value` read as `sizes`, transposed, and reshaped."""
    if (weight := weight_of(value)) is not None:
        if list(order) != sorted(order):
            weight = views.transposed(views.reshaped(weight, tuple(sizes)), tuple(order))
        if weight.shape != tuple(shape):
            weight = views.reshaped(weight, tuple(shape))
        return value if weight is weight_of(value) else b.constant(weight, name=name_of(value))
    if list(order) != sorted(order):
        value = b.transpose(b.reshape(value, sizes), order)
    return b.reshape(value, shape)
