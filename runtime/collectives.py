"""What each `DistCollective` computes, and a transport for ranks that share a process."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Final, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import onnx

from ..base.dtypes import Array, DType
from ..base.errors import MeshwrightError, Place
from .backend import Tensor, on_host
from .model import attributes, label

T = TypeVar("T")

_REDUCERS: Final[Mapping[str, Callable[[Array, Array], Array]]] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
_REDUCING: Final = ("all_reduce", "reduce_scatter", "reduce")
_ROOTED: Final = ("broadcast", "reduce", "gather", "scatter")
_DIVIDING: Final = ("reduce_scatter", "all_to_all", "scatter")
_KINDS: Final = sorted({"all_gather", *_REDUCING, *_ROOTED, *_DIVIDING})


@dataclass(frozen=True)
class Collective:
    """One exchange along axis 0 among the ranks in `group`. `root` is a position in the group."""

    kind: str
    group: tuple[int, ...]
    reduction: str = "none"
    root: int = -1
    name: str = field(default="", compare=False)

    @staticmethod
    def of(node: onnx.NodeProto, rank: int, devices: Mapping[int, int]) -> Collective:
        """`devices` has the communicator's ranks, by the numbers that `groups` knows them by."""
        ranks = len(devices)
        attrs = attributes(node)
        kind, size = attrs.get("collective_operation"), attrs.get("nb_rank", 1)
        named = attrs.get("groups") or devices
        group = tuple(devices.get(device, -1) for device in named)
        reduction = attrs.get("reduce_op", "none") if kind in _REDUCING else "none"
        root = attrs.get("root", 0) if kind in _ROOTED else -1
        if kind not in _KINDS:
            fault = f"collective_operation is {kind}, not one of {', '.join(_KINDS)}"
        elif len(node.input) != 1 or len(node.output) != 1:
            fault = "a collective has one input and one output"
        elif kind in _REDUCING and reduction not in _REDUCERS:
            fault = f"reduce_op is {reduction}, not one of {', '.join(_REDUCERS)}"
        elif size != len(group):
            fault = (
                f"this collective joins {size} ranks, but its group has {len(group)}; "
                "run the .plan.json that was written with the model"
            )
        elif rank not in group or len(set(group) - {-1}) != size:
            fault = f"groups is {list(named)}, which does not fit rank {rank} of {ranks}"
        elif kind in _ROOTED and root not in range(size):
            fault = f"root {root} is not one of {size} ranks"
        else:
            return Collective(kind, group, reduction, root, label(node))
        raise MeshwrightError(fault, Place(node=label(node)))

    def combine(self, parts: Sequence[Array]) -> Array:
        """Reduce in rank order. Narrow floats are summed as f32 and rounded once."""
        dtype = parts[0].dtype
        if dtype.itemsize < 4 and DType.of(dtype).is_float:
            parts = [part.astype(np.float32) for part in parts]
        with np.errstate(all="ignore"):
            total = reduce(_REDUCERS[self.reduction], parts)
            return np.asarray(total / len(parts) if self.reduction == "avg" else total, dtype)

    def results(self, parts: Sequence[Array]) -> list[Array]:
        """Each member's result. What TensorRT leaves undefined off the root is zero."""
        count = len(parts)
        if self.kind == "all_to_all":
            pieces = [np.split(part, count) for part in parts]
            return [np.concatenate(column) for column in zip(*pieces, strict=True)]
        if self.kind in _REDUCING:
            whole = self.combine(parts)
        else:
            whole = parts[self.root] if self.kind in ("broadcast", "scatter") else np.concat(parts)
        if self.kind in _DIVIDING:
            return np.split(whole, count)
        if self.kind in ("reduce", "gather"):
            return [whole if i == self.root else np.zeros_like(whole) for i in range(count)]
        return [whole] * count


class Offer(NamedTuple):
    """What a rank brings to a collective, without the data."""

    collective: Collective
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.collective.kind} of {self.dtype}{list(self.shape)} at {self.collective.name}"


