"""Compiles the expressions that compute: guards, dims, attributes and the ops of a replacement."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final, TypeAlias, cast

from xdsl.ir import SSAValue

from ...base.dims import Expr
from ...base.dtypes import DType
from ...base.errors import BAD_DATA
from ...base.weights import Weight
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.inference import infer
from ...ir.lookup import op_class
from ...ir.signature import Signature, parameter_at
from ...ir.traits import ShapeInType
from ...ir.types import NONE, UNKNOWN, ValueType, dtype_of, shape_of, tensor, type_of
from ...ir.xdsl_internals import set_type
from . import syntax as s
from .operators import OPERATORS
from .scope import Scope

Bindings: TypeAlias = dict[str, Any]
"""What each variable stands for. Keys that start with `#` are the engine's own."""
Evaluator: TypeAlias = Callable[[Bindings], Any]
OpMaker: TypeAlias = Callable[[Bindings, Sequence[ValueType | None]], Sequence[SSAValue]]

BUILDER: Final = "#builder"


class Expressions:
    """Compiles expressions. Only those of a replacement, with `builds` set, may create ops."""

    def __init__(self, scope: Scope, builds: bool = False) -> None:
        self.scope, self.builds = scope, builds

    def compile(self, node: s.Node) -> Evaluator:
        match node:
            case s.Constant(value=value):
                return lambda _: value
            case s.Name(name=name) if name != "_":
                return lambda bindings: bindings.get(name)
            case s.ListOf():
                return self._items(node.items)
            case s.Operator():
                return _placed(node, self._operator(node))
            case s.Call() if node.callee in self.scope.functions:
                return _placed(node, self._function(node))
            case s.Call() | s.Typed() if self.builds and self.scope.is_op(s.untyped(node)):
                make = self.op(node)
                return lambda bindings: make(bindings, [None])[0]
            case s.Call() if node.callee not in self.scope.patterns:
                self.scope.kinds(node.callee, node)
                raise node.error(f"the op {node.callee} cannot be part of a computed value")
            case _:
                raise node.error("this can only be matched; a value is computed here")

    def _items(self, nodes: Sequence[s.Node]) -> Evaluator:
        parts = [(self.given(node), node, s.is_pack(node)) for node in nodes]

        def evaluate(bindings: Bindings) -> tuple[Any, ...]:
            items: list[Any] = []
            for part, node, is_pack in parts:
                item = part(bindings)
                if is_pack and not isinstance(item, tuple | list | None):
                    raise node.error("this is not a pack or a list, so ... cannot spread it")
                items.extend(cast("Any", item) or ()) if is_pack else items.append(item)
            return tuple(items)

        return evaluate

    def _operator(self, node: s.Operator) -> Evaluator:
        left, right = self.compile(node.operands[0]), self.compile(node.operands[-1])
        if node.symbol == "not":
            return lambda bindings: not left(bindings)
        if node.symbol == "and":
            return lambda bindings: left(bindings) and right(bindings)
        if node.symbol == "or":
            return lambda bindings: left(bindings) or right(bindings)
        if node.symbol in ("==", "!=") and any(map(_is_none, node.operands)):
            wanted = node.symbol == "=="
            return lambda bindings: (left(bindings) is right(bindings)) == wanted
        function = OPERATORS[node.symbol]
        if node.symbol == "in" and any(map(_is_none, node.operands[-1].children)):
            return lambda b: (item := left(b)) is None or function(item, right(b))
        return lambda bindings: function(left(bindings), right(bindings))

    def given(self, node: s.Node) -> Evaluator:
        """What a new op is given. An expression without a value must not pass for `none`."""
        evaluate = self.compile(node)
        function = self.scope.functions.get(node.callee) if isinstance(node, s.Call) else None
        is_computed = isinstance(node, s.Operator) and node.symbol not in ("and", "or")
        if not self.builds or not (is_computed or (function and function.is_builtin)):
            return evaluate

        def known(bindings: Bindings) -> Any:
            if (result := evaluate(bindings)) is None:
                raise Declined(
                    f"the expression at {node.place.line}:{node.place.column} has no value here: "
                    "it needs something unknown, or divides whole numbers with a remainder"
                )
            return result

        return known

    def _keywords(self, call: s.Call) -> Evaluator:
        named = {key: self.given(value) for key, value in call.keywords.items()}
        rest = call.rest and self.compile(call.rest)

        def evaluate(bindings: Bindings) -> dict[str, Any]:
            given: Any = (rest(bindings) if rest else None) or {}
            return {**given, **{key: value(bindings) for key, value in named.items()}}

        return _placed(call, evaluate)

    def _function(self, call: s.Call) -> Evaluator:
        function = self.scope.check_function(call)
        if function.builds and not self.builds:
            raise call.error(f"{call.callee} creates ops, so it can only be used after =>")
        arguments, keywords = self._items(call.arguments), self._keywords(call)
        has_keywords = bool(call.keywords or call.rest)

        def evaluate(bindings: Bindings) -> Any:
            first = [bindings[BUILDER]] if function.builds else []
            given = arguments(bindings)
            result = function.call(*first, *given, **(keywords(bindings) if has_keywords else {}))
            return tuple(cast("list[Any]", result)) if isinstance(result, list) else result

        return evaluate

    def type(self, node: s.Typed) -> Evaluator:
        """The type that an annotation gives; a part that it leaves out is unknown."""
        dtype = node.dtype and self.compile(node.dtype)
        shape = node.shape and self.compile(node.shape)

        def evaluate(bindings: Bindings) -> ValueType:
            element = dtype(bindings) if dtype else DType.UNKNOWN
            sizes: Any = shape(bindings) if shape else None
            if not isinstance(element, DType):
                raise node.error(f"{element} is not an element type")
            if not all(isinstance(size, int | Expr | None) for size in sizes or ()):
                raise node.error("a shape must be made of dims")
            if any(isinstance(size, int) and size < 0 for size in sizes or ()):
                raise Declined(f"the shape {list(sizes)} has a negative dim")
            return tensor(element, sizes)

        return evaluate

    def op(self, node: s.Node) -> OpMaker:
        """Creates an op whose results have the given types; None is inferred."""
        call = cast("s.Call", s.untyped(node))
        self.scope.check_op(call)
        is_class = call.callee in self.scope.classes
        [fixed] = [None] if is_class else self.scope.kinds(call.callee, call) or [None]
        operands, attributes = self._items(call.arguments), self._keywords(call)
        written = self.type(node) if isinstance(node, s.Typed) else None

        def make(bindings: Bindings, types: Sequence[ValueType | None]) -> Sequence[SSAValue]:
            builder: Builder = bindings[BUILDER]
            kind: str | None = fixed or bindings.get(call.callee)
            if kind is None:
                raise Declined(f"no op of the class {call.callee} was matched")
            given = [written(bindings) if written else types[0], *types[1:]]
            items = operands(bindings)
            values = _operands(builder, kind, items)
            op = builder.create(kind, values, attributes(bindings), [t or UNKNOWN for t in given])
            shape = op_class(kind).get_trait(ShapeInType)
            if shape and len(values) <= shape.index and not given[0]:
                raise call.error(f"{kind} needs its result type, as in {kind}(...): [B, S]")
            for result, inferred in zip(op.results, infer(op), strict=True):
                if result.type is not NONE and not (dtype_of(result) and shape_of(result)):
                    set_type(result, _completed(result, inferred))
            return op.results

        return _placed(call, make)


