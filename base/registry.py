"""The one list of the compiler's parts. Meshwright's own are added as a plugin's are.

It holds names and descriptions and imports nothing, so that running a plan needs no compiler.
"""

from __future__ import annotations

import re
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pkgutil import resolve_name
from types import NoneType
from typing import Any, Final

from .errors import MeshwrightError

GROUP: Final = "meshwright.plugins"
OWN_NAME: Final = "meshwright"

registering: Final = ContextVar("registering", default=OWN_NAME)
"""The plugin whose parts are being added."""


def reason_of(error: BaseException) -> str:
    if isinstance(error, MeshwrightError):
        return error.message
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class Table(UserDict[str, Any]):
    """Parts of one sort, by name."""

    def __init__(self, noun: str, spelling: str = r".+") -> None:
        super().__init__()
        self._noun, self._spelling = noun, spelling
        self.owners: dict[str, str] = {}
        """The plugin that added each."""

    def add(self, name: str, part: object) -> None:
        """`part` may be a string `module:attribute`, which is imported when it is first used."""
        if name in self:
            owner = self.owners[name]
            source = "Meshwright itself" if owner == OWN_NAME else f"the plugin {owner}"
            raise MeshwrightError(f'there is already a {self._noun} named "{name}", from {source}')
        if not re.fullmatch(self._spelling, name):
            raise MeshwrightError(
                f'the name of a {self._noun} must match {self._spelling}: "{name}"'
            )
        self.data[name], self.owners[name] = part, registering.get()

    __setitem__ = add  # pyright: ignore[reportAssignmentType]

    def __getitem__(self, key: str) -> Any:
        if isinstance(part := self.data[key], str):
            self.data[key] = self.guarded(key, resolve_name)(part)
        return self.data[key]

    def error(self, name: str, message: str) -> MeshwrightError:
        return MeshwrightError(
            f"the {self._noun} {name} of the plugin {self.owners[name]} {message}"
        )

    def guarded(self, name: str, function: Callable[..., Any], *passed: type[Exception]) -> Any:
        """`function`, with the plugin named in whatever it raises, apart from what is `passed`."""
        if self.owners[name] == OWN_NAME:
            return function

        def call(*arguments: Any, **named: Any) -> Any:
            try:
                return function(*arguments, **named)
            except (MeshwrightError, *passed):
                raise
            except Exception as error:
                raise self.error(name, f"failed: {reason_of(error)}") from error

        return call


@dataclass(frozen=True)
class OpDescription:
    """What a plugin says of an op outside the standard. `Registry.add_op` has the meanings."""

    factors: str | Callable[..., Any] | None = None
    whole: Sequence[str] = ()
    summed: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    kernel: Callable[..., Any] | None = None
    lowering: Mapping[str, Callable[..., Any]] = field(default_factory=dict[str, Any])


class Registry:
    def __init__(self) -> None:
        self.dialects = Table("dialect")
        """xDSL `Dialect`s, by the prefix that their ops have in the text."""
        self.ops = Table("custom op", r"[\w.]*::\w+")
        self.passes = Table("pass", r"[a-z][a-z0-9-]*")
        self.targets = Table("target")
        self.frontends = Table("frontend", r"\.[a-z0-9]+")
        """By the suffix of its files, a function from a `Source` to a module or its text."""
        self.rules = Table("rule package")
        """Packages that hold `.rules` files, whose rules a user can disable or have explained."""
        self.functions = Table("rule function", r"[a-z][a-z0-9_]*")
        self.weights = Table("kind of weight")

    @property
    def tables(self) -> list[Table]:
        return list(vars(self).values())

    def add_op(
        self,
        kind: str,
        *,
        factors: str | Callable[..., Any] | None = None,
        whole: str = "",
        summed: str = "",
        dtypes: str = "",
        kernel: Callable[..., Any] | None = None,
        lowering: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        """Describe the op `domain::Name`.

        factors: "elementwise", a signature such as "... k, k n -> ... n", or a row of the op table.
        whole, summed: the signature's dims that cannot be divided, and those that are summed over.
        dtypes: the results' element types, where they are not the first operand's.
        kernel: computes the op from a dict of its attributes and its operands as numpy arrays.
        lowering: by target, what builds other ops from a `Builder`, the operands and attributes.
        """
        _check_type("factors", factors, (str, Callable, NoneType), "text or a function")
        _check_type("kernel", kernel, (Callable, NoneType), "a function")
        _check_type("lowering", lowering, (Mapping, NoneType), "a dict of functions by target")
        for name, text in (("whole", whole), ("summed", summed), ("dtypes", dtypes)):
            _check_type(name, text, (str,), 'text, as in "a, b"')
        fixed, sums, types = (text.replace(",", " ").split() for text in (whole, summed, dtypes))
        self.ops.add(kind, OpDescription(factors, fixed, sums, types, kernel, lowering or {}))


def _check_type(name: str, argument: object, types: tuple[Any, ...], wanted: str) -> None:
    if not isinstance(argument, types):
        raise MeshwrightError(f"add_op's {name} must be {wanted}, not {type(argument).__name__}")


_REGISTRY: Final = Registry()


def registry() -> Registry:
    """It has Meshwright's own parts, and those of the plugins that have been loaded."""
    if not _REGISTRY.dialects:
        if not (own := entry_points(group=GROUP, name=OWN_NAME)):
            raise MeshwrightError("Meshwright's installation is out of date; run pip install again")
        own[OWN_NAME].load()(_REGISTRY)
    return _REGISTRY
