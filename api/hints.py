"""`--hints` and `--emit-hints`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..base.errors import UsageError
from ..rewrite.passes import Pass, find_pass


def with_hints(passes: Sequence[Pass], path: Path) -> list[Pass]:
    """Give the hints to their sharding pass, which runs first if it is not listed."""
    from ..passes.sharding.hints.file import read_hints

    name = read_hints(path).pass_name
    listed = passes if any(each.name == name for each in passes) else [find_pass(name)(), *passes]
    return [replace(each, hints=path) if each.name == name else each for each in listed]


def check_emit(passes: Sequence[Pass], path: Path) -> None:
    if path.suffix != ".json":
        raise UsageError(f'--emit-hints: "{path}" must end in .json')
    if sum(each.name in ("tp-shard", "cp-shard") for each in passes) != 1:
        raise UsageError("--emit-hints describes one sharding pass: give tp-shard or cp-shard")
