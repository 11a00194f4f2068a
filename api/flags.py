"""opt-tool's command line."""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import math
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, NoReturn, TypeAlias

from ..base.errors import UsageError
from ..base.load import Load
from ..base.registry import registry
from ..ir.graph import MAX_RANKS
from ..rewrite.passes import find_pass
from ..rewrite.pipeline import describe_type, format_value, option_types
from .command import PLUGIN_FLAG, PLUGIN_HELP, VERSION_HELP, version_text
from .help import HelpFormatter, with_examples

_Flag: TypeAlias = tuple[list[str], dict[str, Any]]
_REPEATED: Final[dict[str, Any]] = {"action": "append", "default": []}


def _ranks(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_RANKS:
        raise argparse.ArgumentTypeError(f'must be from 1 to {MAX_RANKS}, not "{text}"')
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f'must be a whole number from 0 up, not "{text}"')
    return int(text)


def _command(text: str) -> list[str]:
    with suppress(ValueError):
        if words := shlex.split(text):
            return words
    raise argparse.ArgumentTypeError(f'must be a command, as a shell would split it, not "{text}"')


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f'must be a number from 0 up, such as 1e-3, not "{text}"')


def _input_shapes(text: str) -> list[tuple[str, list[int | str]]]:
    entry = r"\s*([^\[\]]+):\[([^\[\]]*)\][\s,]*"
    if not re.fullmatch(f"(?:{entry})++", text):
        raise argparse.ArgumentTypeError(f"""must be as in 'q:[S,64],k:[64,S]', not "{text}\"""")
    return [
        (name, [int(d) if d.isdecimal() else d for d in dims.replace(",", " ").split()])
        for name, dims in re.findall(entry, text)
    ]


def _input_values(text: str) -> list[tuple[str, float]]:
    entries = [entry.strip().rpartition(":") for entry in text.split(",")]
    if not all(name and re.fullmatch(r"-?\d+(\.\d+)?", number) for name, _, number in entries):
        raise argparse.ArgumentTypeError(f"""must be as in 'flag:1,steps:4', not "{text}\"""")
    return [(name, float(number) if "." in number else int(number)) for name, _, number in entries]


def _names(text: str) -> list[str]:
    return [name.strip().replace("_", "-") for name in text.split(",")]


def _rule_names(text: str) -> list[str]:
    return [name.replace("-", "_") for name in _names(text)]


def _flag(names: str, text: str, **settings: Any) -> _Flag:
    """A switch, unless it has a `metavar` or `choices` for its value."""
    takes_value = "metavar" in settings or "choices" in settings
    return names.split(), {
        "help": text,
        **({} if takes_value else {"action": "store_true"}),
        **settings,
    }


def _path(names: str, metavar: str, text: str, *, repeats: bool = False) -> _Flag:
    if repeats:
        return _flag(names, f"{text}; may be repeated", metavar=metavar, type=Path, **_REPEATED)
    return _flag(names, text, metavar=metavar, type=Path)


def _list(names: str, text: str, split: Callable[[str], list[str]] = _rule_names) -> _Flag:
    return _flag(names, text, metavar="NAMES", type=split, action="extend", default=[])


