"""Makes a forward pass on one part of a batch compute the loss of the whole batch.

Each sum or mean over the rows becomes a *total*: a value that the step replaces by its mean over
the parts. A loss that depends on any other mixing of rows is refused.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, Final

import torch

from ...base.errors import MeshwrightError
from .batch_calls import Seen, Shape, TorchCall, Watcher, elements, shape_of

_SUMS: Final = ("sum", "nansum", "count_nonzero", "dot", "matmul", "mm")
_ARITHMETIC: Final = frozenset(
    prefix + name
    for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "pow", "clamp", "clamp_min")
    for prefix in ("", "r", "i")
)
_FROM_NUMBER: Final = ("tensor", "as_tensor", "scalar_tensor", "new_tensor", "full", "new_full")
_COUNTING: Final = ("arange", "linspace", "logspace", "eye")
_VIEWS: Final = ("getitem", "view", "reshape", "unsqueeze", "expand", "expand_as", "to", "long")
_RESHAPES: Final = ("view", "reshape", "flatten", "unflatten")
_OPTIONAL: Final = ("expand", "contiguous", "clone", "squeeze", "unsqueeze")
"""Calls that code makes or skips according to whether it has a single row."""
_ROW_NUMBERS: Final = "it depends on the numbers of the rows"


def cannot_divide(reason: str, way_out: str = "use one replica and no accumulation") -> Exception:
    return MeshwrightError(
        f"the parts of the batch would not give the loss of the whole batch: {reason}; {way_out}, "
        "or pass average_parts=True to average the parts' own losses"
    )


class Totals(Watcher):
    """Follows a forward pass on one of `parts`, beside the calls that the whole batch made."""

    def __init__(self, whole: Sequence[Seen], batch: Sequence[torch.Tensor], parts: int) -> None:
        super().__init__()
        self.whole, self.parts, self.rows = deque(whole), parts, len(batch[0])
        self.totals: list[torch.Tensor] = []
        """Each is a clone of this part's value, so that the trace shows where to replace it."""
        self.data = set(batch)
        """The tensors that depend on what the part's rows hold."""
        self.faults: dict[torch.Tensor, str] = {}
        """Why a tensor is not what it would be in the whole batch. It may yet go unused."""

    def check(self, loss: torch.Tensor) -> None:
        if any(seen.name not in _OPTIONAL for seen in self.whole):
            raise cannot_divide("the code takes another path for fewer rows")
        if loss in self.faults:
            raise cannot_divide(self.faults[loss])

    def watch(self, call: TorchCall) -> Any:
        whole = self._counterpart(call.name)
        if whole and _computes_with_numbers(call, whole):
            call = call.with_numbers(whole.numbers)  # As in `loss / len(target)`.
        if (part := call.seen(result := call.run())) is None:
            return result
        while whole and self.whole.popleft() is not whole:
            pass
        whole = whole or (part if call.name in _OPTIONAL else None)
        if whole is None or not _is_same_call(part, whole):
            raise cannot_divide(f"the code takes another path for fewer rows, at {call.name}")
        is_data, fault = not self.data.isdisjoint(call.read), self._inherited(call)
        takes_rows, gives_rows = (
            any(a != b or (is_data and None in a) for a, b in zip(*shapes, strict=True))
            for shapes in ((part.operands, whole.operands), (part.results, whole.results))
        )
        if takes_rows and not gives_rows and (total := self._reduced(call, result)) is not None:
            result, is_data = total, False
        elif gives_rows:
            fault = fault or self._mixing(call, part, whole, is_data)
        elif (takes_rows and is_data) or part.numbers != whole.numbers:
            fault = fault or f"{call.name} over the rows is neither a sum nor a mean"
        if None in part.numbers and _computes_with_numbers(call, part):
            fault = fault or f"{call.name} takes a Python number that depends on the data"
        for x in call.written(result):
            # A write through a view changes the base too.
            base = x._base if any(x is y for y in call.operands[:1]) else None
            for changed in (x,) if base is None else (x, base):
                self.data.update([changed] * is_data)
                self.faults.update({changed: fault} if fault else {})
        return result

    def _counterpart(self, name: str) -> Seen | None:
        """The whole batch's next call, if it has this name."""
        for seen in self.whole:
            if seen.name == name or seen.name not in _OPTIONAL:
                return seen if seen.name == name else None
        return None

    def _inherited(self, call: TorchCall) -> str | None:
        """The rows' numbers are harmless as an index, as in `logits[arange(n), target]`."""
        faults = [self.faults.get(x) for x in call.read]
        if call.name in ("getitem", "setitem"):
            indices = range(1, len(faults) - (call.name == "setitem" and _is_tensor(call.args[2])))
            faults = [f for i, f in enumerate(faults) if f != _ROW_NUMBERS or i not in indices]
        fault = next(filter(None, faults), None)
        is_computed = fault == _ROW_NUMBERS and call.name not in _VIEWS
        return f"{call.name} computes with the numbers of the rows" if is_computed else fault

    def _mixing(self, call: TorchCall, part: Seen, whole: Seen, is_data: bool) -> str | None:
        """Why a result that has rows is not simply a part of the whole batch's, if it is not."""
        is_cut_to_rows = call.name in ("getitem", "narrow") and part.operands == whole.operands
        if call.name in _COUNTING or (is_cut_to_rows and None not in part.results[0]):
            return _ROW_NUMBERS
        pairs = zip(part.results, whole.results, strict=True)
        if is_data and any(_grows_otherwise(a, b, self.parts) for a, b in pairs):
            return f"{call.name} relates the rows to each other"
        if is_data and self._groups_rows(part, whole):
            return f"{call.name} divides the rows into groups"
        indices = call.operands[1:2]
        if any(None in shape_of(x) or self.faults.get(x) == _ROW_NUMBERS for x in indices):
            return None  # Rows that are chosen by a mask, or each in its place.
        if call.operands and call.operands[0] in self.data:
            own, full = part.operands[0], whole.operands[0]
            axes = [axis for axis in call.mixed_axes() if -len(own) <= axis < len(own)]
            if len(own) == len(full) and any(own[a] != full[a] or own[a] is None for a in axes):
                return f"{call.name} works along the axis of the rows"
        return None

    def _groups_rows(self, part: Seen, whole: Seen) -> bool:
        """As in `chosen, rejected = scores.chunk(2)`, where a part would pair other rows."""
        given, made = (
            {
                (axis, size)
                for pair in zip(*shapes, strict=True)
                for axis, (size, full) in enumerate(zip(*pair, strict=False))
                if size is not None and size != full
            }
            for shapes in ((part.operands, whole.operands), (part.results, whole.results))
        )
        if part.name in _RESHAPES and all(axis == 0 for axis, _ in given | made):
            return False  # Neighbours stay in one part.
        return any(size % self.rows for size in {n for _, n in made} - {n for _, n in given})

    def _reduced(self, call: TorchCall, result: Any) -> torch.Tensor | None:
        """The whole batch's result, if the call is a sum or a mean."""
        reduction, options = call.kwargs.get("reduction"), call.kwargs
        is_legacy = any(options.get(key) is not None for key in ("size_average", "reduce"))
        if not isinstance(result, torch.Tensor) or is_legacy:
            return None
        if call.name in _SUMS or reduction == "sum":
            return self._sum(result, elements(shape_of(call.operands[0])))
        if call.name == "mean" or reduction in ("mean", "batchmean"):
            return self._mean(result, _share(call))
        return None

    def _total(self, value: torch.Tensor) -> torch.Tensor:
        self.totals.append(value.clone())
        return self.totals[-1]

    def _sum(self, value: torch.Tensor, terms: int) -> torch.Tensor:
        if value.requires_grad:  # As a mean, whose gradients stay within the range of f16.
            terms = max(terms // max(value.numel(), 1), 1)
            return (self._total(_wide(value) / terms) * (terms * self.parts)).to(value.dtype)
        total = self._total(value.double()) * self.parts  # In f64 a count stays exact.
        return (total if value.is_floating_point() else total.round()).to(value.dtype)

    def _mean(self, value: torch.Tensor, share: torch.Tensor | None) -> torch.Tensor:
        """A mean of no terms is NaN and has gradients of 0, as in torch."""
        if share is None:
            return self._total(_wide(value)).to(value.dtype, copy=True)
        weighted = self._total(torch.where(share != 0, _wide(value), 0) * share)
        is_empty = (shares := self._total(share)) == 0
        mean = weighted / shares.masked_fill(is_empty, 1)
        return mean.masked_fill(is_empty, torch.nan).to(value.dtype)


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def _wide(value: torch.Tensor) -> torch.Tensor:
    return value.to(torch.promote_types(value.dtype, torch.float32))


def _is_same_call(part: Seen, whole: Seen) -> bool:
    forms = [(c.name, len(c.operands), len(c.results), len(c.numbers)) for c in (part, whole)]
    return forms[0] == forms[1]


def _computes_with_numbers(call: TorchCall, seen: Seen) -> bool:
    """Whether the numbers that a call takes are values, and not sizes."""
    makes_scalar = call.name in _FROM_NUMBER and seen.results == [()]
    return makes_scalar or call.name in _ARITHMETIC


def _grows_otherwise(part: Shape, whole: Shape, parts: int) -> bool:
    growth = 1 if None in part else parts
    return part != whole and elements(whole) != growth * elements(part)


def _share(call: TorchCall) -> torch.Tensor | None:
    """What a mean is divided by, up to a constant factor. None if every part has the same."""
    x, weight = call.operands[0], call.kwargs.get("weight")
    if call.name in ("cross_entropy", "nll_loss") and not call.args[1].is_floating_point():
        target = call.args[1]
        terms = target != call.kwargs["ignore_index"]
        if weight is not None:
            terms = weight.detach()[target.long() * terms] * terms
    elif call.name in ("mse_loss", "l1_loss") and weight is not None:
        terms = weight
    elif None in shape_of(x):
        terms = torch.ones_like(x)
    else:
        return None
    return _wide(terms).sum() / max(elements(shape_of(terms)), 1)
