"""Runs graphs, and reads feeds and the tokenizer, on behalf of passes."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..base.companions import TOKENIZER
from ..base.dtypes import Array
from ..base.windows import parse_tokenizer
from ..frontend.sources import Source
from ..ir.graph import GraphOp
from ..ir.weight_files import WeightFiles
from ..lowering.companions import Companions, home_of
from ..runtime.archive import read_arrays
from ..runtime.runner import Runner
from .probing import temporary_plan
from .running import PLAINLY


@dataclass(frozen=True)
class ModelHost:
    """The `Host` of the passes that run on one model."""

    source: Source
    files: WeightFiles

    @property
    def is_dry_run(self) -> bool:
        return not self.source.needs_weights

    @contextmanager
    def open(self, graph: GraphOp, carry: Mapping[str, str]) -> Generator[Runner]:
        module = ModuleOp([graph])
        with (
            temporary_plan(module, self.files) as plan,
            Runner(plan, carry=carry, **PLAINLY) as runner,
        ):
            yield runner

    def read_feeds(self, path: Path) -> dict[str, Array]:
        return read_arrays(path)

    def tokenizer(self) -> Any:
        if (home := home_of(self.source, self.files)) is None:
            return None
        content = Companions(home, self.source.checkpoint is not None).read([]).get(TOKENIZER)
        return None if content is None else parse_tokenizer(content, home / TOKENIZER)
