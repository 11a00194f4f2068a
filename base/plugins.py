"""Loads plugins: functions that are called once with the registry.

Installed ones are loaded when a model is first read or run, and never while Meshwright's own
modules are being imported, since a plugin may import those.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, Final

from .errors import MeshwrightError
from .marks import mark_of
from .registry import GROUP, OWN_NAME, Registry, reason_of, registering, registry

named_plugins: Final[list[str]] = []
"""The files and modules that were asked for, for a command that is to do the same."""
_STARTED: Final[set[str]] = set()
_REGISTERED: Final[set[object]] = set()


def with_plugins() -> Registry:
    """The registry, with the parts of every installed plugin."""
    for entry in _installed():
        _load(f"{entry.name} ({entry.value})", entry.load)
    return registry()


def load_plugin(plugin: str | os.PathLike[str]) -> None:
    """Load a Python file, or a module by its name. It has a function `register(registry)`."""
    with_plugins()
    name = os.fspath(plugin)
    if name.endswith(".py") or os.sep in name:
        name = os.path.abspath(name)
        _load(name, lambda: _import_file(Path(name)))
    else:
        _load(name, lambda: import_module(name))
    if name not in named_plugins:
        named_plugins.append(name)


@cache
def _installed() -> list[EntryPoint]:
    found = (entry for entry in entry_points(group=GROUP) if entry.name != OWN_NAME)
    return sorted(found, key=lambda entry: entry.name)


def _load(name: str, find: Callable[[], Any]) -> None:
    """Add all of a plugin's parts, or none."""
    if name in _STARTED:
        return
    parts = registry()
    _STARTED.add(name)
    token = registering.set(name)
    try:
        found = find()
        register = getattr(found, "register", None) if isinstance(found, ModuleType) else found
        if not callable(register):
            raise MeshwrightError("it has no function register(registry)")
        # An installed plugin may be named as well, by its module or its file.
        if (identity := _identity(register)) not in _REGISTERED:
            register(parts)
            _REGISTERED.add(identity)
    except (Exception, SystemExit) as error:
        _STARTED.discard(name)
        for table in parts.tables:
            table.data = {k: part for k, part in table.data.items() if table.owners[k] != name}
        raise MeshwrightError(f"cannot load the plugin {name}: {reason_of(error)}") from error
    finally:
        registering.reset(token)


def _identity(function: Any) -> object:
    code = getattr(function, "__code__", None)
    return (os.path.realpath(code.co_filename), code.co_firstlineno) if code else function


def _import_file(path: Path) -> ModuleType:
    """Under a name that hides no other module. Dataclasses look their module up by it."""
    name = f"meshwright_plugin_{mark_of(os.fsencode(path))}"
    if not path.is_file() or (spec := spec_from_file_location(name, path)) is None:
        raise MeshwrightError("there is no such .py file")
    assert spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
