"""Writes the references for passes, ops and commands from the code: python docs/generate.py"""

import argparse
import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

from meshwright.api import flags, run_tool
from meshwright.base.registry import registry
from meshwright.dialects.tensor.standard import OnnxOp
from meshwright.ir.factors import HasFactors
from meshwright.ir.lookup import dialect_ops
from meshwright.rewrite.passes import find_pass
from meshwright.rewrite.pipeline import describe_type, format_value, option_types

NOTICE = "Generated from the code by `python docs/generate.py`."


def cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|").replace("*", "\\*")


def pass_section(name: str) -> str:
    cls = find_pass(name)
    types = option_types(cls)
    # A line of the docstring that starts with options' names describes those options.
    names = "|".join(key.replace("_", "[-_]") for key in types) or "$^"
    entry = re.compile(rf"^`?((?:{names})(?:`?, `?(?:{names}))*)`?: (.*(?:\n +.*)*)\n?", re.M)
    text = inspect.cleandoc(cls.__doc__)
    meanings = {
        key.replace("-", "_"): meaning
        for keys, meaning in entry.findall(text)
        for key in re.findall(r"[\w-]+", keys)
    }
    lines = [f"## {name}", "", entry.sub("", text).strip()]
    if types:
        lines += ["", "| Option | Value | Default | Meaning |", "|---|---|---|---|"]
    for field in (field for field in dataclasses.fields(cls) if field.name in types):
        default = "" if field.default in (None, ()) else f"`{format_value(field.default)}`"
        if field.default is dataclasses.MISSING:
            default = "required"
        words = [describe_type(types[field.name]), default, cell(meanings.get(field.name, ""))]
        lines.append(f"| `{field.name.replace('_', '-')}` | {' | '.join(words)} |")
    return "\n".join(lines)


def op_section(cls: type) -> str:
    signature = cls.signature()

    def listed(parameters: tuple) -> str:
        marked = (p.name + "?" * p.optional + "..." * p.variadic for p in parameters)
        return ", ".join(f"`{word}`" for word in marked) or "none"

    attributes = [
        f"`{key}`" + (" (required)" if spec.required else "")
        if spec.default in (None, (), {})
        else f"`{key} = {spec.default}`"
        for key, spec in signature.attributes.items()
    ]
    facts = f"Operands: {listed(signature.operands)}. Results: {listed(signature.results)}."
    facts += f" Attributes: {', '.join(attributes)}." if attributes else ""
    return f"### {cls.spelling()}\n\n{inspect.cleandoc(cls.__doc__)}\n\n{textwrap.fill(facts, 100)}"


def ops_page() -> str:
    parts = ["# Op reference", f"{NOTICE} [The IR](ir.md) describes the syntax."]
    for prefix in registry().dialects:
        own = sorted(dialect_ops(prefix), key=lambda cls: cls.name)
        parts.append(f"## The `{prefix}` ops")
        parts += [op_section(cls) for cls in own if not issubclass(cls, OnnxOp)]
    standard = sorted(cls.kind for cls in dialect_ops() if issubclass(cls, OnnxOp))
    divisible = {cls.kind for cls in dialect_ops() if cls.has_trait(HasFactors)}
    parts += [
        "## Standard ONNX ops",
        "These have a row in the op table, and so can be divided:",
        textwrap.fill(", ".join(name for name in standard if name in divisible) + ".", 100),
        "These are compiled too, and run whole:",
        textwrap.fill(", ".join(name for name in standard if name not in divisible) + ".", 100),
    ]
    return "\n\n".join(parts) + "\n"


def command_section(parser: argparse.ArgumentParser, examples: dict[str, str]) -> str:
    lines = [line for purpose, command in examples.items() for line in (f"# {purpose}", command)]
    summary = parser.description.partition("\n\n")[0]
    parts = [f"## {parser.prog}", summary, "\n".join(["```sh", *lines, "```"])]
    for group in (group for group in parser._action_groups if group._group_actions):
        rows = [f"| {group.title[0].upper()}{group.title[1:]} | |", "|---|---|"]
        for action in group._group_actions:
            value = action.metavar or "|".join(action.choices or ())
            first, *others = action.option_strings or [""]
            names = (f"{first} {value}".strip(), *others)
            spelled = ", ".join(f"`{cell(name)}`" for name in names)
            rows.append(f"| {spelled} | {cell(action.help % vars(action))} |")
        parts.append("\n".join(rows))
    return "\n\n".join(parts)


def commands_page() -> str:
    compiling = command_section(flags.make_parser(), flags.EXAMPLES)
    running = command_section(run_tool.make_parser()[0], run_tool.EXAMPLES)
    return "\n\n".join(["# Command reference", NOTICE, compiling, running]) + "\n"


def pages() -> dict[str, str]:
    intro = f"{NOTICE} [opt-tool](opt-tool.md#pipelines) says how to write a pipeline."
    passes = "\n\n".join(["# Pass reference", intro, *map(pass_section, sorted(registry().passes))])
    return {"passes.md": passes + "\n", "ops.md": ops_page(), "commands.md": commands_page()}


if __name__ == "__main__":
    for file_name, content in pages().items():
        Path(__file__).with_name(file_name).write_text(content, "utf-8")
