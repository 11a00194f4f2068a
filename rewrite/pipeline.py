"""Reads a pipeline as people type it: `tp-shard{ranks=4},stream-memory{budget=512MiB}`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from itertools import groupby
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Final, Literal, Union, cast, get_args, get_origin, get_type_hints

from ..base.errors import MeshwrightError, UsageError
from ..base.registry import registry
from ..base.wording import did_you_mean
from .passes import Pass, find_pass
from .rules import shipped_rule_sets

_QUOTED: Final = r""""[^"]*"|'[^']*'"""
_PASS: Final = re.compile(rf"""\s*([\w-]+)\s*(?:\{{((?:{_QUOTED}|[^{{}}"'])*)\}})?\s*(?:,|\Z)""")
# A comma continues a list, unless another option follows it.
_VALUE: Final = rf"""(?:{_QUOTED}|\[[^\]]*\]|[^\s,"'\[]|,(?!\s*(?:[\w-]+\s*=|\Z))\s*)+"""
_OPTION: Final = re.compile(rf"([\w-]+)(?:\s*=\s*({_VALUE}))?(?:[\s,]+|\Z)")
_ITEM: Final = re.compile(rf"{_QUOTED}|[^\s,]+")
_TRUTH: Final = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_NOUNS: Final[dict[Any, str]] = {int: "an integer", float: "a number", bool: "true or false"}


def parse_pipeline(text: str) -> list[Pass]:
    passes: list[Pass] = []
    position, text = 0, text.strip()
    while position < len(text):
        match = _PASS.match(text, position)
        if match is None:
            raise UsageError(
                f'cannot read the pipeline from "{text[position:]}"; '
                "write it as 'first,second{key=value key=value}', quoted for the shell"
            )
        passes.append(_make_pass(match[1].replace("_", "-"), (match[2] or "").strip()))
        position = match.end()
    runs = (run for _, run in groupby(passes, lambda each: each.lowers))
    return [each for run in runs for each in sorted(_measuring_first([*run]), key=_lateness)]


def _measuring_first(passes: list[Pass]) -> list[Pass]:
    end = max((index + 1 for index, each in enumerate(passes) if each.wants_undivided), default=0)
    return [*sorted(passes[:end], key=lambda each: each.divides), *passes[end:]]


def _lateness(instance: Pass) -> tuple[bool, bool]:
    return instance.runs_last, instance.makes_stages


def check_rule_names(names: Iterable[str], user_rules: Iterable[str]) -> None:
    if unknown := set(names).difference(user_rules):
        known = {*user_rules, *(name for each in shipped_rule_sets() for name in each.names)}
        for name in sorted(unknown - known):
            raise UsageError(f'no rule "{name}"{_suggest(name, known, "rules")}')


def option_types(cls: type[Pass]) -> dict[str, Any]:
    """A type reads its text, unless it is `Annotated` with a `range`, or a parser and a noun."""
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def format_pass(instance: Pass) -> str:
    """The text that `parse_pipeline` reads back as this pass."""
    words = [
        f"{field.name.replace('_', '-')}={format_value(value)}"
        for field in dataclasses.fields(instance)
        if field.init and (value := getattr(instance, field.name)) != field.default
    ]
    return instance.name + (f"{{{' '.join(words)}}}" if words else "")


def format_value(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(format_value, cast("Iterable[Any]", value))) or "[]"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    text = str(value.value if isinstance(value, Enum) else value)
    quoted = f"'{text}'" if '"' in text else f'"{text}"'
    return text if re.fullmatch(r"[\w./+*-]+", text) else quoted


def _suggest(word: str, known: Iterable[str], noun: str) -> str:
    known = sorted(known)
    listed = f"; the {noun} are {', '.join(known)}" if known else f"; it has no {noun}"
    return did_you_mean(word, known, listed)


def _make_pass(name: str, text: str) -> Pass:
    if name not in registry().passes:
        raise UsageError(f'no pass "{name}"{_suggest(name, registry().passes, "passes")}')
    cls, position = find_pass(name), 0
    types, options = option_types(cls), dict[str, Any]()
    while position < len(text):
        match = _OPTION.match(text, position)
        if match is None:
            raise UsageError(f'{name}: cannot read "{text[position:]}"; expected key=value')
        word, key, position = match[1], match[1].replace("-", "_"), match.end()
        if key not in types:
            hint = _suggest(word, (known.replace("_", "-") for known in types), "options")
            raise UsageError(f'{name}: no option "{word}"{hint}')
        if key in options:
            raise UsageError(f"{name}: {word} is given twice")
        if match[2] is None and bool not in (types[key], *get_args(types[key])):
            raise UsageError(f"{name}: {word} needs a value, as in {name}{{{word}=...}}")
        try:
            options[key] = _convert(match[2] or "true", types[key])
        except (KeyError, ValueError):
            expected = describe_type(types[key])
            raise UsageError(f'{name}: {word} must be {expected}, not "{match[2]}"') from None
        except MeshwrightError as error:
            raise UsageError(f"{name}: {error.message}") from None
    for key in cls.required_fields() - options.keys():
        word = key.replace("_", "-")
        raise UsageError(f"{name}: {word} is required, as in {name}{{{word}=...}}")
    try:
        return cls(**options)
    except MeshwrightError as error:
        raise UsageError(error.message, error.place) from None


def _convert(text: str, kind: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        text_last = sorted(arguments, key=lambda each: (each is not NoneType, each in (str, Path)))
        for choice in text_last:
            with suppress(KeyError, ValueError):
                return _convert(text, choice)
        raise ValueError(text)
    if origin in (tuple, list):
        items = _ITEM.findall(text.removeprefix("[").removesuffix("]"))
        values = [_convert(item, arguments[0]) for item in items]
        return values if origin is list else tuple(values)
    if re.fullmatch(_QUOTED, text):
        text = text[1:-1]
    if origin is Annotated:
        check = arguments[1]
        return check(text) if callable(check) else check[check.index(int(text))]
    if origin is Literal:
        return {str(choice).lower(): choice for choice in arguments}[text.lower()]
    if kind is NoneType:
        return {"none": None}[text.lower()]
    return _TRUTH[text.lower()] if kind is bool else kind(text)


def describe_type(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " or ".join(describe_type(choice) for choice in arguments if choice is not NoneType)
    if origin in (tuple, list):
        return f"a list, each {describe_type(arguments[0])}"
    if origin is Annotated:
        check = arguments[1]
        return arguments[2] if callable(check) else f"from {check[0]} to {check[-1]}"
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if isinstance(kind, type) and issubclass(kind, Enum):
        return f"one of {', '.join(str(member.value) for member in kind)}"
    return _NOUNS.get(kind) or getattr(cast("object", kind), "noun", "text")
