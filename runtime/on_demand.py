"""A rank that runs one node at a time, and holds a weight only while a node reads it.

Its memory does not grow with the model, and every value that it computes can be looked at.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Final, TypeAlias

import numpy as np
import onnx
from onnx import inliner

from ..base.dtypes import DType
from ..base.weights import File, Weight
from ..base.weights.views import Cast, transposed
from .backend import HostBackend
from .collectives import Execution
from .cutting import connect
from .model import attributes, side_file
from .plan import Plan
from .rank import Rank
from .remote import Remote
from .reordering import with_branches_taken, with_weights_deferred
from .session import SessionSettings
from .steps import ModelFile, RankStep, Segment, Values, share_sessions, stored_in

Watcher: TypeAlias = Callable[["OnDemandRank", Iterable[str], Values], None]
"""Is told the names that a rank has just been fed or has computed. It may replace their values."""

PIECE_BYTES = 64 << 20
"""A matmul reads a larger weight in pieces of columns."""
_WORTH_THREADS: Final = 1 << 20
_FEW_ELEMENTS: Final = 16


@dataclass
class OnDemand:
    """Asks for such ranks."""

    progress: Callable[[int, int], None] | None = None
    """Is told the bytes of weights that a run has read so far, and their total."""
    watcher: Watcher | None = None


class OnDemandRank(Rank):
    """A memory schedule is not followed, so this cannot update variables."""

    file: ModelFile

    def __init__(self, plan: Plan, index: int, settings: SessionSettings, asked: OnDemand) -> None:
        settings = replace(settings, optimize=False, prepack=False)
        super().__init__(plan, index, settings, HostBackend())
        if self.file.model.functions:
            self.file.model.CopyFrom(inliner.inline_local_functions(self.file.model))
        self._asked, self._written, self._one_thread = asked, self.file, self.file
        self._remote: Remote | None = None
        self._branches: Mapping[str, bool] | None = None
        self._sizes: dict[str, int] = {}
        self.derived: set[str] = set()
        """The values that follow from the weights alone. They are made again for each reader."""

    def prepare(self) -> None:
        """The steps depend on the branches that the feeds choose, so `execute` makes them."""

    def keep_in_place(self, states: Mapping[str, str]) -> None:
        """The nodes stay as they are written."""

    def close(self) -> None:
        super().close()
        if self._remote is not None:
            self._remote.close()

    def run_alone(self, step: RankStep, operands: Values) -> Execution:
        """Add the results of a step to `operands`, which needs to hold no weights."""
        weights = [name for name in step.reads if name in self._sizes and name not in operands]
        is_small = not isinstance(step, _InPieces) and self._bytes_of(step) < _WORTH_THREADS
        local = operands | {name: self._weight(name, step) for name in weights}
        # Each session has threads of its own, and there are hundreds of sessions.
        yield from step.execute(self._one_thread if is_small else self.file, local)
        operands.update((name, local[name]) for name in step.writes)
        return operands

    def _run_steps(self, values: Values) -> Execution:
        self._choose_steps(values)
        watch, report = self._asked.watcher, self._asked.progress
        if watch:
            watch(self, list(values), values)
        total, done = sum(map(self._bytes_of, self.steps)), 0
        leader = self.plan.stages[self.plan.stage_of[self.index]][0]
        for step in self.steps:
            operands = {name: values[name] for name in step.reads if name in values}
            values.update((yield from self.run_alone(step, operands)))
            if watch:
                watch(self, step.writes, values)
            for name in step.frees:
                values.pop(name, None)
            done += self._bytes_of(step)
            if report and self.index == leader:
                report(done, total)
        return {name: self.file.value(name, values) for name in self.outputs}

    def _choose_steps(self, feeds: Values) -> None:
        graph = self._written.model.graph
        tested = {node.input[0] for node in graph.node if node.op_type == "If"}
        branches = {name: bool(np.all(feeds[name])) for name in tested & feeds.keys()}
        if branches == self._branches:
            return
        self.close()
        model = with_branches_taken(self._written.model, branches)
        self.graph, stored = model.graph, stored_in(model.graph)
        self.file = replace(self._written, model=model, stored=stored)
        self._one_thread = replace(self.file, settings=replace(self.file.settings, threads=1))
        fixed = stored.keys() - self.file.overridable
        self.derived, starts = with_weights_deferred(model.graph, fixed)
        fed = {name: tensor for name, tensor in stored.items() if _is_fed(tensor)}
        self._remote = Remote(self.file.path.parent, fed)
        self._sizes = {name: extent.size for name, extent in self._remote.extents.items()}
        steps = [self._in_pieces(step) or step for step in self.cut({-1, *starts})]
        connect(steps, self.outputs)
        self.steps, self._branches = share_sessions(steps, self.file, fed), branches

    def _bytes_of(self, step: RankStep) -> int:
        return sum(self._sizes.get(name, 0) for name in step.reads)

    def _weight(self, name: str, step: RankStep) -> Any:
        assert self._remote is not None
        self.file.check_unchanged()
        if self._remote.can_map(name):  # A lookup then reads only the pages of its rows.
            value = self._remote.typed(name, self._remote.map(name, populate=False))
        else:
            value = self._remote.read(name, np.empty(self._sizes[name], np.uint8))
        return (
            value if isinstance(value, np.ndarray) or isinstance(step, Segment) else value.array()
        )

    def _in_pieces(self, step: RankStep) -> RankStep | None:
        """The step for a product with a large matrix, which may first be transposed or cast."""
        *views, node = step.nodes
        if node.domain or node.op_type not in ("MatMul", "Gemm") or any(node.input[2:]):
            return None
        name = views[0].input[0] if views and views[0].input else node.input[1]
        if self._sizes.get(name, 0) <= PIECE_BYTES or name in self.file.overridable:
            return None
        assert self._remote is not None
        extent, path = self._remote.extents[name], side_file(self.file.stored[name], self.file.path)
        if path is None or len(extent.shape) != 2:
            return None
        weight: Weight = File(extent.dtype, extent.shape, path, extent.offset)
        for view in views:
            if view.op_type not in ("Transpose", "Cast") or view.input[0] != name:
                return None
            attrs, name = attributes(view), view.output[0]
            is_cast = view.op_type == "Cast"
            order = tuple(attrs.get("perm", (1, 0)))
            weight = Cast(weight, DType(attrs["to"])) if is_cast else transposed(weight, order)
        if name != node.input[1] or name == node.input[0]:
            return None
        piece = Segment(step.position, [node], list(node.input[:2]), list(node.output))
        return _InPieces(step.position, step.nodes, piece=piece, weight=weight)


@dataclass(kw_only=True)
class _InPieces(RankStep):
    """A matmul that is run on some columns of its weight at a time."""

    piece: Segment
    weight: Weight

    def run(self, file: ModelFile, values: Mapping[str, Any]) -> Values:
        [node], shape = self.piece.nodes, self.weight.static_shape
        axis = 0 if attributes(node).get("transB") else 1
        width = max(shape[axis] * PIECE_BYTES // (4 * math.prod(shape)), 1)
        file = replace(file, stored={n: t for n, t in file.stored.items() if n != node.input[1]})
        parts: list[Any] = []
        for start in range(0, shape[axis], width):
            box = [(0, size) for size in shape]
            box[axis] = start, min(start + width, shape[axis])
            operands = {**values, node.input[1]: self.weight.read(tuple(box))}
            parts += self.piece.run(file, operands).values()
        return {node.output[0]: np.concatenate(parts, -1)}


def _is_fed(tensor: onnx.TensorProto) -> bool:
    """Whether a tensor is fed, so that layers share a session. Some ops need their sizes stored."""
    is_large = math.prod(tensor.dims) > _FEW_ELEMENTS
    is_sizes = tensor.data_type == DType.I64 and not tensor.external_data
    return is_large and not is_sizes and tensor.data_type != DType.STRING
