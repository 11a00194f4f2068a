"""Lets segments that differ only in names share a session.

Every session has its own threads, and a streamed model has a few segments for each layer.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..base.errors import MeshwrightError
from .model import subgraphs
from .steps import ModelFile, RankStep, Segment, Values


@dataclass(kw_only=True)
class SharedSession(Segment):
    """A segment that runs in the session of an earlier one."""

    first: Segment

    def run(self, file: ModelFile, values: Mapping[str, Any]) -> Values:
        if any(name in file.containers for name in (*self.reads, *self.first.reads)):
            return super().run(file, values)
        pairs = zip(self.reads, self.first.reads, strict=True)
        try:
            results = self.first.run(
                file, {old: values[new] for new, old in pairs if new in values}
            )
        except MeshwrightError:
            return super().run(file, values)  # The message then names this segment's own node.
        for new, old in zip(self.writes, self.first.writes, strict=True):
            if old in file.containers:
                file.containers[new] = file.containers[old]
        return {new: results[old] for new, old in zip(self.writes, self.first.writes, strict=True)}


def _structure(segment: Segment, file: ModelFile, moved: Collection[str]) -> object:
    """Equal for segments that compute the same function of their feeds."""
    numbers: dict[str, int] = {"": 0}

    def numbered(names: Sequence[str]) -> tuple[int, ...]:
        return tuple(numbers.setdefault(name, len(numbers)) for name in names)

    def operand(name: str) -> object:
        tensor = file.stored.get(name)
        if tensor is None:
            return None
        if name in file.overridable or not (name in moved or tensor.raw_data):
            return name
        return tensor.data_type, tuple(tensor.dims), None if name in moved else tensor.raw_data

    nodes = tuple(
        (
            (node.domain, node.op_type, node.overload),
            tuple(attribute.SerializeToString() for attribute in node.attribute),
            numbered(node.input),
            numbered(node.output),
        )
        for node in segment.nodes
    )
    return nodes, numbered(segment.reads), numbered(segment.writes), *map(operand, segment.reads)


def _is_shareable(segment: Segment) -> bool:
    """Subgraphs capture values by name, and a session holds the state of its random ops."""
    random = ("Random", "Bernoulli", "Dropout", "Multinomial")
    return not any(n.op_type.startswith(random) or any(subgraphs(n)) for n in segment.nodes)


def share_sessions(
    steps: Sequence[RankStep], file: ModelFile, moved: Collection[str]
) -> list[RankStep]:
    """`moved` are the stored tensors that are fed to sessions instead of being part of them."""
    if file.model.graph.sparse_initializer:
        return list(steps)
    firsts: dict[object, Segment] = {}
    shared: list[RankStep] = []
    for step in steps:
        if isinstance(step, Segment) and _is_shareable(step):
            first = firsts.setdefault(_structure(step, file, moved), step)
            if first is not step:
                step = SharedSession(
                    step.position, step.nodes, step.reads, step.writes, step.frees, first=first
                )
        shared.append(step)
    return shared
