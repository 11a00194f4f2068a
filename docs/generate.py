"""Writes the manual's reference pages from the code: python docs/generate.py"""

import argparse
import ast
import dataclasses
import inspect
import itertools
import re
import textwrap
import typing
from pathlib import Path

import msgspec
from meshwright import api
from meshwright.api import extend, flags, run_tool
from meshwright.base import dims, plan
from meshwright.base.registry import registry
from meshwright.dialects.tensor.standard import OnnxOp
from meshwright.ir.factors import HasFactors
from meshwright.ir.lookup import dialect_ops
from meshwright.rewrite.passes import find_pass
from meshwright.rewrite.pipeline import describe_type, format_value, option_types
from meshwright.rewrite.rules.builtins import BUILTINS

NOTICE = "Generated from the code by `python docs/generate.py`."

# Members are named here and not found by inspection, since listing one promises to keep it.
PUBLIC = {
    "load": "",
    "parse": "",
    "Model": "run text save verify",
    "Report": "summaries diagnostics",
    "Verification": "errors error loss",
    "Generator": "generate chat perplexity close",
    "Completion": "text tokens reason logits prompt",
    "Runner": "run run_many run_ranks hold state reset memory_usage close",
    "training_step": "",
    "Trainer": "step weights state state_bytes",
    "load_plugin": "",
    "register_converter": "",
    "Diagnostic": "severity message place",
    "Place": "file line column node",
    "MeshwrightError": "",
    "VerificationError": "",
}
INTERNAL_PARAMETERS = ("self", "on_demand")

# These rule functions are borrowed from code whose docstrings do not speak of rules.
BORROWED = {
    **{name: f"`{name}(a, b)`: Arithmetic on two dims." for name in dims.FUNCTIONS},
    "count": "`count(items)`: The length of a list or a pack.",
    "op_of": "`op_of(x)`: The op that defines `x`.",
    "product": "`product(items)`: The product of a list of dims.",
    "shape": "`shape(x)`: The list of dims.",
}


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


def item(head: str, text: str) -> str:
    """A list item, whose text may have several paragraphs."""
    return "- " + textwrap.indent(f"{head}: {text}", "  ").lstrip()


def bullets(entries: list[tuple[str, str]]) -> str:
    """Names with their descriptions. Those that need none share the first item."""
    bare = ", ".join(head for head, text in entries if not text)
    described = [item(head, text) for head, text in entries if text]
    return "\n".join([f"- {bare}", *described] if bare else described)


