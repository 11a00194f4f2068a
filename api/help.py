"""How both commands lay out their `--help`."""

from __future__ import annotations

import argparse
import copy
import textwrap
from collections.abc import Mapping


class HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Shows a flag's short and usual spellings only. docs/commands.md lists MLIR's as well."""

    def add_argument(self, action: argparse.Action) -> None:
        shown = copy.copy(action)
        if not isinstance(action, argparse.BooleanOptionalAction):
            short = [name for name in action.option_strings if not name.startswith("--")]
            shown.option_strings = action.option_strings[: len(short) + 1]
        super().add_argument(shown)


def with_examples(summary: str, examples: Mapping[str, str]) -> str:
    """`examples` has each command line by what it does."""
    blocks = (f"  # {purpose}\n  {line}" for purpose, line in examples.items())
    return "\n".join([textwrap.fill(summary, 78), "", "examples:", *blocks])
