"""What operands, results and attributes an op takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Final, Generic, TypeVar, cast

from msgspec import convert
from xdsl.ir import Attribute
from xdsl.irdl import AttrConstraint, VerificationContext
from xdsl.utils.exceptions import VerifyException

from ..base.dims import Dim, Expr, PerRank
from ..base.dtypes import DType
from ..base.weights import Weight
from .attributes import ValueAttr
from .types import ValueType

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Parameter:
    """An operand or result. Parameters with one `variable` have one element type."""

    name: str
    optional: bool = False
    variadic: bool = False
    variable: str | None = None
    dtypes: frozenset[DType] | None = None


@dataclass(frozen=True)
class Kind(AttrConstraint[ValueAttr], Generic[T]):
    """The values that an attribute may hold, which Python sees as `T`."""

    name: str
    """ONNX's name for the attribute type in lower case, where it has one."""
    accepts: Callable[[Any], bool]
    read: Callable[[Any], T] = lambda value: value
    expected: str = ""
    """What a message says that the value must be, if the name is not enough."""

    @staticmethod
    def of(model: type[U], expected: str) -> Kind[U]:
        """The values that msgspec can read as `model`."""

        @lru_cache(maxsize=8)
        def converted(value: Any, _identity: int) -> U:
            return convert(value, model)

        def read(value: Any) -> U:
            return converted(value, id(value))  # Equal mappings may differ in order.

        def accepts(value: Any) -> bool:
            try:
                read(value)
            except ValueError:
                return False
            return True

        return Kind("any", accepts, read, expected)

    def listed(self) -> Kind[tuple[T, ...]]:
        def accepts(value: Any) -> bool:
            return type(value) is tuple and all(map(self.accepts, cast("list[Any]", value)))

        return Kind(f"{self.name}s", accepts)

    def __str__(self) -> str:
        return self.expected or f"of type {self.name}"

    def verify(self, attr: Attribute, constraint_context: VerificationContext) -> None:
        if not isinstance(attr, ValueAttr) or not self.accepts(attr.data):
            raise VerifyException(f"{attr} must be {self}")

    def mapping_type_vars(self, type_var_mapping: object) -> Kind[T]:
        return self


ANY: Final = Kind[Any]("any", lambda _: True)
INT: Final = Kind[int]("int", lambda value: isinstance(value, int | PerRank))
DIM: Final = Kind[Dim]("dim", lambda value: isinstance(value, int | Expr))
FLOAT: Final = Kind[float]("float", lambda value: isinstance(value, float | int))
STRING: Final = Kind[str]("string", lambda value: isinstance(value, str))
TENSOR: Final = Kind[Weight]("tensor", lambda value: isinstance(value, Weight))
TYPE: Final = Kind[ValueType]("type_proto", lambda value: isinstance(value, ValueType))
INTS, DIMS, STRINGS = INT.listed(), DIM.listed(), STRING.listed()


@dataclass(frozen=True)
class AttributeSpec:
    kind: Kind[Any] = ANY
    default: Any = None
    required: bool = False


@dataclass(frozen=True)
class Signature:
    operands: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    attributes: Mapping[str, AttributeSpec] = field(default_factory=dict[str, AttributeSpec])
    open: bool = False
    """Whether attributes other than those listed are allowed."""


def parameter_at(parameters: Sequence[Parameter], index: int) -> Parameter | None:
    if index < len(parameters):
        return parameters[index]
    return parameters[-1] if parameters and parameters[-1].variadic else None