def _is_none(node: s.Node) -> bool:
    return isinstance(node, s.Constant) and node.value is None


def _completed(result: SSAValue, inferred: ValueType) -> ValueType:
    if result.type is UNKNOWN:
        return inferred
    if type_of(result) is not result.type or not isinstance(inferred, type(UNKNOWN)):
        return cast("ValueType", result.type)
    shape = shape_of(result)
    dtype = dtype_of(result) or inferred.dtype
    return tensor(dtype, inferred.shape if shape is None else shape, type_of(result).sharding)


def _operands(builder: Builder, kind: str, items: Sequence[Any]) -> list[SSAValue | None]:
    """Operands, with numbers and lists made constants of the element type that the op wants."""
    values: list[Any] = list(items)
    for index, item in enumerate(values):
        if item is not None and not isinstance(item, SSAValue):
            dtype = _operand_dtype(op_class(kind).signature(), index, items)
            values[index] = as_value(builder, item, dtype)
    return values


def _operand_dtype(signature: Signature, index: int, items: Sequence[Any]) -> DType | None:
    parameter = parameter_at(signature.operands, index)
    if parameter is None or parameter.variable is None:
        return None
    for position, item in enumerate(items):
        other = parameter_at(signature.operands, position)
        if isinstance(item, SSAValue) and other and other.variable == parameter.variable:
            return dtype_of(cast("SSAValue", item)) or None
    return next(iter(parameter.dtypes)) if parameter.dtypes and len(parameter.dtypes) == 1 else None


def as_value(builder: Builder, item: Any, dtype: DType | None) -> SSAValue:
    """A number, a dim, a list of these or a weight, as a constant."""
    if isinstance(item, Weight):
        return builder.constant(item)
    items = cast("tuple[Any, ...]", item) if isinstance(item, tuple) else (item,)
    data = cast("Any", item)
    if None in items:
        raise Declined("a size that the replacement needs is unknown")
    if not all(isinstance(each, int | float | Expr) for each in items):
        raise TypeError("an operand must be a value, a number or a list of numbers")
    if any(isinstance(each, Expr) for each in items):
        sizes = builder.dims(data)
        return builder.cast(sizes, dtype or DType.I64)
    fractional = any(isinstance(each, float) for each in items)
    if dtype and dtype.is_integer and any(each % 1 != 0 for each in items):
        raise Declined(f"{data} is not of type {dtype}")
    return builder.constant(data, dtype or (DType.F32 if fractional else DType.I64))


def _placed(node: s.Node, function: Callable[..., Any]) -> Callable[..., Any]:
    """Reports a fault while computing as an error at `node`."""

    def run(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BAD_DATA as error:
            raise node.error(f"this cannot be computed: {error}") from error

    return run
