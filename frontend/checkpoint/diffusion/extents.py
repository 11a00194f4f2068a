"""Finds which sizes of a call may vary, and in what steps, by running it at other sizes."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, Final

import torch

from ..conditions import BATCH
from .call import Call, names_in
from .conventions import UNKNOWN
from .trial import Outcome, attempt

_LEAST: Final = 2
"""torch traces a size as a symbol only from here up."""


def with_free_sizes(model: Any, call: Call, data: torch.dtype) -> Call:
    """The call with names for only those sizes that leave the model's ops the same.

    An image that the model halves three times gets `8*rows`, which keeps all its sizes products.
    """
    of_python = [each for a in call.arguments if not a.ports for each in a.inputs]
    call = call.fixed(*{name for each in of_python for name in names_in(each)})
    call = call.fixed(*(name for name, size in call.sizes.items() if size < _LEAST))
    base, steps = attempt(model, call, data), dict[str, int]()
    widths = [name for name in call.sizes if name.startswith(UNKNOWN)]
    for name in (name for name in call.sizes if name not in widths):
        # A table of positions has a width that grows with the image.
        for names in ([name], *([name, width] for width in widths)):
            if step := _step(model, call, data, base, names):
                steps |= dict.fromkeys(names, 1) | {name: step}
                break
    call = fix(call, {name for name in call.sizes if name not in steps})
    names = {name: name.replace(UNKNOWN, "") for name in steps}
    call = call.resized({names[name]: call.sizes[name] // step for name, step in steps.items()})
    return call.rewritten({name: f"{step}*{names[name]}" for name, step in steps.items()})


def fix(call: Call, names: Collection[str]) -> Call:
    """With these sizes at their examples, except that a batch which cannot vary is of one."""
    return call.resized({BATCH: 1} if BATCH in names else {}).fixed(*names)


def _step(model: Any, call: Call, data: torch.dtype, base: Outcome, names: list[str]) -> int | None:
    """How much the first size grows for the smallest dim that follows it to grow by one."""
    size = call.sizes[names[0]]
    for times, over in ((2, 1), (1, 2)):
        sizes = {name: call.sizes[name] * times // over for name in names}
        other = attempt(model, call.resized(sizes), data)
        if other.error is None and other.ops == base.ops:
            pairs = zip(base.dims, other.dims, strict=True)
            changes = {b - a for old, new in pairs for a, b in zip(old, new, strict=False)}
            change = abs(sizes[names[0]] - size)
            step = math.gcd(size, change // math.gcd(change, *changes))
            return step if size // step >= _LEAST else None
    return None


def never_one(model: Any, call: Call, data: torch.dtype) -> list[str]:
    """The sizes for which the model takes another way at 1, where torch notes no branch."""
    base = attempt(model, call, data)

    def differs(*names: str) -> bool:
        other = attempt(model, call.resized(dict.fromkeys(names, 1)), data)
        return other.error is not None or other.ops != base.ops

    return [name for name in call.sizes if differs(name)] if differs(*call.sizes) else []
