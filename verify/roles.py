"""What each input is for: as its plan says, or by where its values flow. Never by its name."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from typing import Final

import onnx

from ..base.dtypes import DType
from ..base.plan import Role
from ..ir.lookup import find_op
from ..ir.traits import MovesData
from ..runtime.model import all_nodes, attributes


class InputUse(IntEnum):
    """If an input has several uses, the highest decides."""

    DATA = 0
    MASK = 1
    POSITION = 2
    INDEX = 3
    LAST_POSITION = 4
    TOTAL_LENGTH = 5
    HAS_PAST = 6


@dataclass(frozen=True)
class InputRole:
    use: InputUse
    bound: int | None = None
    """The rows of the smallest table that the input indexes."""


_ALSO_MOVES: Final = frozenset({"Cast", "CastLike", "Pad"})
"""These lack `MovesData`, as they convert or add elements, but an index stays an index."""
_SHIFTS: Final = frozenset({"Add", "Sub", "Mul", "Div", "Clip", "Min", "Max"})
_TESTS: Final = frozenset({"And", "Or", "Not", "Equal", "Greater", "Less", "CumSum", "ReduceSum"})
_TABLES: Final = {
    ("Gather", 1): 0,
    ("GatherElements", 1): 0,
    ("GatherBlockQuantized", 1): 0,
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
    ("EmbedLayerNormalization", 8): 3,
    ("GroupQueryAttention", 9): 7,
    ("RotaryEmbedding", 1): 2,
    ("RotaryEmbedding", 3): 1,
}
"""For an operand that holds indices, the operand that is its table."""
_OPERANDS: Final = {
    ("Attention", 3): InputUse.MASK,
    ("EmbedLayerNormalization", 7): InputUse.MASK,
    ("MultiHeadAttention", 4): InputUse.MASK,
    ("GroupQueryAttention", 5): InputUse.LAST_POSITION,
    ("GroupQueryAttention", 6): InputUse.TOTAL_LENGTH,
    ("Sin", 0): InputUse.POSITION,
    ("Cos", 0): InputUse.POSITION,
}
_FLOATS: Final = frozenset({DType.F16, DType.BF16, DType.F32, DType.F64})


_STATED: Final = {
    "tokens": InputUse.INDEX,
    "mask": InputUse.MASK,
    "source_mask": InputUse.MASK,
    "positions": InputUse.POSITION,
    "cached": InputUse.HAS_PAST,
}


def as_stated(found: InputRole, role: Role | None, vocabulary: object) -> InputRole:
    """`found`, corrected by a plan's role. Tokens without a visible table are fewer than scores."""
    if role not in _STATED:
        return found
    limit = vocabulary if role == "tokens" and isinstance(vocabulary, int) else None
    return InputRole(_STATED[role], found.bound or limit)


class Roles:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._users: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self._shapes = {
            value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            for value in (*graph.input, *graph.value_info)
        }
        self._shapes.update({tensor.name: list(tensor.dims) for tensor in graph.initializer})
        self._stored = {tensor.name for tensor in graph.initializer}
        for node in all_nodes(graph):
            for index, name in enumerate(node.input):
                self._users[name].append((node, index))
            if node.op_type == "Constant":
                self._shapes[node.output[0]] = list(node.attribute[0].t.dims)
                self._stored.add(node.output[0])
            elif node.op_type in ("Cast", "Identity") or "DequantizeLinear" in node.op_type:
                self._shapes.setdefault(node.output[0], self._shapes.get(node.input[0], []))

    def of(self, value: onnx.ValueInfoProto) -> InputRole:
        is_float = value.type.tensor_type.elem_type in _FLOATS
        uses, bounds = {InputUse.DATA}, list[int]()
        seen, todo = {value.name}, [(value.name, False)]
        while todo:
            name, shifted = todo.pop()
            for node, index in self._users[name]:
                if (rows := self._table_rows(node, index)) is not None:
                    uses.add(InputUse.INDEX)
                    # An offset may have been added on the way, so room is left for it.
                    bounds.extend([max(rows // 2, 1) if shifted else rows] if rows else [])
                    continue
                uses.add(self._use(node, index, is_float))
                if node.op_type == "CumSum" and not shifted and not is_float:
                    return InputRole(InputUse.MASK)  # Positions are counted from it.
                moves = _moves(node.op_type, index)
                if moves or (not is_float and self._computes_with(node)):
                    fresh = [result for result in node.output if result not in seen]
                    seen.update(fresh)
                    todo.extend((result, shifted or not moves) for result in fresh)
        return InputRole(max(uses), min(bounds, default=None))

    def _computes_with(self, node: onnx.NodeProto) -> bool:
        """Whether the node may lie between positions and their table or their sines."""
        is_outer_product = node.op_type in ("MatMul", "Einsum") and not any(
            name in self._stored and sum(n > 1 for n in self._shapes[name]) > 1
            for name in node.input
        )
        return node.op_type in _SHIFTS or is_outer_product

    def _table_rows(self, node: onnx.NodeProto, index: int) -> int | None:
        """None unless the operand holds indices; 0 if the table's size is not stated."""
        table = _TABLES.get((node.op_type, index))
        is_other_form = node.op_type == "RotaryEmbedding" and (index == 1) == (not node.domain)
        if table is None or is_other_form:
            return None
        shape = self._shapes.get(node.input[table], []) if table < len(node.input) else []
        axis: int = attributes(node).get("axis", 0)
        return shape[axis] if -len(shape) <= axis < len(shape) else 0

    def _use(self, node: onnx.NodeProto, index: int, is_float: bool) -> InputUse:
        to_bool = node.op_type == "Cast" and attributes(node).get("to") == onnx.TensorProto.BOOL
        from_constant = node.op_type == "Sub" and index == 1 and node.input[0] in self._stored
        if to_bool or from_constant:
            return InputUse.MASK
        if is_float:
            return InputUse.DATA
        if node.op_type in _TESTS:
            return InputUse.MASK
        return _OPERANDS.get((node.op_type, index), InputUse.DATA)


def _moves(kind: str, index: int) -> bool:
    """Whether the results of this kind of op hold the values of its operand at `index`."""
    if (cls := find_op(kind)) and (trait := cls.get_trait(MovesData)):
        return trait.operands is None or index < trait.operands
    return index > 0 if kind == "Where" else kind in _ALSO_MOVES and index == 0
