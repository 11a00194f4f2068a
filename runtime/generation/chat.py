"""Renders chat templates as transformers does.

A template is code that came with a checkpoint, so it runs in jinja's sandbox.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, cast

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ...base.companions import (
    CHAT_TEMPLATE,
    PROCESSOR_TEMPLATE,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
    read_settings,
)
from ...base.errors import MeshwrightError, Place
from ...base.files import decode, read_bytes
from ...base.typed_json import typed


def render_chat(
    files: Mapping[str, Path], messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> str:
    """The text of a conversation, up to where the assistant's next answer starts."""
    template, path = _find_template(files)
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
    context = {**_special_tokens(files), **defaults, **variables}
    try:
        compiled = _environment().from_string(template)
        text = compiled.render(context, messages=messages)
        said = messages[-1].get("content") if messages else None
        if isinstance(said, str) and said.strip() not in text:
            # Templates for images read a list of parts, and find none in a string.
            with suppress(Exception):
                other = compiled.render(context, messages=[*map(_in_parts, messages)])
                text = other if said.strip() in other else text
        return text
    except Exception as error:  # A template can raise whatever Python can.
        raise MeshwrightError(f"the chat template failed: {error}", Place(str(path))) from None


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(content := message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": content}]}


def _find_template(files: Mapping[str, Path]) -> tuple[str, Path]:
    if path := files.get(CHAT_TEMPLATE):
        return decode(read_bytes(path, "the chat template"), "replace"), path
    for path in filter(None, map(files.get, (PROCESSOR_TEMPLATE, TOKENIZER_CONFIG))):
        template = read_settings(path).get("chat_template")
        if isinstance(template, list):
            named = typed(template, list[dict[str, str]], path)
            template = {each.get("name"): each.get("template") for each in named}.get("default")
        if isinstance(template, str):
            return template, path
    raise MeshwrightError("the model has no chat template; give a plain prompt")


def _special_tokens(files: Mapping[str, Path]) -> dict[str, str]:
    """`bos_token` and its like. The files give each as a string, or as an object with content."""
    tokens: dict[str, str] = {}
    for path in filter(None, map(files.get, (TOKENIZER_CONFIG, SPECIAL_TOKENS))):
        for name, value in read_settings(path).items():
            if isinstance(value, dict):
                value = cast("dict[str, Any]", value).get("content")
            if name.endswith("_token") and isinstance(value, str):
                tokens[name] = value
    return tokens


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and adds no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_render"), [], [], body).set_lineno(line)

    def _render(self, caller: Callable[[], str]) -> str:
        return caller()


class _Dict:
    """`dict` without the type's own methods, through which a template could change any dict."""

    def __call__(self, /, *items: Any, **named: Any) -> dict[Any, Any]:
        return dict(*items, **named)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _Namespace(Namespace):
    """A namespace in which a template cannot define Python's special attributes."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict[Any, Any](*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name}")
        Namespace.__setitem__(self, name, value)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    cast("Any", environment).filters.update(tojson=_to_json)
    cast("Any", environment).globals.update(
        raise_exception=_raise, strftime_now=_format_now, dict=_Dict(), namespace=_Namespace
    )
    return environment


def _to_json(value: object, ensure_ascii: bool = False, **style: Any) -> str:
    """jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)
