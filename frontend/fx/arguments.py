"""Binds a node's arguments to its converter's parameters, by the names in the op's schema."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Final, cast

from xdsl.ir import SSAValue

from .call import Call, rank

_AXES: Final = frozenset(
    {"axis0", "axis1", "dim", "dim0", "dim1", "dim2", "dimension", "dims", "end_dim", "start_dim"}
)
_AXES_OF_RESULT: Final = frozenset(
    {"cat", "concat", "concatenate", "select_backward", "stack", "unsqueeze", "unsqueeze_copy"}
)


def with_positive_axes(
    call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of an ATen op, with every axis counted from the front."""
    op = call.node.target.split(".")[1].removesuffix("_")
    count = _axis_count(call, op, [*args, *kwargs.values()])

    def positive(name: str, value: Any) -> Any:
        if name not in _AXES or op == "tile":  # Its `dims` are numbers of copies.
            return value
        if isinstance(value, list):
            return [positive(name, item) for item in cast("list[Any]", value)]
        means_none = op == "_weight_norm" and value == -1
        return value + count if type(value) is int and value < 0 and not means_none else value

    names = call.node.parameters
    ordered = [*map(positive, names, args), *args[len(names) :]]
    return ordered, {name: positive(name, value) for name, value in kwargs.items()}


def _axis_count(call: Call, op: str, arguments: Sequence[Any]) -> int:
    """The rank of the tensor whose axes the op names. A scalar's axis may be called 0 or -1."""
    if op in _AXES_OF_RESULT:
        return len(call.shape)
    ranks = [rank(cast("SSAValue", x)) for x in arguments if isinstance(x, SSAValue)]
    return max([1, *(ranks if op == "cosine_similarity" else ranks[:1])])


def bind(
    function: Callable[..., Any], names: Sequence[str], args: Sequence[Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Positional arguments, as positional and keyword arguments of a converter.

    Overloads order their options differently. From the first one that the converter has in
    another place, they go by name, so that one it lacks is an error and not another's value.
    """
    options = _options(function)
    for index, name in enumerate(names[: len(args)]):
        if options.get(name, index) != index:
            return args[:index], dict(zip(names[index:], args[index:], strict=False))
    return args, {}


@cache
def _options(function: Callable[..., Any]) -> dict[str, int]:
    """The position of each parameter that has a default, not counting the `Call`."""
    _, *parameters = inspect.signature(function).parameters.values()
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return {}  # It reads the positions itself.
    return {p.name: index for index, p in enumerate(parameters) if p.default is not p.empty}