FLAGS: Final = {
    "to compile a model": [
        _flag(
            "input",
            "a checkpoint's folder, hf://OWNER/NAME, .mlir, .onnx or .pt2; "
            "by default, text on standard input",
            metavar="INPUT",
            nargs="?",
            default="-",
        ),
        _flag(
            "-o --output",
            ".onnx or .mlir; by default, text on standard output",
            metavar="OUTPUT",
            default="-",
        ),
        _flag(
            "-p --pass --pass-pipeline",
            "passes to run, as in 'canonicalize,tp-shard{ranks=4}'; may be repeated",
            metavar="PIPELINE",
            dest="passes",
            **_REPEATED,
        ),
        _flag(
            "--ranks",
            "the number of GPUs for a sharding pass that has no ranks= of its own",
            metavar="N",
            type=_ranks,
        ),
        _flag(
            "--target",
            "who will read the ONNX output (default: onnx)",
            choices=(),
            default="onnx",
        ),
        _flag("--dry-run", "print the plan and the files' sizes; weights need not be there"),
        _flag("--no-flush", "do not wait for the disk; a loss of power can then damage the output"),
        _path("--report", "FILE.html", "write a page about the compilation"),
        _flag("--list-passes", "describe the passes and their options, and exit"),
        _flag("--version", VERSION_HELP, action="version", version=version_text()),
    ],
    "to read a model in another way": [
        _flag(
            "--dtype",
            "the type of the weights and activations (default: the checkpoint's own)",
            choices=("f32", "f16", "bf16"),
        ),
        _flag(
            "--logits",
            "the positions for which a decoder returns logits (default: last)",
            choices=("last", "all"),
        ),
        _flag(
            "--input-shapes",
            "shapes for inputs that the model leaves open, as in 'q:[S,64],k:[64,S]'",
            metavar="SHAPES",
            type=_input_shapes,
            action="extend",
            default=[],
        ),
        _flag(
            "--input-values",
            "make constants of inputs, and keep only their branches, as in use_cache_branch:1",
            metavar="VALUES",
            type=_input_values,
            action="extend",
            default=[],
        ),
        _path("--weights-dir", "DIR", "allow weight files in this folder too", repeats=True),
    ],
    "to plan for your GPUs": [
        _flag(
            "--machine",
            "estimate memory and speed on these GPUs: 8xh100, 2xrtx4090+1xl40s or FILE.json",
            metavar="MACHINE",
        ),
        _flag(
            "--load",
            f"the traffic to estimate for (default: {Load()})",
            metavar="LOAD",
        ),
        _path(
            "--measure-machine",
            "FILE.json",
            "describe this machine, or --ranks of its devices, and exit",
        ),
    ],
    "to check the result": [
        _flag("--verify", "run the output against the source model; write it only if they agree"),
        _path(
            "--inputs",
            "FEEDS.npz",
            "feeds for --verify, by input name; by default, valid ones are made up",
        ),
        _flag(
            "--tolerance",
            "judge only the outputs, by this error relative to each one's largest value",
            metavar="ERROR",
            type=_tolerance,
        ),
        _flag(
            "--check",
            "check a .plan.json, given as INPUT, without reading weights; "
            "when compiling, write the ONNX output only if it passes",
        ),
        _flag("--no-check", "write ranks even if a fault is found in them"),
    ],
    "to work with Polygraphy": [
        _path("--hints", "FILE.json", "shard as this Polygraphy hints file says"),
        _path(
            "--emit-hints",
            "FILE.json",
            "write the sharding pass's choices as a Polygraphy hints file",
        ),
    ],
    "to add your own rewrites": [
        _path(
            "--rules",
            "FILE",
            "apply these rules before the first pass and after every pass",
            repeats=True,
        ),
        _list("--disable-rule", "switch off rules, yours or shipped ones"),
        _list("--explain-rule", "say where these rules came closest to firing"),
        _flag("--rule-stats", "report how often each rule fired"),
        _flag(PLUGIN_FLAG, PLUGIN_HELP, metavar="FILE.py|MODULE", **_REPEATED),
    ],
    "to read the IR": [
        _flag("--lower", "print or save the IR as it is lowered for the target"),
        _flag("--print-generic --mlir-print-op-generic", "print ops in MLIR's generic form"),
        _flag("--no-locations", "leave out the names of the source model's nodes"),
        _flag("--print-debuginfo --mlir-print-debuginfo", "add the line that made each op"),
        _list(
            "--print-ir-after --mlir-print-ir-after",
            "print the IR to standard error after these passes, or stages of passes",
            _names,
        ),
        _flag("--print-ir-after-all --mlir-print-ir-after-all", "do so after every pass and stage"),
        _list(
            "--print-ir-before --mlir-print-ir-before", "print the IR before these passes", _names
        ),
        _flag("--print-ir-before-all --mlir-print-ir-before-all", "do so before every pass"),
        _flag(
            "--print-ir-after-change --mlir-print-ir-after-change",
            "print the IR only after steps that changed it",
        ),
        _flag(
            "--print-ir-after-failure --mlir-print-ir-after-failure",
            "print the IR as a failing pass left it",
        ),
        _flag("--print-ir-diff", "print what each step changed, as a unified diff"),
        _path(
            "--print-ir-tree-dir --mlir-print-ir-tree-dir",
            "DIR",
            "write each dump to a numbered file in this folder",
        ),
    ],
    "to find a fault or a slow step": [
        _flag("--bisect", "name the rewrite that makes this command fail"),
        _flag("--reduce", "shrink the model while this command fails, and write what is left"),
        _flag(
            "--test",
            "for --bisect and --reduce: gets the compiled file, and fails if that has the fault",
            metavar="COMMAND",
            type=_command,
        ),
        _flag(
            "--max-rewrites --opt-bisect-limit",
            "apply only the first N rewrites, and name the last",
            metavar="N",
            type=_count,
        ),
        _path(
            "--crash-reproducer --mlir-pass-pipeline-crash-reproducer",
            "DIR",
            "if a pass fails, write its input and a command that runs it alone",
        ),
        _flag(
            "--pass-statistics --mlir-pass-statistics",
            "report the ops that each pass added and removed, and the rules that it fired",
        ),
        _flag("--timing --mlir-timing", "report the time that each step took"),
    ],
    "to write lit tests": [
        _flag("--split-input-file", "treat the parts between // ----- lines as separate inputs"),
        _flag(
            "--verify-diagnostics",
            "compare errors, warnings and remarks with // expected-error {{...}} comments",
        ),
    ],
}
"""The flags, by their heading in the help."""

