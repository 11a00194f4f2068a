"""The argument types of the regions of Loop, Scan and other ops."""

from __future__ import annotations

from collections.abc import Sequence

from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from ...dialects.tensor.factors.control import either
from ...ir.types import UNKNOWN, TensorType, ValueType, container, map_dims, tensor, value_type
from .source import Body
from .upgrade import PendingOp


def without_sizes(kind: ValueType | None) -> ValueType:
    """A region's declared sizes are often those of one traced iteration."""
    if kind is None:
        return UNKNOWN
    if not isinstance(kind, TensorType):
        return container(kind.data.kind, *map(without_sizes, kind.data.elements))
    return map_dims(kind, lambda _: None)


def argument_types(call: PendingOp, body: Body) -> list[ValueType]:
    """The types of the arguments the first time that the region runs."""
    declared = list(body.inputs.values())
    given = [UNKNOWN if value is None else value_type(value) for value in call.inputs]
    if call.kind == "Loop":
        # The counter and the condition are scalars, or vectors of one element where so declared.
        ranks = [len(t.shape) if isinstance(t, TensorType) and t.shape else 0 for t in declared[:2]]
        pairs = zip((DType.I64, DType.BOOL), ranks, strict=False)
        given = [*(tensor(dtype, [1] * rank) for dtype, rank in pairs), *given[2:]]
    elif call.kind == "Scan":
        count = _scanned(call)
        axes = call.listed("scan_input_axes", int) or [0] * count
        given[-count:] = map(_one_step, given[-count:], axes)
    else:
        return [without_sizes(kind) for kind in declared]
    if len(given) != len(declared):
        raise MeshwrightError(f"{call.kind}: its body has {len(declared)} inputs, not {len(given)}")
    return [without_sizes(d) if g == UNKNOWN else g for g, d in zip(given, declared, strict=True)]


def _scanned(call: PendingOp) -> int:
    count = call.attributes.get("num_scan_inputs")
    if not isinstance(count, int) or not 0 < count <= len(call.inputs):
        raise MeshwrightError("Scan: num_scan_inputs does not fit the operands")
    return count


def _one_step(kind: ValueType, axis: int) -> ValueType:
    if not isinstance(kind, TensorType) or kind.shape is None:
        return kind
    if not -len(kind.shape) <= axis < len(kind.shape):
        raise MeshwrightError(f"Scan: axis {axis} is out of range for {kind}")
    shape = list(kind.shape)
    del shape[axis]
    return tensor(kind.dtype, shape)


def widened(
    call: PendingOp, arguments: Sequence[ValueType], returned: Sequence[ValueType]
) -> list[ValueType]:
    """Argument types that also hold for the values that one iteration hands to the next."""
    if call.kind == "Loop":
        first, carried = 2, returned[1 : len(arguments) - 1]
    else:
        states = len(arguments) - _scanned(call) if call.kind == "Scan" else 0
        first, carried = 0, returned[:states]
    types = list(arguments)
    for index, kind in enumerate(carried, first):
        types[index] = loosen(types[index], kind)
    return types


def loosen(argument: ValueType, other: ValueType) -> ValueType:
    """An optional argument may be handed a plain value, and stays optional."""
    if isinstance(argument, TensorType):
        return either(argument, other) if isinstance(other, TensorType) else argument
    if isinstance(other, TensorType) or argument.data.kind != other.data.kind:
        return without_sizes(argument)
    return either(argument, other)
