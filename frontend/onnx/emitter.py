"""Appends ops to a block, inferring and folding each as it comes.

A size stays unknown where no formula would be right. Runtimes differ on a backward Slice that ends
at the largest integer, on a Squeeze with an empty list of axes, and on `SAME` padding in a dilated
pool or beside `output_padding`. A Reshape's computed size may turn out to be 0 or -1; where the
data has dims without names, it is taken to be 1 or more.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Final, TypeAlias

import numpy.typing as npt
from xdsl.ir import Block, Region, SSAValue

from ...base import dims
from ...base.dims import Dim
from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from ...base.weights import Dense, Weight
from ...dialects.tensor.fold import fold
from ...dialects.tensor.fold.equalities import Equalities
from ...dialects.tensor.shape_operands import proven_types, without_shape
from ...ir.builder import Builder, Operand
from ...ir.edit import erase
from ...ir.inference import infer
from ...ir.lookup import create_op
from ...ir.op import Op
from ...ir.query import content_of, producer
from ...ir.traits import ShapeInType
from ...ir.types import NONE, UNKNOWN, TensorType, ValueType, map_dims, value_type
from ...ir.validation import verify_op
from ...ir.xdsl_internals import set_type
from .limits import MAX_RANK

Refine: TypeAlias = Callable[[Op, int, ValueType], ValueType]
"""Improves the inferred type of one result."""

_SHARED_BYTES: Final = 128
"""Constants up to this size are made once in a block, however often the model repeats them."""

_LONGEST_DIM: Final = 300
"""A size with a longer formula gets a symbol instead: formulas can double with each layer."""


class Typing:
    """What the blocks of one graph share: fresh symbols, and the inferences made so far."""

    def __init__(self) -> None:
        self._counter = itertools.count()
        self.inferred: dict[Hashable, tuple[list[ValueType], bool]] = {}
        """By op and operands: the result types, and whether they replace a shape operand."""
        self._numbers: dict[Hashable, int] = {}
        self._keys: dict[SSAValue | None, int] = {None: 0}

    def complete(self, kind: ValueType) -> ValueType:
        """`kind` with a new symbol for each dim that is unknown."""
        return map_dims(kind, lambda d: dims.symbol(f"?{next(self._counter)}") if d is None else d)

    def key(self, value: SSAValue | None) -> int:
        """Equal for values that inference cannot tell apart; negative if the elements are known."""
        if value not in self._keys:
            assert value is not None
            content = content_of(value)
            number = self._numbers.setdefault((value.type, content), len(self._numbers) + 1)
            self._keys[value] = number if content is None else -number
        return self._keys[value]


class Emitter:
    """Layers repeat themselves, so inferences and folded values are remembered and reused."""

    def __init__(self, block: Block, typing: Typing) -> None:
        self.block, self.typing, self.builder = block, typing, Builder(block)
        self._constants: dict[Weight, SSAValue] = {}
        self._folded: dict[Hashable, list[SSAValue]] = {}

    def constant(self, weight: Weight) -> SSAValue:
        if not isinstance(weight, Dense) or len(weight.data) > _SHARED_BYTES:
            return self.builder.constant(weight)
        if weight not in self._constants:
            self._constants[weight] = self.builder.constant(weight)
        return self._constants[weight]

    def ints(self, values: Sequence[int] | int) -> SSAValue:
        return self.constant(Dense.of(values, DType.I64))

    def like(self, values: npt.ArrayLike, other: SSAValue) -> SSAValue:
        """The floats of an attribute, in the element type of `other`, which may be unknown."""
        return self.op("CastLike", self.constant(Dense.of(values, DType.F32)), other)

    def op(self, kind: str, /, *inputs: Operand, **attributes: Any) -> SSAValue:
        values = [
            v if v is None or isinstance(v, SSAValue) else self.builder.dims(v) for v in inputs
        ]
        return self.emit(kind, values, attributes, [True])[0]

    def emit(
        self,
        kind: str,
        inputs: Sequence[SSAValue | None],
        attributes: Mapping[str, Any],
        wanted: Sequence[bool],
        refine: Refine | None = None,
        regions: Mapping[str, Region] | None = None,
    ) -> list[SSAValue]:
        """The values of an op's results. `wanted` is False for a result that is omitted."""
        operands = tuple(map(self.typing.key, inputs))
        key = (kind, operands, tuple(attributes.items()), tuple(wanted))
        if (values := self._folded.get(key)) is not None:
            return values
        blanks = [UNKNOWN if present else NONE for present in wanted]
        op = self.builder.insert(create_op(kind, inputs, blanks, attributes, regions))
        known = None if regions else self.typing.inferred.get(key)
        if known is None:
            try:
                known = self.typing.inferred[key] = _infer(op)
            except MeshwrightError as error:  # The op has no name yet; the caller knows the place.
                raise MeshwrightError(error.message) from None
        types, proven = known
        if proven:
            kept, remaining = without_shape(op)
            op.set_inputs(kept)
            for name in attributes.keys() - remaining.keys():
                op.set_attr(name, None)
        for result, inferred in zip(op.results, types, strict=True):
            set_type(result, inferred)
        if (values := self._fold(op)) is not None:
            from_types = kind in ("Shape", "Size") or max(operands, default=0) <= 0
            if from_types and all(self.typing.key(value) < 0 for value in values):
                self._folded[key] = values
            return values
        for index, (result, inferred) in enumerate(zip(op.results, types, strict=True)):
            if wanted[index]:
                inferred = refine(op, index, inferred) if refine else inferred
                set_type(result, self.typing.complete(inferred))
        return list(op.results)

    def _fold(self, op: Op) -> list[SSAValue] | None:
        before, values = op.prev_op, fold(op)
        if values is None:
            return None
        erase(op)
        # A fold may give a plainer op that folds in turn, as CastLike gives Cast.
        last = producer(values[0])
        if last and last is self.block.last_op and last is not before and len(values) == 1:
            if (again := self._fold(last)) is not None:
                return again
            set_type(values[0], self.typing.complete(value_type(values[0])))
        return values


def _infer(op: Op) -> tuple[list[ValueType], bool]:
    if (shape := op.get_trait(ShapeInType)) and not op.input(shape.index):
        raise op.error("needs a shape operand")
    verify_op(op)
    proven = proven_types(op)
    types = proven or [map_dims(Equalities().type(kind), _manageable) for kind in infer(op)]
    if any(isinstance(t, TensorType) and t.shape and len(t.shape) > MAX_RANK for t in types):
        raise op.error(f"its result has more than {MAX_RANK} axes")
    return types, proven is not None


def _manageable(dim: Dim | None) -> Dim | None:
    return None if len(str(dim)) > _LONGEST_DIM else dim
