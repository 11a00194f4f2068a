"""How Meshwright's own ops are defined: in xDSL's IRDL, with attributes as plain values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar, cast, overload

from xdsl.ir import OpTraits
from xdsl.irdl import (
    AttributeDef,
    IRDLOperation,
    OptionalDef,
    VariadicDef,
    attr_def,
    irdl_op_definition,
    opt_attr_def,
)

from .attributes import ValueAttr, freeze
from .op import Op
from .signature import AttributeSpec, Kind, Parameter, Signature
from .validation import CheckedOp

T = TypeVar("T")
OpT = TypeVar("OpT", bound="DialectOp")


class DialectOp(CheckedOp, IRDLOperation):
    """An op defined in IRDL. Its docstring gives a summary, an example and the constraints."""

    @classmethod
    def describe(cls) -> Signature:
        definition = cls.get_irdl_definition()
        attributes = {name: _spec(each) for name, each in sorted(definition.attributes.items())}
        return Signature(
            _parameters(definition.operands), _parameters(definition.results), attributes
        )


def op_definition(cls: type[OpT]) -> type[OpT]:
    """xDSL's `irdl_op_definition`, after which `op.axis` is an int and not an `Attribute`."""
    definition = irdl_op_definition(cls).get_irdl_definition()
    cls.kind = cls.spelling().removeprefix("onnx.")
    # xDSL lets a class share its parent's set of traits, and `attach` must reach one class only.
    cls.traits = definition.traits = OpTraits(definition.traits.gen_traits)
    for field, (name, container) in definition.accessor_names.items():
        if container == "attribute":
            setattr(cls, field, _accessor(name, _spec(definition.attributes[name])))
    return cls


def required(kind: Kind[T], *, name: str | None = None) -> T:
    """Declare an attribute. `name` is for one that cannot be called as its field is."""
    return cast("T", attr_def(kind, attr_name=name))


@overload
def optional(kind: Kind[T], *, name: str | None = None) -> T | None: ...
@overload
def optional(kind: Kind[T], default: T, *, name: str | None = None) -> T: ...
def optional(kind: Kind[T], default: T | None = None, *, name: str | None = None) -> T | None:
    """Declare an attribute that may be left out."""
    value = None if default is None else ValueAttr(freeze(default))
    return cast("T | None", opt_attr_def(kind, value, attr_name=name))


def _parameters(definitions: Sequence[tuple[str, object]]) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(name, optional=True)
        if isinstance(each, OptionalDef)
        else Parameter(name, variadic=isinstance(each, VariadicDef))
        for name, each in definitions
    )


def _spec(definition: AttributeDef) -> AttributeSpec:
    default = cast("ValueAttr | None", definition.default_value)
    is_required = not isinstance(definition, OptionalDef)
    return AttributeSpec(
        cast("Kind[Any]", definition.constr), default and default.data, is_required
    )


def _accessor(name: str, spec: AttributeSpec) -> property:
    def get(op: Op) -> Any:
        stored = op.attributes.get(name)
        value = stored.data if type(stored) is ValueAttr else spec.default
        return None if value is None else spec.kind.read(value)

    def put(op: Op, value: Any) -> None:
        op.set_attr(name, None if freeze(value) == spec.default else value)

    return property(get, put)
