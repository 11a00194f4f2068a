"""The types of values, and their text."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Final, NamedTuple, TypeAlias

from xdsl.ir import Data, SSAValue, TypeAttribute
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from ..base.dims import Dim, Shape, product
from ..base.dtypes import DTYPE_NAMES, DType
from .sharding import Sharding, format_sharding, read_sharding
from .tokens import Tokens

CONTAINERS: Final = ("seq", "optional", "sparse", "map", "remote", "none")


class TensorInfo(NamedTuple):
    dtype: DType
    shape: Shape | None
    sharding: Sharding | None


@dataclass(frozen=True, repr=False)
class TensorType(Data[TensorInfo], TypeAttribute):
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

    @cached_property
    def has_gaps(self) -> bool:
        """Whether the rank or a dim is unknown."""
        return self.shape is None or None in self.shape

    @cached_property
    def size(self) -> Dim | None:
        """The number of elements."""
        return None if self.shape is None else product(self.shape)

    def __repr__(self) -> str:
        return format_type(self)

    __str__ = __repr__

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> TensorInfo:
        with parser.in_angle_brackets():
            return _read_tensor(Tokens(parser)).data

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
        return format_type(self)

    __str__ = __repr__

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> ContainerInfo:
        with parser.in_angle_brackets():
            return _read_container(Tokens(parser)).data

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


def map_dims(kind: ValueType, function: Callable[[Dim | None], Dim | None]) -> ValueType:
    """`kind` with `function` applied to each dim that it states."""
    if not isinstance(kind, TensorType) or kind.shape is None:
        return kind
    return tensor(kind.dtype, map(function, kind.shape), kind.sharding)


def container(kind: str, *elements: ValueType) -> ContainerType:
    return ContainerType(ContainerInfo(kind, elements))


UNKNOWN: Final = tensor(DType.UNKNOWN, None)
NONE: Final = container("none")


def value_type(value: SSAValue) -> ValueType:
    kind = value.type
    return kind if isinstance(kind, TensorType | ContainerType) else UNKNOWN


def type_of(value: SSAValue) -> TensorType:
    """A value's tensor type; `UNKNOWN` for sequences and other containers."""
    kind = value.type
    return kind if type(kind) is TensorType else UNKNOWN


def shape_of(value: SSAValue) -> Shape | None:
    kind = value.type
    return kind.data.shape if type(kind) is TensorType else None


def dtype_of(value: SSAValue) -> DType:
    return type_of(value).data.dtype


def stated_dims(value: SSAValue) -> Shape:
    """The dims that a type states: none if the rank is unknown. Never count or index these."""
    return shape_of(value) or ()


@lru_cache(maxsize=1 << 12)
def format_type(kind: ValueType) -> str:
    if isinstance(kind, ContainerType):
        name, elements = kind.data
        return f"{name}<{', '.join(map(format_type, elements))}>" if elements else name
    dims = (
        "*" if kind.shape is None else ", ".join("?" if d is None else str(d) for d in kind.shape)
    )
    return f"{kind.dtype}[{dims}]" + (f" {format_sharding(kind.sharding)}" if kind.sharding else "")


def read_type(tokens: Tokens) -> ValueType:
    return _read_container(tokens) if tokens.token.text in CONTAINERS else _read_tensor(tokens)


def _read_container(tokens: Tokens) -> ContainerType:
    token = tokens.advance()
    elements = [] if token.text == "none" else tokens.sequence("<>", partial(read_type, tokens))
    if token.text not in CONTAINERS or len(elements) != {"none": 0, "map": 2}.get(token.text, 1):
        tokens.fail("expected seq<T>, optional<T>, sparse<T>, map<K, T> or none", token)
    return container(token.text, *elements)


def _read_tensor(tokens: Tokens) -> TensorType:
    if tokens.token.text not in DTYPE_NAMES:
        tokens.fail("expected a type, such as f32[B, 128]")
    dtype = DTYPE_NAMES[tokens.advance().text]
    shape: list[Dim | None] | None = None
    if tokens.token.text == "[" and tokens.following() == "*":
        for text in "[*]":
            tokens.expect(text)
    else:
        shape = tokens.sequence("[]", partial(_read_dim, tokens))
    return tensor(dtype, shape, read_sharding(tokens) if tokens.token.text == "shard" else None)


def _read_dim(tokens: Tokens) -> Dim | None:
    token = tokens.token
    if token.text == "?" and not tokens.following().isdigit():
        tokens.advance()
        return None
    dim = tokens.dim()
    if isinstance(dim, int) and not 0 <= dim < 1 << 63:
        tokens.fail(f"{dim} cannot be a size", token)
    return dim