class CollectiveCall(NamedTuple):
    collective: Collective
    value: Tensor

    @property
    def offer(self) -> Offer:
        return Offer(self.collective, str(self.value.dtype), self.value.shape)


def check_agreement(offers: Sequence[Offer]) -> None:
    """Refuse what NCCL would hang on or corrupt."""
    collective = (first := offers[0]).collective
    for rank, offer in zip(collective.group, offers, strict=True):
        if offer != first:
            message = f"rank {collective.group[0]} runs {first}, but rank {rank} runs {offer}"
            raise MeshwrightError(message, Place(node=collective.name))
    check_shape(collective, first)


def check_shape(collective: Collective, value: Tensor | Offer) -> None:
    shape, ranks = value.shape, len(collective.group)
    if not shape and collective.kind in (*_DIVIDING, "all_gather", "gather"):
        fault = "a scalar has no axis 0"
    elif collective.kind in _DIVIDING and shape[0] % ranks:
        fault = f"axis 0 does not divide by {ranks} ranks"
    else:
        return
    offer = Offer(collective, str(value.dtype), shape)
    raise MeshwrightError(f"{offer}: {fault}", Place(node=collective.name))


Execution: TypeAlias = Generator[CollectiveCall, Array, dict[str, Any]]
"""A running rank. It pauses at each collective for the result, and returns its outputs."""


class Transport(Protocol):
    """How ranks reach each other."""

    local: Sequence[int]
    """The ranks that this process runs."""

    def drive(self, executions: Mapping[int, Execution]) -> dict[int, dict[str, Any]]:
        """Run the local ranks of one stage to their ends."""
        ...

    def share(self, values: Mapping[int, T], group: Sequence[int] | None = None) -> list[T]:
        """The value of every rank, or of each in `group`, given those of the local ranks."""
        ...

    def send(self, values: dict[str, Any], target: int) -> None:
        """Hand tensors to a rank of the next stage."""
        ...

    def receive(self, source: int, target: int) -> dict[str, Any]: ...

    def post(self, value: T, source: int) -> Callable[[], T]:
        """Publish the small `value` of one rank without waiting. The result waits for it.

        Results must be called in the order of their posts.
        """
        ...

    def close(self) -> None: ...


@dataclass
class InProcess:
    """Runs all ranks in turn, each until it must wait for its group."""

    local: Sequence[int]
    _sent: dict[int, dict[str, Any]] = field(default_factory=dict[int, dict[str, Any]])

    def share(self, values: Mapping[int, T], group: Sequence[int] | None = None) -> list[T]:
        return [values[rank] for rank in group or self.local]

    def send(self, values: dict[str, Any], target: int) -> None:
        self._sent[target] = values

    def receive(self, source: int, target: int) -> dict[str, Any]:
        return self._sent.pop(target)

    def post(self, value: T, source: int) -> Callable[[], T]:
        return lambda: value

    def close(self) -> None:
        self._sent.clear()

    def drive(self, executions: Mapping[int, Execution]) -> dict[int, dict[str, Any]]:
        finished: dict[int, dict[str, Any]] = {}
        waiting: dict[int, CollectiveCall] = {}
        ready: dict[int, Array | None] = dict.fromkeys(executions)
        while ready:
            rank = min(ready)
            answer, execution = ready.pop(rank), executions[rank]
            try:
                waiting[rank] = next(execution) if answer is None else execution.send(answer)
            except StopIteration as end:
                finished[rank] = end.value
                continue
            collective = waiting[rank].collective
            group = collective.group
            if all(r in waiting and waiting[r].collective.group == group for r in group):
                calls = [waiting.pop(member) for member in group]
                check_agreement([call.offer for call in calls])
                results = collective.results([on_host(call.value) for call in calls])
                ready.update(zip(group, results, strict=True))
        for rank, call in waiting.items():
            group = list(call.collective.group)
            raise MeshwrightError(
                f"rank {rank} waits for ever at {call.offer}: not all of {group} get there"
            )
        return finished
