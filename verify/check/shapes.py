"""The types of a node's results on each rank, at the sample sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...base.dtypes import DType
from ...base.parts import Lengths
from ...base.reshaping import Sizes
from ...runtime.interface import Port
from .rules.elementwise import ELEMENTWISE
from .sizes import Mismatch, Samples
from .values import UNKNOWN, Numbers, Value, is_unknown

_Operand = tuple[DType, tuple[int, ...], Numbers | None]
_Type = tuple[DType, tuple[int, ...] | None]
_BROADCASTS = frozenset(ELEMENTWISE.split()) - {"BitCast"}
_TESTS = ("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual")


def declared(ports: Sequence[Port], samples: Samples, *, is_input: bool = False) -> Value:
    """The type that each rank's model states."""
    shapes = [
        None
        if port.shape is None
        else tuple(
            samples.of(f"axis_{axis}" if is_input and dim is None else dim, is_input=is_input)
            for axis, dim in enumerate(port.shape)
        )
        for port in ports
    ]
    return of_ranks([(ports[0].dtype or DType.UNKNOWN, shape) for shape in shapes])


def of_ranks(types: Sequence[_Type]) -> Value:
    shapes = [shape for _, shape in types if shape is not None]
    is_known = len(shapes) == len(types) and len({*map(len, shapes)}) == 1
    return Value.whole(types[0][0], tuple(zip(*shapes, strict=True)) if is_known else None)


def infer(
    nodes: Sequence[onnx.NodeProto], inputs: Sequence[Value | None], opsets: Mapping[str, int]
) -> list[Value]:
    """A result whose type cannot be inferred has no sizes."""
    node = nodes[0]
    if any(value and value.sizes is None for value in inputs):
        return [Value.whole(DType.UNKNOWN, None)] * len(node.output)
    if node.op_type in _BROADCASTS and not node.domain:
        return [_broadcast(node, [value for value in inputs if value])]
    version, types = opsets.get(node.domain, 1), list[Sequence[_Type]]()
    for rank, each in enumerate(nodes):
        operands = tuple(
            value and (value.dtype, value.shape(rank), value.numbers and value.numbers[rank])
            for value in inputs
        )
        attributes = tuple(attribute.SerializeToString() for attribute in each.attribute)
        outputs = len(node.output)
        types.append(_infer(node.op_type, node.domain, version, attributes, operands, outputs))
    return [of_ranks(column) for column in zip(*types, strict=True)]


def _broadcast(node: onnx.NodeProto, values: Sequence[Value]) -> Value:
    if node.op_type == "Cast":
        dtype = DType(next(each.i for each in node.attribute if each.name == "to"))
    else:
        dtype = DType.BOOL if node.op_type in _TESTS else values[node.op_type == "Where"].dtype
    sizes: Sizes = ()
    for value in values:
        longer, shorter = sorted((sizes, value.known_sizes), key=len, reverse=True)
        lead = len(longer) - len(shorter)
        sizes = (*longer[:lead], *map(_common, longer[lead:], shorter))
    return Value.whole(dtype, sizes)


def _common(a: Lengths, b: Lengths) -> Lengths:
    def one(x: int, y: int) -> int:
        if x == y or y == 1 or (x != 1 and is_unknown(y)):
            return x
        if x == 1 or is_unknown(x):
            return y
        raise Mismatch(x, y)

    return a if a == b else tuple(map(one, a, b))


@cache
def _schema(kind: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    return (
        onnx.defs.get_schema(kind, version, domain)
        if onnx.defs.has(kind, version, domain)
        else None
    )


@lru_cache(maxsize=1 << 12)
def _infer(
    kind: str,
    domain: str,
    version: int,
    attributes: Sequence[bytes],
    operands: Sequence[_Operand | None],
    count: int,
) -> Sequence[_Type]:
    given = {f"x{index}": operand for index, operand in enumerate(operands) if operand}
    inputs = [f"x{index}" if operand else "" for index, operand in enumerate(operands)]
    node = helper.make_node(kind, inputs, [f"y{index}" for index in range(count)], domain=domain)
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    types = {name: helper.make_tensor_type_proto(t, shape) for name, (t, shape, _) in given.items()}
    data = {
        name: numpy_helper.from_array(np.array(numbers, dtype.numpy).reshape(shape))
        for name, (dtype, shape, numbers) in given.items()
        if numbers is not None
    }
    results: Mapping[str, onnx.TypeProto] = {}
    if schema := _schema(kind, domain, version):
        try:
            results = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            results = {}
    ports = (Port.of(onnx.ValueInfoProto(type=results.get(name))) for name in node.output)
    dims = {size for _, shape, _ in given.values() for size in shape}
    has_unknown = any(map(is_unknown, dims))

    def size(dim: int | str | None) -> int:
        """A sum of unknown sizes is unknown."""
        if not isinstance(dim, int):
            return UNKNOWN
        is_derived = has_unknown and dim > UNKNOWN // 2 and dim not in dims
        return UNKNOWN if is_derived and not is_unknown(dim) else dim

    return [
        (
            port.dtype or DType.UNKNOWN,
            _by_rank(kind, operands) if port.shape is None else tuple(map(size, port.shape)),
        )
        for port in ports
    ]


def _by_rank(kind: str, operands: Sequence[_Operand | None]) -> tuple[int, ...] | None:
    """Where the data decides a shape, ONNX does not even infer the number of axes."""
    shapes = [operand[1] for operand in operands if operand]
    if kind in ("Slice", "Split"):
        return (UNKNOWN,) * len(shapes[0])
    if kind == "Reshape" and len(shapes) == 2 and len(shapes[1]) == 1 and shapes[1][0] < 64:
        return (UNKNOWN,) * shapes[1][0]
    return None
