"""The inputs and outputs of a plan as its user sees them, and the checking of feeds."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx

from ..base.conditions import Condition, Shapes
from ..base.dtypes import Array, DType
from ..base.errors import MeshwrightError
from ..base.strings import writable
from ..base.wording import some
from .plan import Plan


class Span(NamedTuple):
    """The sizes that a dim will have."""

    least: int
    usual: int
    most: int


def round_up(size: int) -> int:
    """To a power of two."""
    return 1 << max(size - 1, 0).bit_length()


@dataclass(frozen=True)
class Port:
    """An input or output. `dtype` is None unless it is a tensor; a dim is None if unnamed."""

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    optional: bool = False

    @staticmethod
    def of(value: onnx.ValueInfoProto, has_default: bool = False) -> Port:
        kind = value.type.tensor_type
        if not 0 < kind.elem_type < len(DType):
            return Port(value.name, None, None, value.type.HasField("optional_type"))
        dims = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _symbol(dim)
            for dim in kind.shape.dim
        )
        shape = dims if kind.HasField("shape") else None
        return Port(value.name, DType(kind.elem_type), shape, has_default)

    def __str__(self) -> str:
        if self.dtype is None:
            return self.name
        dims = ("*",) if self.shape is None else ("?" if d is None else str(d) for d in self.shape)
        return f"{self.name}: {self.dtype}[{', '.join(dims)}]"


def _symbol(dim: onnx.TensorShapeProto.Dimension) -> str | None:
    name = os.fsdecode(dim.dim_param)  # protobuf gives bytes for a name that is not UTF-8.
    return None if name in ("", "?") else writable(name)


@dataclass(frozen=True)
class Interface:
    """Ports by name, with the shapes of the whole arrays."""

    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    conditions: Sequence[Condition] = ()

    @staticmethod
    def agreed(plan: Plan, ranks: Mapping[int, Interface]) -> Interface:
        """The interface that these ranks, of one stage, all have."""
        (leader, first), *others = ranks.items()
        for rank, other in others:
            is_alike = list(other.outputs) == list(first.outputs)
            if not is_alike or other._fed(plan) != first._fed(plan):
                raise plan.error(
                    f"rank {rank} has other inputs or outputs than rank {leader}; "
                    'its model, or "split", does not belong to this plan'
                )
        return first

    def _fed(self, plan: Plan) -> dict[str, Port | None]:
        """The inputs. What an earlier stage returns may have another shape on each rank."""
        fed = self.inputs if plan.inputs is None else plan.inputs
        return {name: port if name in fed else None for name, port in self.inputs.items()}

    @staticmethod
    def of_rank(plan: Plan, rank: int, graph: onnx.GraphProto) -> Interface:
        defaults = {tensor.name for tensor in graph.initializer}

        def all_turns(port: Port) -> Port:
            if (turns := plan.interleaved.get(port.name)) is None:
                return port
            if not -len(dims := list(port.shape or ())) <= turns.axis < len(dims):
                raise plan.error(
                    f'"interleaved" divides axis {turns.axis} of {port}, which lacks it'
                )
            dims[turns.axis] = turns.dim
            return replace(port, shape=tuple(dims))

        def whole(port: Port) -> Port:
            port = all_turns(port)
            split, shape = plan.split.get(port.name), port.shape
            if split is None:
                return port
            if shape is None or not -len(shape) <= split.axis < len(shape):
                raise plan.error(f'"split" divides axis {split.axis} of {port}, which lacks it')
            dims, held = list(shape), split.local_size(rank)
            if isinstance(dims[split.axis], int) and dims[split.axis] != held:
                raise plan.error(
                    f'"split" gives rank {rank} {held} along axis {split.axis}, '
                    f"but its model has {port}"
                )
            dims[split.axis] = split.size
            return replace(port, shape=tuple(dims))

        return Interface(
            {v.name: whole(Port.of(v, v.name in defaults)) for v in graph.input},
            {v.name: whole(Port.of(v)) for v in graph.output},
        )

    def check(
        self,
        feeds: Mapping[str, Any],
        held: Mapping[str, Sequence[int] | None] | None = None,
        *,
        partial: bool = False,
    ) -> dict[str, Any]:
        """The feeds as the model takes them. `partial` feeds may leave out any input.

        `held` has the inputs that are kept on the ranks, with their shapes where those are known.
        """
        held = held or {}
        self._check_names(feeds, self.inputs if partial else held)
        checked = {name: _typed(self.inputs[name], value) for name, value in feeds.items()}
        shapes = {name: a.shape for name, a in checked.items() if self.inputs[name].dtype}
        sizes: dict[str, tuple[int, str]] = {}
        for name, shape in {**held, **shapes}.items():
            port = self.inputs[name]
            if port.shape is None or shape is None:
                continue
            pairs = list(zip(port.shape, shape, strict=False))
            if len(shape) != len(port.shape) or any(
                isinstance(d, int) and d != n for d, n in pairs
            ):
                raise MeshwrightError(
                    f"the feed {name} has the shape {list(shape)}, but the model takes {port}"
                )
            for dim, size in pairs:
                if isinstance(dim, str) and sizes.setdefault(dim, (size, name))[0] != size:
                    raise MeshwrightError(
                        f"the feeds give {dim} two sizes: {sizes[dim][0]} in {sizes[dim][1]} "
                        f"and {size} in {name}"
                    )
        self._check_conditions({**held, **shapes})
        return checked

    def _check_conditions(self, known: Mapping[str, Sequence[int] | None]) -> None:
        shapes: Shapes = {name: shape for name, shape in known.items() if shape is not None}
        for condition in self.conditions:
            if all(name in shapes for name, _ in condition.axes) and not condition.holds(shapes):
                sizes = (f"{n}.shape[{axis}] = {shapes[n][axis]}" for n, axis in condition.axes)
                raise MeshwrightError(
                    f"the feeds have {', '.join(sizes)}, but the model is right only where "
                    f"{condition.text}; export it again for these sizes"
                )

    def _check_names(self, feeds: Collection[str], held: Collection[str]) -> None:
        unknown = [name for name in feeds if name not in self.inputs]
        missing = [
            str(port)
            for name, port in self.inputs.items()
            if not (name in feeds or name in held or port.optional)
        ]
        faults = [f"the feeds lack {some(missing)}"] if missing else []
        if unknown:
            faults.append(f"the model has no input {some(unknown)}")
        if unknown and not missing:
            faults.append(f"its inputs are {some(list(self.inputs))}")
        if faults:
            raise MeshwrightError("; ".join(faults))


def _typed(port: Port, value: Any) -> Any:
    if port.dtype is None:
        return value
    array: Array = np.asarray(value)
    wanted = port.dtype.numpy
    if port.dtype is DType.STRING and array.dtype.kind in "OU":
        return array.astype(object)
    if array.dtype == np.dtype(f"V{wanted.itemsize}"):  # How .npz stores bf16 and narrower types.
        return array.view(wanted)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if array.dtype != wanted:
        raise MeshwrightError(
            f"the feed {port.name} is {array.dtype}, but the model takes {port}; "
            f"convert it to {wanted}"
        )
    return array
