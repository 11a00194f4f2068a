"""The base class of all ops."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Final, Self, TypeVar

from xdsl.ir import Operation, OpTraits, Region, SSAValue
from xdsl.parser import Parser
from xdsl.traits import OpTrait

from ..base.dtypes import DType
from ..base.errors import MeshwrightError, Place
from .attributes import ValueAttr, freeze
from .locations import node_of, position_of, with_node
from .names import name_of
from .signature import Signature
from .types import ValueType

_DTYPE_ATTRIBUTES: Final = frozenset({"to", "dtype", "output_dtype"})

T = TypeVar("T", bound=OpTrait)
OpT = TypeVar("OpT", bound="Op")


@dataclass(frozen=True)
class OperandNames(OpTrait):
    """The names of a custom op's operands, in order, since it has no schema to give them."""

    names: str


class _OpClass(ABCMeta):
    """Ops have no virtual subclasses, so `isinstance`, which passes ask of each op, stays in C."""

    __instancecheck__ = type.__instancecheck__


class Op(Operation, metaclass=_OpClass):
    """An op of any dialect.

    An omitted optional operand is None in `inputs` and takes no place in xDSL's `operands`. An
    omitted result has the type `none`. `properties` hold structure, `attributes` the op's own.
    """

    traits = OpTraits(lambda: ())

    if TYPE_CHECKING:  # IRDL allows no such field, so it is set once a class is defined.
        kind: ClassVar[str]
        """The op's name in rules and messages: `MatMul`, `quant.dequantize`, `trt::Plugin`."""

    # xDSL's own go by identity too, but are written in Python, and ops are the keys of most maps.
    __eq__ = object.__eq__  # pyright: ignore[reportAssignmentType]
    __hash__ = object.__hash__

    @classmethod
    def describe(cls) -> Signature:
        """Build the signature. It runs once, when the op is first used."""
        raise NotImplementedError

    @classmethod
    @cache
    def signature(cls) -> Signature:
        return cls.describe()

    @classmethod
    def spelling(cls) -> str:
        """The op's name in the text. MLIR owns `tensor` and `quant`, so ours register as `mw_`."""
        return cls.name.removeprefix("mw_")

    @classmethod
    def get_trait(cls, trait: type[T] | T) -> T | None:
        """As xDSL's, but remembered: passes ask this of every op."""
        return _find_trait(cls.traits.traits, trait)

    @classmethod
    def has_trait(cls, trait: type[OpTrait] | OpTrait, **_: bool) -> bool:
        return _find_trait(cls.traits.traits, trait) is not None

    @classmethod
    def make(
        cls,
        inputs: Sequence[SSAValue | None],
        types: Sequence[ValueType],
        attributes: Mapping[str, Any] | None = None,
        regions: Mapping[str, Region] | None = None,
    ) -> Self:
        """A new op that is in no block. Attributes that are None are left out."""
        op = cls.create(result_types=types, regions=list(regions.values()) if regions else ())
        op.set_inputs(inputs)
        for key, value in attributes.items() if attributes else ():
            op.set_attr(key, value)
        if regions:
            op.properties["regions"] = ValueAttr(tuple(regions))
        return op

    @property
    def inputs(self) -> list[SSAValue | None]:
        values: list[SSAValue | None] = list(self._operands)
        if "absent" in self.properties:
            for index in self.prop("absent"):
                values.insert(index, None)
        return values

    @classmethod
    @cache
    def position_of(cls, operand: int | str) -> int:
        """Where an operand is in `inputs`. Its name is the signature's, or from `OperandNames`."""
        if isinstance(operand, int):
            return operand
        if (trait := cls.get_trait(OperandNames)) is not None:
            return trait.names.split().index(operand)
        return [parameter.name for parameter in cls.signature().operands].index(operand)

    def input(self, operand: int | str) -> SSAValue | None:
        values, index = self.inputs, self.position_of(operand)
        return values[index] if index < len(values) else None

    def reads(self) -> list[SSAValue]:
        """The operands of the op and of the ops in its regions."""
        if not self.regions:
            return list(self._operands)
        nested = (inner for region in self.regions for inner in region.walk())
        return [value for op in (self, *nested) for value in op.operands]

    def set_inputs(self, inputs: Sequence[SSAValue | None]) -> None:
        present = [value for value in inputs if value is not None]
        self.operands = present
        self.properties.pop("absent", None)
        if len(present) != len(inputs):
            end = max((i for i, value in enumerate(inputs) if value is not None), default=0)
            if absent := tuple(i for i in range(end) if inputs[i] is None):
                self.properties["absent"] = ValueAttr(absent)

    def set_input(self, index: int, value: SSAValue | None) -> None:
        self.set_inputs([value if i == index else old for i, old in enumerate(self.inputs)])

    def prop(self, name: str, default: Any = None) -> Any:
        stored = self.properties.get(name)
        return stored.data if type(stored) is ValueAttr else default

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute's value, else the signature's default for it, else `default`."""
        stored = self.attributes.get(name)
        if type(stored) is ValueAttr:
            return stored.data
        spec = self.signature().attributes.get(name)
        return default if spec is None or spec.default is None else spec.default

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that are written out, without defaults."""
        return {k: v.data for k, v in self.attributes.items() if isinstance(v, ValueAttr)}

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute, or with None remove it."""
        if value is None:
            self.attributes.pop(name, None)
            return
        if name in _DTYPE_ATTRIBUTES and type(value) is int and 0 <= value < len(DType):
            value = DType(value) if name in self.signature().attributes else value
        self.attributes[name] = ValueAttr(freeze(value))

    @property
    def named_regions(self) -> dict[str, Region]:
        return dict(zip(self.prop("regions", ()), self.regions, strict=False))

    @property
    def node_name(self) -> str | None:
        """The name of the source model's node that this op comes from."""
        return node_of(self.location)

    @node_name.setter
    def node_name(self, name: str) -> None:
        self.location = with_node(self.location, name)

    @property
    def label(self) -> str:
        """What to call the op in a message."""
        return self.node_name or next(map(name_of, self.results), None) or self.kind

    @property
    def place(self) -> Place:
        if (at := position_of(self.location)) is not None:
            return Place(at.filename.data, at.line.data, at.column.data, self.label)
        return Place(node=self.label)

    def error(self, message: str) -> MeshwrightError:
        return MeshwrightError(f"{self.kind}: {message}", self.place)

    def check(self) -> None:
        """Raise `self.error` for a fault that the signature and the op table do not catch."""

    def fallback_types(self) -> list[ValueType] | None:
        """Result types for when there is no factor map; None leaves them to the signature."""
        return []

    def has_inferred_types(self) -> bool:
        """Whether the result types must agree with what inference gives."""
        return True

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return parser.parse_op_of(cls) if isinstance(parser, OpParser) else super().parse(parser)


class OpParser(Parser):
    """A parser that knows the usual form of our ops. xDSL's own reads their generic form."""

    def parse_op_of(self, cls: type[OpT]) -> OpT:
        raise NotImplementedError


@cache
def _find_trait(traits: frozenset[OpTrait], wanted: type[OpTrait] | OpTrait) -> Any:
    if isinstance(wanted, type):
        return next((trait for trait in traits if isinstance(trait, wanted)), None)
    return wanted if wanted in traits else None
