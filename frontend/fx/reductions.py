"""How the losses of a batch's parts combine into the loss of the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SKIP_TARGETS: Final = (functional.cross_entropy, functional.nll_loss)
_CASTS: Final = ("to", "float", "double", "squeeze", "reshape", "view", "clone")
_SCALINGS: Final = ("mul", "div", "__mul__", "__rmul__", "__truediv__")


class Reductions(TorchFunctionMode):
    """Watches a forward pass for the losses that are not a plain mean over the batch."""

    def __init__(self) -> None:
        super().__init__()
        self.sums: set[torch.Tensor] = set()
        self.shares: dict[torch.Tensor, torch.Tensor] = {}
        """For a mean over the targets that count, their weight relative to all targets."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if not isinstance(result, torch.Tensor) or not args:
            return result
        source = args[0] if isinstance(args[0], torch.Tensor) else None
        is_scaling = name in _SCALINGS and isinstance(args[-1], int | float)
        if kwargs.get("reduction") == "sum" or (name in _CASTS and source in self.sums):
            self.sums.add(result)  # A scaled sum is left out: it may be divided by the row count.
        elif func in _SKIP_TARGETS and kwargs["reduction"] == "mean":
            if not args[1].is_floating_point():
                self.shares[result] = _share(args[1], kwargs["weight"], kwargs["ignore_index"])
        elif source is not None and source in self.shares and (name in _CASTS or is_scaling):
            self.shares[result] = self.shares[source]
        elif result is source:  # After `loss += other`, the tensor is no longer what was noted.
            self.sums.discard(result)
            self.shares.pop(result, None)
        return result

    def weighted(self, loss: torch.Tensor, parts: int) -> tuple[torch.Tensor, ...]:
        """A loss whose mean over the parts is the whole loss, or a loss and a share.

        With a share, the whole loss is the mean of the losses over the mean of the shares.
        """
        if loss in self.sums:
            return (loss * parts,)
        if (share := self.shares.get(loss)) is None:
            return (loss,)
        wide = loss.to(torch.promote_types(loss.dtype, share.dtype))
        return torch.where(share > 0, wide, 0) * share, share  # A mean of no targets is NaN.


def _share(target: torch.Tensor, weight: torch.Tensor | None, ignored: int) -> torch.Tensor:
    counts = target != ignored
    if weight is None:
        return counts.float().mean()
    return (weight.detach()[target.long() * counts] * counts).float().mean()
