"""Reads JSON files into msgspec's types, with errors that name the file, the key and the cause."""

from __future__ import annotations

import json
from itertools import starmap
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Final, Literal, TypeVar, Union, get_args, get_origin

from msgspec import Struct, convert, structs

from .errors import MeshwrightError, Place
from .files import decode, read_bytes

T = TypeVar("T")

_NOUNS: Final = {int: "an integer", bool: "true or false", str: "a string"}
_SHOWN_CHARACTERS: Final = 60


def read_json(path: Path, what: str, if_binary: str, **hooks: Any) -> Any:
    """The content of the file that messages call `what`. `hooks` are for `json.loads`."""
    place = Place(str(path))
    try:
        # msgspec's own parser gives no line, and refuses NaN even under a key that it skips.
        return json.loads(decode(read_bytes(path, what), "surrogatepass"), **hooks)
    except json.JSONDecodeError as error:
        place = Place(str(path), error.lineno, error.colno)
        raise MeshwrightError(f"{what} is not valid JSON: {error.msg}", place) from None
    except (UnicodeError, RecursionError):
        raise MeshwrightError(if_binary, place) from None
    except ValueError as error:
        raise MeshwrightError(str(error), place) from None


def typed(content: Any, kind: type[T], path: Path) -> T:
    """The `content` of the file at `path` as a `kind`."""
    try:
        return convert(content, kind)
    except ValueError as error:
        raise MeshwrightError(_fault("", content, kind) or str(error), Place(str(path))) from None


def _fault(key: str, value: Any, kind: Any) -> str | None:
    """The innermost part that msgspec refuses. Its own message leaves out the keys of tables."""
    given = type(value).__name__
    try:
        convert(value, kind)
    except ValueError:
        if get_origin(kind) in (Union, UnionType):  # Text was meant as a word, if words are taken.
            words = (each for each in get_args(kind) if get_origin(each) is Literal)
            kind = next(words, get_args(kind)[0]) if given == "str" else get_args(kind)[0]
    else:
        return None
    origin, arguments = get_origin(kind), get_args(kind)
    if given == "dict" and origin is None and issubclass(kind, Struct):
        return _fault_in_object(f"{key}." if key else "", value, kind)
    if given == "dict" and origin is dict:
        parts = ((f'{key}["{name}"]', item, arguments[1]) for name, item in value.items())
    elif given == "list" and origin in (list, tuple):
        parts = ((f"{key}[{index}]", item, arguments[0]) for index, item in enumerate(value))
    else:
        shown = json.dumps(value)[:_SHOWN_CHARACTERS]
        return f"{key or 'the file'} must be {_expected(kind)}, not {shown}"
    return next(filter(None, starmap(_fault, parts)), None)


def _fault_in_object(prefix: str, entries: dict[str, Any], kind: type[Struct]) -> str | None:
    fields = {field.name: field for field in structs.fields(kind)}
    if kind.__struct_config__.forbid_unknown_fields and (unknown := entries.keys() - fields.keys()):
        return f"unknown key {prefix}{min(unknown)}; the keys there are {', '.join(fields)}"
    for name, field in fields.items():
        if field.required and name not in entries:
            return f"{prefix}{name} is missing"
        if name in entries and (fault := _fault(prefix + name, entries[name], field.type)):
            return fault
    return None


def _expected(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return arguments[1].description
    if origin is Literal:
        return f"one of {', '.join(arguments)}"
    return "a list" if origin in (list, tuple) else _NOUNS.get(kind, "an object")
