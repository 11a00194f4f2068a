"""The one list of the compiler's parts: dialects, passes, targets and kinds of weight.

Each function in the entry-point group `meshwright.plugins` is called once with the registry.
Meshwright's own is `meshwright.api.parts:register`.
"""

from __future__ import annotations

from collections import UserDict
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, Final

from .errors import MeshwrightError


class Table(UserDict[str, Any]):
    """Parts of one sort, by name."""

    def __init__(self, noun: str) -> None:
        super().__init__()
        self._noun = noun

    def add(self, name: str, part: object) -> None:
        """`part` may be a string `module:attribute`, which is imported when it is first used."""
        if name in self:
            raise MeshwrightError(f'there is already a {self._noun} named "{name}"')
        self.data[name] = part

    __setitem__ = add  # pyright: ignore[reportAssignmentType]

    def __getitem__(self, key: str) -> Any:
        if isinstance(part := self.data[key], str):
            self.data[key] = resolve_name(part)
        return self.data[key]


class Registry:
    def __init__(self) -> None:
        self.dialects = Table("dialect")
        """xDSL `Dialect`s, by the prefix that their ops have in the text."""
        self.passes = Table("pass")
        self.targets = Table("target")
        self.rules = Table("rule package")
        """Packages that hold `.rules` files, whose rules a user can disable or have explained."""
        self.weights = Table("kind of weight")


_REGISTRY: Final = Registry()


def registry() -> Registry:
    if not _REGISTRY.dialects:
        plugins = entry_points(group="meshwright.plugins")
        if "meshwright" not in plugins.names:
            raise MeshwrightError("Meshwright's installation is out of date; run pip install again")
        # Ours goes first, since the others may use its parts.
        for plugin in sorted(plugins, key=lambda each: each.name != "meshwright"):
            plugin.load()(_REGISTRY)
    return _REGISTRY
