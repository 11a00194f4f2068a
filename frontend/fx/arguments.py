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
    call: Call,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_complex: bool,
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of an ATen op, with every axis counted from the front, defaults included."""
    op, names = _op(call), call.node.parameters

    def positive(name: str, value: Any) -> Any:
        if name not in _AXES or op == "tile":  # Its `dims` are numbers of copies.
            return value
        if isinstance(value, list):
            return [positive(name, item) for item in cast("list[Any]", value)]
        if type(value) is not int or value >= 0 or (op == "_weight_norm" and value == -1):
            return value
        # A scalar's axis may be called 0 or -1.
        return value + max(_axis_count(call, op, [*args, *kwargs.values()]) - is_complex, 1)

    omitted = {name: axis for name, axis in _default_axes(function).items() if name not in names}
    ordered = [*map(positive, names, args), *args[len(names) :]]
    return ordered, {name: positive(name, value) for name, value in {**omitted, **kwargs}.items()}


def names_axis_of_scalar(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the op takes a scalar for a vector of one element, as torch's do along an axis."""
    if not args or not isinstance(args[0], SSAValue) or rank(cast("SSAValue", args[0])):
        return False
    given = [*zip(call.node.parameters, args, strict=False), *kwargs.items()]
    has_axis = any(name in _AXES and value not in (None, []) for name, value in given)
    return has_axis and _op(call) not in (*_AXES_OF_RESULT, "tile", "cosine_similarity")


def _op(call: Call) -> str:
    return call.node.target.split(".")[1].removesuffix("_")


def _axis_count(call: Call, op: str, arguments: Sequence[Any]) -> int:
    """The rank of the tensor whose axes the op names."""
    if op in _AXES_OF_RESULT:
        return len(call.shape)
    ranks = [rank(cast("SSAValue", x)) for x in arguments if isinstance(x, SSAValue)]
    return max(ranks if op == "cosine_similarity" else ranks[:1], default=0)


@cache
def _default_axes(function: Callable[..., Any]) -> dict[str, int]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.name in _AXES and p.default == -1}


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
