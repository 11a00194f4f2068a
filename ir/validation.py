"""Checks one op against its signature, its own constraints and its inferred types."""

from __future__ import annotations

from typing import Final

from xdsl.ir import SSAValue
from xdsl.utils.exceptions import VerifyException

from ..base.dims import Dim, Polynomial, differ
from ..base.dtypes import DType
from ..base.errors import MeshwrightError
from .attributes import ValueAttr
from .factors import factors_of
from .inference import infer
from .notes import NotesAttr
from .op import Op
from .signature import INTS, STRING, STRINGS, Parameter, parameter_at
from .types import NONE, TensorType, ValueType, stated_dims, type_of, value_type

_PROPERTIES: Final = {"absent": INTS, "regions": STRINGS, "kind": STRING}


class CheckedOp(Op):
    """An op that xDSL's `verify` checks as our verifier does."""

    def verify_(self) -> None:
        try:
            check_properties(self)
            verify_op(self)
        except MeshwrightError as error:
            raise VerifyException(error.message) from None


def verify_op(op: Op) -> None:
    _check_signature(op)
    op.check()
    if op.has_inferred_types():
        for result, inferred in zip(op.results, infer(op), strict=True):
            if conflict(value_type(result), inferred):
                raise op.error(f"the result is declared {result.type}, but its type is {inferred}")


def check_named_sizes(op: Op, inputs: frozenset[str]) -> None:
    """Check that the results are not declared with other input sizes than the op gives them.

    Such sizes may be equal on some feeds, so `conflict` allows them, as rewrites need.
    """
    if op.regions or not op.has_inferred_types():
        return

    def is_plain(dim: Dim | None) -> bool:
        if not isinstance(dim, Polynomial):
            return isinstance(dim, int)
        return all(not a.args and a.name in inputs for atoms in dim.terms for a in atoms)

    for result, inferred in zip(op.results, infer(op), strict=True):
        shape = inferred.shape if isinstance(inferred, TensorType) else None
        for axis, (stated, dim) in enumerate(zip(stated_dims(result), shape or (), strict=False)):
            is_other = stated != dim and is_plain(stated) and is_plain(dim)
            if is_other and stated not in _tied_sizes(op, result.index, axis):
                raise op.error(f"the result is declared {result.type}, but its type is {inferred}")


def _tied_sizes(op: Op, index: int, axis: int) -> list[Dim | None]:
    """The operands' dims that must equal a dim of a result for the op to run."""
    factors = factors_of(op)
    layout = factors.results[index] if factors and index < len(factors.results) else None
    if factors is None or layout is None:
        several = op.operands if len(op.operands) > 1 else ()
        return [dim for value in several for dim in stated_dims(value)]
    return [
        dim
        for value, axes in zip(op.inputs, factors.operands, strict=False)
        if value is not None
        for dim, each in zip(stated_dims(value), axes or (), strict=False)
        if each == layout[axis]
    ]


def check_properties(op: Op) -> None:
    """Only the generic form can get these wrong."""
    for name in op.properties:
        if name not in _PROPERTIES or not _PROPERTIES[name].accepts(op.prop(name)):
            raise op.error(f'invalid property "{name}"')


def conflict(a: ValueType, b: ValueType) -> bool:
    """Whether no value can have both types."""
    if a is b or not (isinstance(a, TensorType) and isinstance(b, TensorType)):
        return False
    if a.dtype != b.dtype and DType.UNKNOWN not in (a.dtype, b.dtype):
        return True
    if a.shape is None or b.shape is None or a.shape == b.shape:
        return False
    return len(a.shape) != len(b.shape) or any(map(differ, a.shape, b.shape))


def _check_signature(op: Op) -> None:
    signature = op.signature()
    bound: dict[str, DType] = {}
    results = [None if result.type == NONE else result for result in op.results]
    _check_values(op, "operand", signature.operands, op.inputs, bound)
    _check_values(op, "result", signature.results, list(results), bound)
    for name, value in op.attributes.items():
        if type(value) is NotesAttr:  # Only in xDSL's own tools.
            continue
        spec = signature.attributes.get(name)
        if spec is None and not signature.open:
            known = ", ".join(signature.attributes) or "none"
            raise op.error(f'no attribute "{name}" (it has: {known})')
        if not isinstance(value, ValueAttr):
            raise op.error(f'attribute "{name}" must be written #onnx.value<...>')
        if spec is not None and not spec.kind.accepts(value.data):
            raise op.error(f'attribute "{name}" must be {spec.kind}')
    for name, spec in signature.attributes.items():
        if spec.required and name not in op.attributes and name not in op.named_regions:
            raise op.error(f'attribute "{name}" is required')


def _check_values(
    op: Op,
    noun: str,
    parameters: tuple[Parameter, ...],
    values: list[SSAValue | None],
    bound: dict[str, DType],
) -> None:
    for index in range(max(len(values), len(parameters))):
        parameter = parameter_at(parameters, index)
        if parameter is None:
            raise op.error(f"has {len(values)} {noun}s, but takes at most {len(parameters)}")
        value = values[index] if index < len(values) else None
        if value is None:
            if not parameter.optional and not parameter.variadic:
                raise op.error(f"{noun} {parameter.name} is required")
            continue
        dtype, _, sharding = type_of(value).data
        if sharding and noun == "result":
            shape = stated_dims(value)
            if any(axis >= len(shape) or differ(c.size, shape[axis]) for axis, c in sharding.cuts):
                raise op.error(f"the sharding of {value.type} does not fit its shape")
        if dtype is DType.UNKNOWN:
            continue
        if parameter.dtypes is not None and dtype not in parameter.dtypes:
            raise op.error(f"{noun} {parameter.name} cannot have element type {dtype}")
        if parameter.variable and (first := bound.setdefault(parameter.variable, dtype)) != dtype:
            raise op.error(f"{noun} {parameter.name} has element type {dtype}, expected {first}")
