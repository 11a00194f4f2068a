"""A torch tensor that reads its weight from disk for each op, so that any model runs in torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Final, cast

import torch

from ...base.weights import Weight, boxes
from ...base.weights.views import Take, Transpose
from ..fx.eager import to_torch
from .empty_model import put_tensor
from .lazy_tensor import VIEWS, LazyTensor

HELD_BYTES = 128 << 20
"""Up to this size a reference's own library loads the weights, which checks their binding too."""
PIECE_ELEMENTS = 8 << 20
"""A matmul reads a larger weight in pieces of columns."""
_READ_ELEMENTS: Final = 1 << 20


class UnreadTensor(LazyTensor):
    """Views stay lazy, a lookup reads only its rows, and other ops get the elements."""

    @classmethod
    def __torch_dispatch__(  # pyright: ignore[reportIncompatibleMethodOverride]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, options = op.overloadpacket.__name__, cast("dict[str, Any]", kwargs or {})
        first, last = args[0], args[-1]
        if isinstance(first, cls) and name in VIEWS and name != "clone":
            return super().__torch_dispatch__(op, types, args, kwargs)
        if isinstance(first, cls) and name == "embedding" and args[1].numel():
            ids: list[int] = _read_all(args[1]).reshape(-1).tolist()
            rows = _read(Take(first.weight, 0, tuple((i, i + 1) for i in ids)))
            return rows.reshape(*args[1].shape, -1)
        if isinstance(last, cls) and name == "mm" and last.numel() > PIECE_ELEMENTS:
            x, width = _read_all(first), max(PIECE_ELEMENTS // last.shape[0], 1)
            pieces: list[Any] = cast("Any", last).split(width, 1)
            return torch.cat([op(x, _read_all(piece)) for piece in pieces], 1)
        return op(*_read_all(args), **{key: _read_all(value) for key, value in options.items()})


def is_large(parameters: Mapping[str, Weight]) -> bool:
    return sum(weight.nbytes for weight in parameters.values()) > HELD_BYTES


def leave_unread(empty: Any, parameters: Mapping[str, Weight], *, widened: bool) -> Any:
    """A model on the meta device, given parameters that stay on disk. It may compute in f32."""
    model = empty.float() if widened else empty
    for name, weight in parameters.items():
        tensor = UnreadTensor(weight)
        put_tensor(model, name, tensor.float() if widened and weight.dtype.is_float else tensor)
    return model


def _read_all(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_read_all(item) for item in cast("Sequence[Any]", value)]
    return _read(value.weight) if isinstance(value, UnreadTensor) else value


def _read(weight: Weight) -> torch.Tensor:
    """In pieces, since a view may need several times its own size while it is read."""
    if isinstance(weight, Transpose):  # torch can work on it as it is stored.
        return _read(weight.source).permute(weight.perm)
    if isinstance(weight, Take) and isinstance(turned := weight.source, Transpose):
        stored = Take(turned.source, turned.perm[weight.axis], weight.ranges)
        return _read(stored).permute(turned.perm)
    result = torch.empty(weight.static_shape, dtype=UnreadTensor(weight).dtype)
    for box in boxes(weight.static_shape, _READ_ELEMENTS):
        result[tuple(slice(*span) for span in box)] = to_torch(weight.read(box))
    return result
