"""Reads dims, types, shardings, weights and attribute values from xDSL's tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, Final, NoReturn, TypeVar, cast

import numpy as np
from xdsl.parser import AttrParser
from xdsl.utils.mlir_lexer import MLIRToken, MLIRTokenKind, StringLiteral

from ...base import dims
from ...base.dims import Dim
from ...base.dtypes import DTYPE_NAMES, DType
from ...base.errors import MeshwrightError
from ...base.weights import Dense, Leaf, Weight, find_weight_kind
from ..sharding import Cut, Sharding
from ..types import ContainerType, TensorType, ValueType, container, tensor
from ..values import freeze
from .literals import CONTAINERS

T = TypeVar("T")

MAX_NESTING: Final = 48
_STRINGS: Final = (MLIRTokenKind.STRING_LIT, MLIRTokenKind.BYTES_LIT)
_FIELD_TYPES: Final[dict[str, type | tuple[type, ...]]] = {
    "int": int,
    "int | float": (int, float),
    "str": str,
    "Path": str,
    "DType": DType,
    "Weight": Weight,
}


class Grammar:
    """Recursive descent over the parser's current position."""

    def __init__(self, parser: AttrParser) -> None:
        self.parser = parser
        self._depth = 0

    @property
    def token(self) -> MLIRToken:
        return self.parser._current_token  # pyright: ignore[reportPrivateUsage]

    def advance(self) -> MLIRToken:
        return self.parser._consume_token()  # pyright: ignore[reportPrivateUsage]

    def fail(self, message: str, token: MLIRToken | None = None) -> NoReturn:
        self.parser.raise_error(message, (token or self.token).span)

    def accept(self, text: str) -> bool:
        if self.token.text != text:
            return False
        self.advance()
        return True

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.fail(f"expected '{text}'")

    def following(self) -> str:
        """The character directly after the current token."""
        span = self.token.span
        return span.input.content[span.end : span.end + 1]

    @contextmanager
    def nested(self) -> Generator[None]:
        self._depth += 1
        if self._depth > MAX_NESTING:
            self.fail(f"nested more than {MAX_NESTING} deep")
        yield
        self._depth -= 1

    def sequence(self, brackets: str, item: Callable[[], T]) -> list[T]:
        self.expect(brackets[0])
        items: list[T] = []
        with self.nested():
            while not self.accept(brackets[1]):
                if items and not self.accept(","):
                    self.fail(f"expected ',' or '{brackets[1]}'")
                items.append(item())
        return items

    def string(self) -> str:
        if self.token.kind not in _STRINGS:
            self.fail("expected a string")
        return unquote(self.advance())

    def key(self) -> str:
        return self.advance().text if self.token.kind is MLIRTokenKind.BARE_IDENT else self.string()

    def integer(self) -> int:
        if self.token.kind is not MLIRTokenKind.INTEGER_LIT or len(self.token.text) > 40:
            self.fail("expected an integer")
        return MLIRTokenKind.INTEGER_LIT.get_int_value(self.advance().span)

    def dim(self, sign: int = 1) -> Dim:
        total = sign * self._term()
        while self.token.text in ("+", "-"):
            total = total + self._term() if self.advance().text == "+" else total - self._term()
        return total

    def _term(self) -> Dim:
        total = self._factor()
        while self.accept("*"):
            total = total * self._factor()
            if len(str(total)) > 1 << 16:
                self.fail("this size is too complicated")
        return total

    def _factor(self) -> Dim:
        token = self.token
        if token.kind is MLIRTokenKind.INTEGER_LIT:
            return self.integer()
        if token.kind in _STRINGS:
            return dims.symbol(unquote(self.advance()))
        if self.accept("?"):
            return dims.symbol(f"?{self.integer()}")
        if self.accept("-"):
            with self.nested():
                return -self._factor()
        if token.text == "(":
            return self._arguments(token, 1)[0]
        if token.kind is not MLIRTokenKind.BARE_IDENT:
            self.fail("expected a size, such as 128, B or S + 1")
        following = self.following()
        name = self.advance().text
        if following == "[":
            values = self.sequence("[]", self.dim)
            return dims.per_rank(name, values) if values else self.fail("expected sizes", token)
        if following != "(":
            return dims.symbol(name)
        if name not in dims.FUNCTIONS:
            self.fail(f"unknown function '{name}'", token)
        a, b = self._arguments(token, 2)
        if b == 0 and name.endswith("div"):
            self.fail("division by zero", token)
        return dims.FUNCTIONS[name](a, b)

    def _arguments(self, token: MLIRToken, count: int) -> list[Dim]:
        found = self.sequence("()", self.dim)
        return found if len(found) == count else self.fail(f"expected {count} sizes", token)

    def _shape_dim(self) -> Dim | None:
        token = self.token
        if token.text == "?" and not self.following().isdigit():
            self.advance()
            return None
        dim = self.dim()
        if isinstance(dim, int) and not 0 <= dim < 1 << 63:
            self.fail(f"{dim} cannot be a size", token)
        return dim

    def value_type(self) -> ValueType:
        return self.container_type() if self.token.text in CONTAINERS else self.tensor_type()

    def container_type(self) -> ContainerType:
        token = self.advance()
        elements = [] if token.text == "none" else self.sequence("<>", self.value_type)
        if token.text not in CONTAINERS or len(elements) != {"none": 0, "map": 2}.get(
            token.text, 1
        ):
            self.fail("expected seq<T>, optional<T>, sparse<T>, map<K, T> or none", token)
        return container(token.text, *elements)

    def tensor_type(self) -> TensorType:
        if self.token.text not in DTYPE_NAMES:
            self.fail("expected a type, such as f32[B, 128]")
        dtype = DTYPE_NAMES[self.advance().text]
        shape: list[Dim | None] | None = None
        if self.token.text == "[" and self.following() == "*":
            for text in "[*]":
                self.expect(text)
        else:
            shape = self.sequence("[]", self._shape_dim)
        return tensor(dtype, shape, self.sharding() if self.token.text == "shard" else None)

    def sharding(self) -> Sharding:
        self.expect("shard")
        self.expect("<")
        mesh_axis, partial = self.key(), None
        cuts: dict[int, Cut | None] = {}
        while self.accept(","):
            if self.accept("partial"):
                if self.token.text not in ("sum", "max", "min", "prod"):
                    self.fail("expected sum, max, min or prod")
                partial = self.key()
            else:
                axis = self.integer()
                self.expect("=")
                cuts[axis] = self._cut()
        self.expect(">")
        return Sharding(mesh_axis, tuple((a, c) for a, c in sorted(cuts.items()) if c), partial)

    def _cut(self) -> Cut | None:
        token, outer = self.token, 1
        if token.text != "[":
            outer = self.dim()
            self.expect("x")
        self.expect("[")
        start = self.integer()
        chunks = start if self.accept("chunks") else None
        parts: list[list[tuple[int, int]]] = [[]]
        while chunks is None:
            self.expect(":")
            parts[-1].append((start, self.integer()))
            if self.accept("|"):
                parts.append([])
            elif not self.accept(","):
                break
            start = self.integer()
        self.expect("]")
        self.expect("of")
        extent = self.dim()
        inner = self.dim() if self.accept("x") else 1
        if chunks is not None and 1 < chunks <= 1 << 16:
            return Cut.even(chunks, extent, outer, inner)
        if chunks is not None or not isinstance(extent, int) or extent > 1 << 24:
            self.fail("expected several chunks, or ranges of a static extent", token)
        if not all(a < b <= extent for ranges in parts for a, b in ranges):
            self.fail(f"a range is empty or lies outside 0:{extent}", token)
        return Cut.from_ranges(parts, extent, outer, inner)

    def mapping(self) -> dict[str, Any]:
        items: dict[str, Any] = {}

        def entry() -> None:
            token, key = self.token, self.key()
            if key in items:
                self.fail(f"'{key}' is given twice", token)
            self.expect("=")
            items[key] = self.literal()

        self.sequence("{}", entry)
        return items

    def literal(self) -> Any:
        text = self.token.text
        if text == "[":
            return tuple(self.sequence("[]", self.literal))
        if text == "{":
            return self.mapping()
        if self.token.kind in _STRINGS:
            return self.string()
        if text in ("true", "false"):
            return int(self.advance().text == "true")
        if text == "shard":
            return self.sharding()
        if text in DTYPE_NAMES and self.following() != "[":
            return DTYPE_NAMES[self.advance().text]
        if text in DTYPE_NAMES or text in CONTAINERS:
            return self.value_type()
        if self.following() == "(" and text.isidentifier() and text not in dims.FUNCTIONS:
            return self.weight()
        sign = -1 if self.accept("-") else 1
        if self.token.kind is MLIRTokenKind.FLOAT_LIT or self.token.text in ("inf", "nan"):
            return math.copysign(float(self.advance().text), sign)
        return self.dim(sign)

    def weight(self) -> Weight:
        return self.deferred_weight()(None)

    def deferred_weight(self) -> Callable[[TensorType | None], Weight]:
        """Read a weight whose type, if it does not state one, comes later in the line."""
        token = self.token
        kind: type[Weight] | None = Dense
        if token.kind is MLIRTokenKind.BARE_IDENT and self.following() == "(":
            kind = find_weight_kind(self.advance().text)
            arguments = self.sequence("()", self.literal)
        else:
            arguments = [self.literal()]
        if kind is None:
            self.fail(f"unknown kind of weight '{token.text}'", token)

        def finish(result: TensorType | None) -> Weight:
            short = issubclass(kind, Leaf) and len(arguments) == len(fields(kind)) - 2
            given = [result.dtype, result.shape, *arguments] if short and result else arguments
            try:
                return self._make_weight(kind, given)
            except MeshwrightError as error:
                self.fail(error.message, token)
            except (TypeError, ValueError, OverflowError, AttributeError):
                names = ", ".join(field.name for field in fields(kind))
                self.fail(f"expected {kind.kind}({names}) with values that fit the type", token)

        return finish

    def _make_weight(self, kind: type[Weight], arguments: list[Any]) -> Weight:
        for index, (field, value) in enumerate(zip(fields(kind), arguments, strict=True)):
            if not isinstance(value, _FIELD_TYPES.get(str(field.type), object)):
                raise TypeError
            if field.type == "Path":
                folder: Path = getattr(self.parser, "folder", Path.cwd())
                arguments[index] = folder / cast("str", value)
        if issubclass(kind, Leaf) and not all(type(n) is int for n in arguments[1] or ()):
            raise MeshwrightError("a constant needs a static shape")
        if kind is not Dense:
            return kind(*arguments)
        dtype, shape, data = arguments
        if dtype is DType.STRING:
            return Dense(dtype, shape, tuple(map(str.__str__, freeze(data))))
        if isinstance(data, str):
            return Dense(dtype, shape, bytes.fromhex(data.removeprefix("0x")))
        with np.errstate(over="ignore"):
            array = np.array(data, dtype.numpy)
        if not dtype.is_float and array.astype(object).tolist() != np.array(data, object).tolist():
            raise ValueError
        if array.ndim == 0 and math.prod(shape) <= 1 << 20:
            return Dense.of(np.broadcast_to(array, shape))
        if array.size != math.prod(shape):
            raise MeshwrightError(f"{array.size} values do not fill {dtype}{list(shape)}")
        return Dense.of(array.reshape(shape))


def unquote(token: MLIRToken, skip: int = 0) -> str:
    """The contents of a string token, which starts after `skip` characters."""
    span = token.span
    if "\\" not in token.text:
        return token.text[skip + 1 : -1]
    literal = StringLiteral(span.start + skip, span.end, span.input)
    return literal.bytes_contents.decode(errors="surrogateescape")
