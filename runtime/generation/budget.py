"""Keeps a request within the sizes that a memory schedule was made for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from ...base.amounts import format_bytes
from ...base.errors import Diagnostic, Place
from ..runner import Runner


def planned_sizes(runner: Runner) -> dict[str, int]:
    """The size of each symbolic dim at which the budget holds. Empty without a budget."""
    memory = runner.plan.memory
    if memory is None or memory.budget is None or not isinstance(memory.shapes, dict):
        return {}
    sizes = cast("dict[str, Any]", memory.shapes)
    return {name: size for name, size in sizes.items() if isinstance(size, int)}


def check_budget(runner: Runner, largest: Mapping[str, Sequence[int]]) -> list[Diagnostic]:
    """A warning if inputs of the `largest` shapes are more than was planned.

    It is no error, because the schedule is right at any size, and the budget may have room.
    """
    planned = planned_sizes(runner)
    needed = dict(planned)
    for name, shape in largest.items():
        for dim, size in zip(runner.inputs[name].shape or (), shape, strict=False):
            if isinstance(dim, str) and dim in planned:
                needed[dim] = max(needed[dim], size)
    if needed == planned or (memory := runner.plan.memory) is None or memory.budget is None:
        return []
    excess = ", ".join(
        f"{name} reaches {size} (planned: {planned[name]})"
        for name, size in needed.items()
        if size > planned[name]
    )
    shapes = ",".join(f"{name}:{size}" for name, size in needed.items())
    message = (
        f"the budget of {format_bytes(memory.budget)} may not hold: {excess}; "
        f"compile with stream-memory's option shapes={shapes}"
    )
    return [Diagnostic("warning", message, Place(str(runner.plan.path)))]
