"""The values that are known so far, by their names on each rank."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from ...base.dtypes import Array
from ...base.parts import classes_of
from ...runtime.interface import Port
from ...runtime.model import attributes
from .constants import Weights, computed, small
from .findings import Fault
from .sizes import COMPUTED, compute
from .values import Value, is_unknown


class RankScope:
    """What one rank has for itself: initializers, and the sizes that it computes."""

    def __init__(self, position: int, values: dict[str, Value]) -> None:
        self._position, self._values = position, values
        self.tensors: dict[str, onnx.TensorProto] = {}
        self.declared: dict[str, onnx.ValueInfoProto] = {}
        self.arrays: dict[str, Array | None] = {}

    def enter(self, graph: onnx.GraphProto) -> None:
        fed = {value.name for value in graph.input}
        self.tensors |= {t.name: t for t in graph.initializer if t.name not in fed}
        self.declared |= {value.name: value for value in (*graph.value_info, *graph.output)}

    def array(self, name: str) -> Array | None:
        if name not in self.arrays and name in self.tensors:
            self.arrays[name] = small(self.tensors[name])
        return self.arrays.get(name)

    def shared_nodes(self, graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
        """The nodes that all ranks must have. The others are computed on the way."""
        return (node for node in graph.node if not self._computes(node))

    def _computes(self, node: onnx.NodeProto) -> bool:
        """Compute the node here if it only works on sizes."""
        kind = node.op_type
        if kind == "Constant" and node.attribute[0].HasField("t"):
            self.tensors[node.output[0]] = node.attribute[0].t
            return True
        if kind not in COMPUTED or node.domain:
            return False
        if kind in ("Shape", "Size"):
            result = self._shape(node)
        else:
            operands: list[Array] = []
            for name in node.input:
                if (array := self.array(name)) is None:
                    return False
                operands.append(array)
            is_literal = all(name in self.tensors for name in node.input)
            if is_literal and not all(each.dtype.kind in "biu" for each in operands):
                return False  # No size is involved, so all ranks must have this node.
            result = compute(kind, attributes(node), operands)
        self.arrays[node.output[0]] = result
        return result is not None

    def _shape(self, node: onnx.NodeProto) -> Array | None:
        name, bounds = node.input[0], attributes(node)
        if (array := self.array(name)) is not None:
            shape = array.shape
        elif name in self.tensors:
            shape = tuple(self.tensors[name].dims)
        elif (value := self._values.get(name)) and value.sizes is not None:
            shape = value.shape(self._position)
        else:
            return None
        shape = shape[bounds.get("start") : bounds.get("end")]
        if any(map(is_unknown, shape)):
            return None
        return np.array(shape if node.op_type == "Shape" else math.prod(shape), np.int64)


class Scope:
    def __init__(self, ranks: int, weights: Weights) -> None:
        self.values: dict[str, Value] = {}
        """What the ranks compute in step, under one name."""
        self.ranks = [RankScope(position, self.values) for position in range(ranks)]
        self._weights = weights
        self._stored: dict[Sequence[str], Value] = {}

    def define(self, name: str, value: Value) -> None:
        self.values[name] = value

    def read(self, names: Sequence[str], doubts: list[str]) -> Value | None:
        """The operand that has one of these names on each rank."""
        if not any(names):
            return None
        if names[0] in self.values and names.count(names[0]) == len(names):
            return self.values[names[0]]
        if names in self._stored:
            return self._stored[names]
        pairs = [*zip(self.ranks, names, strict=True)]
        arrays = [array for rank, name in pairs if (array := rank.array(name)) is not None]
        tensors = [rank.tensors[name] for rank, name in pairs if name in rank.tensors]
        is_literal = len(tensors) == len(names)
        if len(arrays) == len(names):
            value = computed(arrays)
            if not (is_literal and value.dtype.is_float and value.own):
                return self._stored.setdefault(names, value) if is_literal else value
        if is_literal:
            return self._stored.setdefault(names, self._weights.read(tensors, doubts))
        rank = classes_of(names).index(1) if len(set(names)) > 1 else 0
        other = f", where rank 0 of its stage reads {names[0]}" if rank else ", which nothing gives"
        raise Fault(f"reads {names[rank] or 'no operand'}{other}", rank, certain=False)

    def ports(self, name: str) -> list[Port] | None:
        """The type that each rank states for a value."""
        stated = [Port.of(rank.declared[name]) for rank in self.ranks if name in rank.declared]
        return stated if len(stated) == len(self.ranks) else None
