"""The one list of the compiler's parts: dialects, passes, targets and kinds of weight.

Each function in the entry-point group `meshwright.plugins` is called once with the registry.
Meshwright's own is `meshwright.api.parts:register`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, Final

from .errors import MeshwrightError


class Table(Mapping[str, Any]):
    """Parts of one sort, by name."""

    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._parts: dict[str, Any] = {}

    def add(self, name: str, part: object) -> None:
        """`part` may be a string `module:attribute`, which is imported when it is first used."""
        if name in self._parts:
            raise MeshwrightError(f'there is already a {self._noun} named "{name}"')
        self._parts[name] = part

    def __getitem__(self, name: str) -> Any:
        if isinstance(part := self._parts[name], str):
            self._parts[name] = resolve_name(part)
        return self._parts[name]

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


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