EXAMPLES: Final = {
    "Divide a checkpoint (a folder, or hf://OWNER/NAME) over 3 GPUs, and check it": (
        "opt-tool smollm2 --pass=tp-shard --ranks 3 --verify -o out/m.onnx"
    ),
    "See which layout suits your GPUs; this needs only config.json": (
        "opt-tool smollm2 --pass=auto-shard --machine 2xrtx4090+1xl40s --dry-run"
    ),
    "Quantize an ONNX model": "opt-tool model.onnx '--pass=quantize{format=int8}' -o out/q.onnx",
    "Check written files again, without reading weights": "opt-tool --check out/m.plan.json",
    "Print the IR after two passes": "opt-tool --pass=tp-shard,sink-split examples/experts.mlir",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="opt-tool",
        usage="%(prog)s [INPUT] [--pass=A,B{key=value ...}] [-o OUTPUT] [options]",
        description=with_examples(
            "Runs passes over a model, and prints its IR or writes ONNX files for meshwright-run.",
            EXAMPLES,
        ),
        epilog="Exit status: 0 done; 1 bad input, impossible job or failed check; 2 bad usage.",
        formatter_class=HelpFormatter,
        allow_abbrev=False,
    )
    for heading, flags in FLAGS.items():
        group = parser.add_argument_group(heading)
        for names, settings in flags:
            action = group.add_argument(*names, **settings)
            if action.dest == "target":  # Plugins may add some, so they are listed this late.
                action.choices = list(registry().targets)
    return parser


def describe_passes() -> str:
    """Each pass's summary and options."""
    lines: list[str] = []
    width = max(map(len, registry().passes)) + 2
    for name in sorted(registry().passes):
        cls = find_pass(name)
        summary = inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0].replace("\n", " ")
        lines.append(f"{name:{width}}{summary}")
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        for key, kind in option_types(cls).items():
            line = f"{'':{width}}  {key.replace('_', '-')}: {describe_type(kind)}"
            if key in cls.required_fields():
                line += " (required)"
            elif defaults[key] not in (None, (), dataclasses.MISSING):
                line += f" (default: {format_value(defaults[key])})"
            lines.append(line)
    return "\n".join(lines)
