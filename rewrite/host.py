"""What a pass may ask of the layers above it, which it cannot import."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from ..base.dtypes import Array
from ..ir.graph import GraphOp


class Running(Protocol):
    """A graph that is ready to run, as a `Runner` is."""

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]: ...

    def run_ranks(self, feeds: Mapping[str, Any]) -> dict[int, dict[str, Any]]: ...


class Host(Protocol):
    @property
    def is_dry_run(self) -> bool:
        """Whether only sizes matter, and the weights may be missing."""
        ...

    def open(self, graph: GraphOp, carry: Mapping[str, str]) -> AbstractContextManager[Running]:
        """Lower and load a graph that is in no module, which uses it up. `carry` is a runner's."""
        ...

    def read_feeds(self, path: Path) -> dict[str, Array]: ...

    def tokenizer(self) -> Any:
        """The one that is written beside the model's plan, or None."""
        ...
