"""Questions about a value: who makes it, who reads it, and what it is known to hold."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Final, cast

from xdsl.ir import OpResult, SSAValue

from ..base.dims import Dim, Shape
from ..base.dtypes import Array, DType
from ..base.errors import MeshwrightError
from ..base.weights import Weight
from ..base.weights.named import has_values
from .core_ops import ConstantOp, DimsOp
from .declined import Declined
from .op import Op
from .per_rank import depends_on_rank
from .types import shape_of

SMALL_CONSTANT_BYTES: Final = 1024
"""Constants up to this size may be read while compiling."""
_LIST_BYTES: Final = 64 * SMALL_CONSTANT_BYTES


def producer(value: SSAValue | None, *kinds: str) -> Op | None:
    """The op that defines `value`, if there is one and it is of one of `kinds` (if given)."""
    if isinstance(value, OpResult) and isinstance(op := value.op, Op):
        return op if not kinds or op.kind in kinds else None
    return None


def path_to(value: SSAValue, *kinds: str) -> list[Op]:
    """The unbroken run of ops of `kinds` that leads to `value` by first operands, in order."""
    path: list[Op] = []
    while (op := producer(value, *kinds)) is not None:
        path.append(op)
        value = op.operands[0]
    return path[::-1]


def origin_of(value: SSAValue, *kinds: str) -> SSAValue:
    """`value` as it was before the ops of `path_to`."""
    return path[0].operands[0] if (path := path_to(value, *kinds)) else value


def users(value: SSAValue) -> list[Op]:
    """Each op that reads `value`, once."""
    return list({cast("Op", use.operation): None for use in value.uses})


def weight_of(value: SSAValue | None) -> Weight | None:
    op = producer(value)
    return op.weight if isinstance(op, ConstantOp) else None


def known_weight(value: SSAValue) -> Weight:
    """The weight of a value that is known to be a constant."""
    return cast("ConstantOp", value.owner).weight


def array_of(value: SSAValue | None, limit: int = SMALL_CONSTANT_BYTES) -> Array | None:
    """The elements of a constant of at most `limit` bytes that is the same on every rank."""
    weight = weight_of(value)
    if weight is None or weight.nbytes > limit or depends_on_rank(weight):
        return None
    try:
        return weight.array()
    except MeshwrightError:
        # A dry run may lack the weights' file. It can do without values, but not without sizes.
        if weight.dtype.is_integer and has_values(weight):
            raise
        return None


def dims_of(value: SSAValue | None) -> tuple[Dim, ...] | None:
    """The elements of an integer scalar or vector that is constant or made of sizes."""
    op = producer(value)
    if isinstance(op, DimsOp):
        return op.values
    is_list = isinstance(op, ConstantOp) and _is_list_of_sizes(op.weight)
    array = array_of(value, _LIST_BYTES) if is_list else None
    return None if array is None else tuple(array.reshape(-1).tolist())


def ints_of(value: SSAValue | None) -> tuple[int, ...] | None:
    """As `dims_of`, if every element is static."""
    sizes = dims_of(value)
    if sizes is None or not all(isinstance(dim, int) for dim in sizes):
        return None
    return cast("tuple[int, ...]", sizes)


def _is_list_of_sizes(weight: Weight) -> bool:
    return weight.dtype in (DType.I64, DType.I32) and len(weight.shape) <= 1


def known_shape(value: SSAValue) -> Shape:
    """The shape of a value whose rank is needed."""
    if (shape := shape_of(value)) is None:
        raise Declined(f"needs the rank of {value.type}, which is unknown", producer(value))
    return shape


def known_dims(value: SSAValue) -> tuple[Dim, ...]:
    """The shape of a value whose every dim is needed."""
    shape = shape_of(value)
    if shape is None or None in shape:
        raise Declined(f"the shape of an operand is not known ({value.type})")
    return cast("tuple[Dim, ...]", shape)


def content_of(value: SSAValue) -> Hashable:
    """A key for all that `array_of` and `dims_of` can tell of a value; None if that is nothing."""
    op = value.owner
    if type(op) is ConstantOp:
        weight = op.weight
        limit = _LIST_BYTES if _is_list_of_sizes(weight) else SMALL_CONSTANT_BYTES
        return weight if weight.nbytes <= limit else None
    return op.values if type(op) is DimsOp else None


def form_of(op: Op) -> Hashable:
    """Equal for two ops of one graph that inference and the op table cannot tell apart."""
    return (
        type(op),
        tuple([value and (value.type, content_of(value)) for value in op.inputs]),
        *[result.type for result in op.results],
        *op.properties.items(),
        *op.attributes.items(),
    )
