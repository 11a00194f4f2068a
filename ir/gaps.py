"""Fills in the ranks and dims that a model leaves out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from xdsl.ir import OpResult

from ..base.dims import Shape
from ..base.errors import MeshwrightError
from ..base.wording import did_you_mean
from .graph import GraphOp, ReturnOp, walk
from .inference import infer
from .names import name_of
from .op import Op
from .query import users
from .types import TensorType, ValueType, tensor, type_of, value_type
from .validation import conflict
from .xdsl_internals import set_type

T = TypeVar("T", bound=ValueType | None)


def fill_gaps(result: OpResult, op: Op) -> None:
    """Give a result, and the outputs that it is, the rank and dims that inference proves."""
    stated = result.type
    if op.regions or not isinstance(stated, TensorType) or not op.has_inferred_types():
        return
    inferred = infer(op)[result.index]
    if not isinstance(inferred, TensorType) or inferred.shape is None or conflict(stated, inferred):
        return
    pairs = zip(stated.shape or [None] * len(inferred.shape), inferred.shape, strict=True)
    filled = tensor(stated.dtype or inferred.dtype, [b if a is None else a for a, b in pairs])
    set_type(result, filled)
    for end in users(result):
        if isinstance(end, ReturnOp):
            outputs = zip(end.operands, end.types, strict=True)
            end.set_attr("types", [filled if (v, t) == (result, stated) else t for v, t in outputs])


def infer_gaps(graph: GraphOp) -> None:
    for op in walk(graph.block):
        for result in op.results:
            if (kind := type_of(result)).has_gaps and not kind.sharding:
                fill_gaps(result, op)


def with_shapes(inputs: Mapping[str, T], shapes: Mapping[str, Shape]) -> dict[str, T | TensorType]:
    """The types of a model's inputs, completed by the shapes that the user gives."""
    completed: dict[str, T | TensorType] = dict(inputs)
    for name, shape in shapes.items():
        if not isinstance(kind := inputs.get(name), TensorType):
            hint = did_you_mean(name, inputs)
            raise MeshwrightError(f'a shape is given for "{name}", which is no tensor input{hint}')
        given = completed[name] = tensor(kind.dtype, shape)
        stated = shape if kind.shape is None else kind.shape
        pairs = zip(stated, shape, strict=False)
        if len(stated) != len(shape) or any(a is not None and a != b for a, b in pairs):
            raise MeshwrightError(
                f'"{name}" is {kind}, so it cannot be {given}; '
                "input shapes only fill in what the model leaves out"
            )
    return completed


def set_input_shapes(graph: GraphOp, shapes: Mapping[str, Shape]) -> None:
    inputs = {name_of(value) or "": value for value in graph.block.args}
    types = with_shapes({name: value_type(value) for name, value in inputs.items()}, shapes)
    for name in shapes:
        set_type(inputs[name], types[name])
    infer_gaps(graph)


def missing_shapes(graph: GraphOp) -> str | None:
    """The end of a message about a failure that inputs of unknown rank may have caused."""
    inputs = (value for value in graph.block.args if isinstance(value.type, TensorType))
    names = [name_of(value) or "?" for value in inputs if type_of(value).shape is None]
    if not names:
        return None
    return (
        f"the model gives no shape for {', '.join(names)}; "
        f"state it, as in --input-shapes '{names[0]}:[B,S,64]'"
    )
