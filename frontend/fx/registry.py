"""The table of converters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Final, TypeVar

from .overloads import is_served

Function = TypeVar("Function", bound=Callable[..., Any])


class Alias(Enum):
    """When an op's results share memory with its first argument, so that writes reach both."""

    NEVER = "never"
    ALWAYS = "always"
    IF_STRIDES_ALLOW = "reshape"
    IF_UNCHANGED = "to"
    """If the element type and strides stay as they are, and no copy is asked for."""


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    alias: Alias = Alias.NEVER
    write_back: Callable[..., Any] | None = None
    """For a view: `(call, base, new view, *other arguments)` gives the base after a write."""
    in_place: bool = False
    is_own: bool = False
    """Whether it is one of the ATen converters here, which serve the overloads that are listed."""


CONVERTERS: Final[dict[str, Converter]] = {}


def register_converter(*targets: object) -> Callable[[Function], Function]:
    """Teach the importer a torch op.

        @register_converter("mylib::softcap")
        def softcap(call, x, cap):
            return call.mul(call.op("Tanh", call.div(x, cap)), cap)

    A target is an op or its name, with an overload (`aten.add.Tensor`) or for all of them
    (`aten.add`). The function takes a `Call` and the op's arguments, and returns its results.
    """

    def register(function: Function) -> Function:
        for target in map(str, targets):
            CONVERTERS[target.removeprefix("torch.ops.").replace("::", ".")] = Converter(function)
        return function

    return register


def aten(
    *names: str, alias: Alias = Alias.NEVER, write_back: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    """Register ATen ops. A view's `_copy` twin and an op's in-place twin come with it."""

    def register(function: Function) -> Function:
        for name in names:
            CONVERTERS[f"aten.{name}"] = Converter(function, alias, write_back, is_own=True)
            if alias is Alias.ALWAYS:
                op, dot, overload = name.partition(".")
                CONVERTERS[f"aten.{op}_copy{dot}{overload}"] = Converter(function, is_own=True)
        return function

    return register


def find_converter(target: str) -> Converter | None:
    namespace, _, rest = target.partition(".")
    op, _, overload = rest.partition(".")
    converter = _registered(namespace, op, overload)
    if converter or (pure := pure_twin(op)) is None:
        return converter
    twin = _registered(namespace, pure, overload)
    if twin is None or twin.alias is Alias.ALWAYS:  # `transpose_` changes no element.
        return twin
    return Converter(twin.function, in_place=True, is_own=twin.is_own)


def _registered(namespace: str, op: str, overload: str) -> Converter | None:
    if exact := CONVERTERS.get(f"{namespace}.{op}.{overload}"):
        return exact
    general = CONVERTERS.get(f"{namespace}.{op}")
    return general if general and (not general.is_own or is_served(op, overload)) else None


def pure_twin(op: str) -> str | None:
    """`add` for `add_` and `__and__` for `__iand__`; None if the op is not in-place."""
    if op.endswith("__"):
        return f"__{op[3:]}" if op.startswith("__i") and op != "__invert__" else None
    return op[:-1] if op.endswith("_") else None
