"""Runs a call on fake tensors of fixed sizes, and notes how far it gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Final, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode  # pyright: ignore

from ..tracing import fake_run
from .call import Call, Input, dtype_of, shape_of
from .model import forget_results

_MOST_OPS: Final = 200_000
"""A wrong guess can make the model loop over a huge width."""
_OPTIONAL_OPS: Final = frozenset({"device", "contiguous", "clone", "alias", "slice", "to"})
"""torch leaves some of these out where a size is 1."""


@dataclass
class Outcome:
    error: str | None = None
    read: set[str] = field(default_factory=set[str])
    """The ports that were read."""
    weights: int = 0
    """How many of the model's parameters were read."""
    ops: list[str] = field(default_factory=list[str])
    dims: list[tuple[int, ...]] = field(default_factory=list[tuple[int, ...]])
    """For each op, the dims of its tensors."""
    failed_on: Sequence[Sequence[int]] = ()
    """The shapes of the operands of the op that raised the error, if an op did."""


def attempt(model: Any, call: Call, data: torch.dtype) -> Outcome:
    watch, ports = _Watch(), dict[str, torch.Tensor]()

    def tensor(each: Input) -> torch.Tensor:
        ports[each.name] = torch.empty(shape_of(each, call.sizes), dtype=dtype_of(each, data))
        return ports[each.name]

    outcome = watch.outcome
    forget_results(model)
    try:
        with fake_run(model), watch:
            if not call.run(model, tensor):
                outcome.error = "it returns no tensor"
    except Exception as error:  # The model's code can raise anything.
        reason = " ".join(str(error).strip().partition("\n\n")[0].split())[:300]
        outcome.error = f"{type(error).__name__}: {reason}"
    outcome.read = {name for name, each in ports.items() if id(each) in watch.read}
    outcome.weights = sum(id(each) in watch.read for each in model.parameters())
    return outcome


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # pyright: ignore[reportUnknownMemberType]
        self.outcome, self.read = Outcome(), set[int]()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if (name := func._opname) == "device":
            return func(*args)
        outcome, operands = self.outcome, _tensors([*args, *(kwargs or {}).values()])
        if len(outcome.ops) > _MOST_OPS:
            raise RuntimeError(f"it runs more than {_MOST_OPS} ops")
        outcome.failed_on = [[n if type(n) is int else 0 for n in each.shape] for each in operands]
        result = func(*args, **kwargs or {})
        if name not in _OPTIONAL_OPS:
            outcome.ops.append(name)
            outcome.dims.append(tuple(chain(*outcome.failed_on)))
        outcome.failed_on = ()
        self.read.update(map(id, operands))
        return result


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    lists = (cast("Sequence[Any]", v if isinstance(v, list | tuple) else [v]) for v in values)
    return [each for listed in lists for each in listed if isinstance(each, torch.Tensor)]