def attribute_docs(owner: object) -> dict[str, str]:
    """The strings that follow the annotated names of a class or a module."""
    body = ast.parse(inspect.getsource(owner)).body
    body = body[0].body if inspect.isclass(owner) else body
    return {
        name.target.id: inspect.cleandoc(text.value.value)
        for name, text in itertools.pairwise(body)
        if isinstance(name, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def call(name: str, function: typing.Callable, hidden: tuple[str, ...]) -> str:
    shown = (p for p in inspect.signature(function).parameters.values() if p.name not in hidden)
    return f"`{name}{inspect.Signature([p.replace(annotation=p.empty) for p in shown])}`"


def api_section(name: str) -> str:
    owner = getattr(api, name)
    parts = [f"## {name}", inspect.cleandoc(owner.__doc__)]
    if inspect.isfunction(owner) or name in ("Generator", "Runner", "Trainer"):
        parts.insert(1, call(name, owner, INTERNAL_PARAMETERS))
    members = []
    for key in PUBLIC[name].split():
        if key in inspect.get_annotations(owner):
            members.append((f"`{key}`", attribute_docs(owner).get(key, "")))
        elif isinstance(member := getattr(owner, key), property):
            members.append((f"`{key}`", inspect.getdoc(member)))
        else:
            members.append((call(key, member, INTERNAL_PARAMETERS), inspect.getdoc(member)))
    return "\n\n".join(filter(None, [*parts, bullets(members)]))


def api_page() -> str:
    assert sorted(PUBLIC) == sorted(api.__all__)
    intro = (
        f"{NOTICE} These names of `meshwright.api` are public, with the members that are described "
        "here. Every other module, name and attribute is internal and may change in any release. "
        "The package is typed, and the [README](../README.md#from-python) has a first program."
    )
    names = ", ".join(f"`{name}`" for name in extend.__all__)
    parts = ["# Python API", textwrap.fill(intro, 100), *map(api_section, PUBLIC)]
    parts += ["## meshwright.api.extend", f"What [plugins](plugins.md) are written with:\n{names}."]
    return "\n\n".join(parts) + "\n"


def structs_in(annotation: object) -> list[type]:
    if inspect.isclass(annotation) and issubclass(annotation, msgspec.Struct):
        return [annotation]
    return [cls for part in typing.get_args(annotation) for cls in structs_in(part)]


def key_sections(path: str, cls: type) -> list[str]:
    """The keys of one object in a plan, and then those of the objects inside it."""
    docs, items, inner = attribute_docs(cls), [], []
    for key, annotation in typing.get_type_hints(cls).items():
        head = f"`{key}`"
        for part in (part for part in structs_in(annotation) if part is not cls):
            where = f"{path}.{key}".lstrip(".")
            head = f"[{head}](#{where.replace('.', '')})"
            inner += key_sections(where, part)
        items.append((head, docs.get(key, "")))
    parts = [f"## {path or 'The plan'}", inspect.cleandoc(cls.__doc__), bullets(items)]
    return [*parts, *inner]


def plan_page() -> str:
    intro = f"{NOTICE} `base/plan.py` has the types, and\n[Output files](plan-format.md) the rest."
    roles = ["## roles", attribute_docs(plan)["Role"]]
    return "\n\n".join(["# Plan reference", intro, *key_sections("", plan.PlanFile), *roles]) + "\n"


def functions_page() -> str:
    def listed(builds: bool) -> str:
        return "\n".join(
            f"- {BORROWED[name]}"
            if name in BORROWED
            else item(call(name, each.call, ("builder",)), each.call.__doc__)
            for name, each in sorted(BUILTINS.items())
            if each.builds == builds
        )

    intro = f"{NOTICE} Every [rule](rule-language.md) can call these."
    parts = ["# Rule functions", intro, listed(False), "Only after `=>`:", listed(True)]
    return "\n\n".join(parts) + "\n"


def targets_page() -> str:
    intro = (
        f"{NOTICE} A target is a reader of the written files. Writing ONNX, or `--lower`, runs "
        "its [passes](passes.md) in order, each only if the graph has an op that it lowers. "
        "`--pass` runs one alone, and a [plugin](plugins.md#other-parts) can add a target."
    )
    parts = ["# Targets", textwrap.fill(intro, 100)]
    for name in registry().targets:
        target = registry().targets[name]
        rows = ["| Pass | Runs for ops that start with |", "|---|---|"]
        rows.append(f"| `{target.fusion}` | Any, in a checkpoint's graph with no memory schedule |")
        for text, prefixes in target.pipeline.items():
            kinds = ", ".join(f"`{prefix}`" if prefix else "Any" for prefix in prefixes)
            rows.append(f"| `{text}` | {kinds} |")
        parts += [f"## {name}", f"For {target.reader}.", "\n".join(rows)]
    return "\n\n".join(parts) + "\n"


def passes_page() -> str:
    intro = f"{NOTICE} [opt-tool](opt-tool.md#pipelines) says how to write a pipeline."
    sections = map(pass_section, sorted(registry().passes))
    return "\n\n".join(["# Pass reference", intro, *sections]) + "\n"


def pages() -> dict[str, str]:
    return {
        "commands.md": commands_page(),
        "passes.md": passes_page(),
        "ops.md": ops_page(),
        "python-api.md": api_page(),
        "plan-keys.md": plan_page(),
        "rule-functions.md": functions_page(),
        "targets.md": targets_page(),
    }


if __name__ == "__main__":
    for file_name, content in pages().items():
        Path(__file__).with_name(file_name).write_text(content, "utf-8")
