"""The types of values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Final, NamedTuple, TypeAlias

from xdsl.ir import Data, SSAValue, TypeAttribute

from ..base.dims import Dim, Shape, product
from ..base.dtypes import DType
from ..base.nominal import Nominal
from .sharding import Sharding

if TYPE_CHECKING:
    from xdsl.parser import AttrParser
    from xdsl.printer import Printer


class TensorInfo(NamedTuple):
    dtype: DType
    shape: Shape | None
    sharding: Sharding | None


@dataclass(frozen=True, repr=False)
class TensorType(Data[TensorInfo], TypeAttribute, metaclass=Nominal):
    """`f32[B, S + P, 128]`. The shape is None, written `[*]`, where even the rank is unknown.

    Between propagation and localisation a type also has a sharding, and its shape is global.
    """

    name = "onnx.tensor"

    @cached_property
    def _hash(self) -> int:
        return hash(self.data)

    def __hash__(self) -> int:
        return self._hash

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def shape(self) -> Shape | None:
        return self.data.shape

    @property
    def sharding(self) -> Sharding | None:
        return self.data.sharding

    @property
    def size(self) -> Dim | None:
        """The number of elements."""
        return None if self.shape is None else product(self.shape)

    def __repr__(self) -> str:
        from .text.literals import format_type

        return format_type(self)

    __str__ = __repr__

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> TensorInfo:
        from .text.grammar import Grammar

        with parser.in_angle_brackets():
            return Grammar(parser).tensor_type().data

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self}>")


class ContainerInfo(NamedTuple):
    kind: str
    elements: tuple[ValueType, ...]


@dataclass(frozen=True, repr=False)
class ContainerType(Data[ContainerInfo], TypeAttribute):
    """`seq<T>`, `optional<T>`, `sparse<T>`, `map<K, T>`, or `none` for an omitted result."""

    name = "onnx.container"

    def __repr__(self) -> str:
        from .text.literals import format_type

        return format_type(self)

    __str__ = __repr__

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> ContainerInfo:
        from .text.grammar import Grammar

        with parser.in_angle_brackets():
            return Grammar(parser).container_type().data

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self}>")


ValueType: TypeAlias = TensorType | ContainerType


def tensor(
    dtype: DType, shape: Iterable[Dim | None] | None, sharding: Sharding | None = None
) -> TensorType:
    return _shared_tensor(dtype, None if shape is None else tuple(shape), sharding)


@lru_cache(maxsize=1 << 14, typed=True)
def _shared_tensor(dtype: DType, shape: Shape | None, sharding: Sharding | None) -> TensorType:
    """A model has few distinct types. Sharing them makes most comparisons a test of identity."""
    return TensorType(TensorInfo(dtype, shape, sharding))


def container(kind: str, *elements: ValueType) -> ContainerType:
    return ContainerType(ContainerInfo(kind, elements))


UNKNOWN: Final = tensor(DType.UNKNOWN, None)
NONE: Final = container("none")


def value_type(value: SSAValue) -> ValueType:
    found = value.type
    return found if isinstance(found, TensorType | ContainerType) else UNKNOWN


def type_of(value: SSAValue) -> TensorType:
    """A value's tensor type; `UNKNOWN` for sequences and other containers."""
    found = value.type
    return found if type(found) is TensorType else UNKNOWN


def shape_of(value: SSAValue) -> Shape | None:
    found = value.type
    return found.data.shape if type(found) is TensorType else None


def dtype_of(value: SSAValue) -> DType:
    return type_of(value).data.dtype


def set_type(value: SSAValue, new: ValueType) -> None:
    """Retype in place. xDSL's own way replaces the value, which would orphan maps keyed by it."""
    value._type = new  # pyright: ignore[reportPrivateUsage]
