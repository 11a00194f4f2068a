"""Checks a module, and reports the first fault as an error at the op that has it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Final, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ..base.dims import Expr, PerRank, differ, estimate, product
from ..base.dtypes import DType
from ..base.errors import MeshwrightError
from ..base.weights import Weight
from ..dialects.memory import uses_memory, verify_memory
from ..dialects.tensor.standard import ConstantOp, CustomOp, OnnxOp
from .graph import GraphOp, ReturnOp, block_ops
from .inference import infer
from .op import Op
from .signature import Parameter, parameter_at
from .size_checks import check_sizes
from .types import NONE, ContainerType, TensorType, ValueType, shape_of, type_of, value_type
from .values import ValueAttr, name_of

MAX_RANKS: Final = 4096

_KINDS: Final[Mapping[str, Callable[[Any], bool]]] = {
    "int": lambda value: isinstance(value, int | PerRank),
    "dim": lambda value: isinstance(value, int | Expr),
    "float": lambda value: isinstance(value, float | int),
    "string": lambda value: isinstance(value, str),
    "tensor": lambda value: isinstance(value, Weight),
    "type_proto": lambda value: isinstance(value, TensorType | ContainerType),
}

_PROPERTIES: Final = {"absent": "ints", "regions": "strings", "kind": "string"}


def verify(module: ModuleOp) -> None:
    for op in module.ops:
        if not isinstance(op, GraphOp):
            place = op.place if isinstance(op, Op) else None
            raise MeshwrightError(f"{op.name} must be inside an onnx.graph", place)
        verify_graph(op)


def verify_graph(graph: GraphOp) -> None:
    if len(graph.regions) != 1 or len(graph.regions[0].blocks) != 1:
        raise graph.error("needs one region with one block")
    _check_signature(graph)
    _check_mesh(graph)
    _verify_block(graph, graph.block, set(), _Precedents())
    check_sizes(graph)
    names = graph.terminator.names
    if len(set(names)) != len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise graph.terminator.error(f'two outputs are named "{repeated}"; rename one with `as`')
    graph.check()
    if uses_memory(graph):
        verify_memory(graph)


def _check_mesh(graph: GraphOp) -> None:
    axes = graph.attr("mesh", {})
    sizes = cast("Mapping[str, Any]", axes).values() if isinstance(axes, Mapping) else [0]
    if not all(type(size) is int and size > 0 for size in sizes):
        raise graph.error("the mesh must give each axis a positive size, as in mesh = {tp = 2}")
    if graph.mesh.ranks > MAX_RANKS:
        raise graph.error(f"the mesh has {graph.mesh.ranks} ranks; the limit is {MAX_RANKS}")


class _Precedents:
    """Layers repeat themselves, and an op is valid if one just like it was."""

    def __init__(self) -> None:
        self._valid: set[Hashable] = set()
        self._contents: dict[SSAValue, Hashable] = {}
        """What a row of the table may read of a value, beyond its type."""

    def verify(self, op: Op) -> None:
        if op.regions or not isinstance(op, OnnxOp | CustomOp):
            verify_op(op)
            if op.kind == "dims":
                self._contents[op.results[0]] = op.attr("values")
            elif isinstance(op, ConstantOp) and _may_decide_types(op.weight):
                self._contents[op.results[0]] = op.weight
            return
        key = (
            op.name,
            *[value and (value.type, self._contents.get(value)) for value in op.inputs],
            *[result.type for result in op.results],
            *op.properties.items(),
            *op.attributes.items(),
        )
        if key not in self._valid:
            verify_op(op)
            self._valid.add(key)


def _may_decide_types(weight: Weight) -> bool:
    """Sizes, axes and Resize's scales can; the parameters of a layer cannot."""
    shape = weight.shape
    return (len(shape) <= 1 and weight.dtype.is_integer) or estimate(product(shape)) <= 32


def _verify_block(owner: Op, block: Block, visible: set[SSAValue], known: _Precedents) -> None:
    defined: list[SSAValue] = list(block.args)
    visible.update(defined)
    if not isinstance(block.last_op, ReturnOp):
        raise owner.error("its body must end in onnx.return")
    for op in block_ops(block):
        if not isinstance(cast("Operation", op), Op) or isinstance(op, GraphOp):
            raise owner.error(f"{op.name} cannot be inside it")
        if isinstance(op, ReturnOp) and op is not block.last_op:
            raise op.error("must be the last op of its block")
        if op.properties or op.regions:
            _check_properties(op)
        for operand in op.operands:
            if operand not in visible:
                raise op.error(f"%{name_of(operand) or '?'} is used before its definition")
        for region in op.regions:
            if len(region.blocks) != 1:
                raise op.error("a region needs exactly one block")
            _verify_block(op, region.block, visible, known)
        known.verify(op)
        defined += op.results
        visible.update(op.results)
    visible.difference_update(defined)


def verify_op(op: Op) -> None:
    _check_signature(op)
    op.check()
    if isinstance(op, ReturnOp):
        _check_return(op)
        return
    # A collective on sharded types has global shapes on both sides.
    if op.name.startswith("collective.") and any(
        type_of(value).sharding for value in (*op.operands, *op.results)
    ):
        return
    for result, inferred in zip(op.results, infer(op), strict=True):
        if conflict(value_type(result), inferred):
            raise op.error(f"the result is declared {result.type}, but its type is {inferred}")


def _check_properties(op: Op) -> None:
    """Only the generic form can get these wrong."""
    for name in op.properties:
        if name not in _PROPERTIES or not _has_kind(op.prop(name), _PROPERTIES[name]):
            del op.properties[name]  # The message is built from the properties.
            raise op.error(f'invalid property "{name}"')
    if len(op.prop("regions", ())) != len(op.regions):
        raise op.error('the property "regions" must name each region')


def conflict(a: ValueType, b: ValueType) -> bool:
    """Whether no value can have both types."""
    if a is b or not (isinstance(a, TensorType) and isinstance(b, TensorType)):
        return False
    if a.dtype != b.dtype and DType.UNKNOWN not in (a.dtype, b.dtype):
        return True
    if a.shape is None or b.shape is None or a.shape == b.shape:
        return False
    return len(a.shape) != len(b.shape) or any(map(differ, a.shape, b.shape))


def _check_return(op: ReturnOp) -> None:
    if not len(op.names) == len(op.types) == len(op.operands):
        raise op.error("needs one name and one type for each output")
    for value, name, declared in zip(op.operands, op.names, op.types, strict=True):
        found = type_of(value).dtype
        if isinstance(declared, TensorType) and found and declared.dtype not in (found, 0):
            raise op.error(f'output "{name}" is declared {declared}, but its type is {value.type}')


def _check_signature(op: Op) -> None:
    signature = op.signature()
    bound: dict[str, DType] = {}
    results = [None if result.type == NONE else result for result in op.results]
    _check_values(op, "operand", signature.operands, op.inputs, bound)
    _check_values(op, "result", signature.results, list(results), bound)
    for name, value in op.attributes.items():
        spec = signature.attributes.get(name)
        if spec is None and not signature.open:
            known = ", ".join(signature.attributes) or "none"
            raise op.error(f'no attribute "{name}" (it has: {known})')
        if not isinstance(value, ValueAttr):
            raise op.error(f'attribute "{name}" must be written #onnx.value<...>')
        if spec is not None and not _has_kind(value.data, spec.kind):
            raise op.error(f'attribute "{name}" must be of type {spec.kind}')
    for name, spec in signature.attributes.items():
        if spec.required and name not in op.attributes and name not in op.named_regions:
            raise op.error(f'attribute "{name}" is required')


def _has_kind(value: Any, kind: str) -> bool:
    if kind in _KINDS:
        return _KINDS[kind](value)
    if kind[:-1] in _KINDS:
        return isinstance(value, tuple) and all(map(_KINDS[kind[:-1]], cast("list[Any]", value)))
    return True


def _check_values(
    op: Op,
    noun: str,
    parameters: tuple[Parameter, ...],
    values: list[SSAValue | None],
    bound: dict[str, DType],
) -> None:
    for index in range(max(len(values), len(parameters))):
        parameter = parameter_at(parameters, index)
        if parameter is None:
            raise op.error(f"has {len(values)} {noun}s, but takes at most {len(parameters)}")
        value = values[index] if index < len(values) else None
        if value is None:
            if not parameter.optional and not parameter.variadic:
                raise op.error(f"{noun} {parameter.name} is required")
            continue
        dtype = type_of(value).dtype
        if noun == "result" and (sharding := type_of(value).sharding):
            shape = shape_of(value) or ()
            if any(axis >= len(shape) or differ(c.size, shape[axis]) for axis, c in sharding.cuts):
                raise op.error(f"the sharding of {value.type} does not fit its shape")
        if dtype is DType.UNKNOWN:
            continue
        if parameter.dtypes is not None and dtype not in parameter.dtypes:
            raise op.error(f"{noun} {parameter.name} cannot have element type {dtype}")
        if parameter.variable and (first := bound.setdefault(parameter.variable, dtype)) != dtype:
            raise op.error(f"{noun} {parameter.name} has element type {dtype}, expected {first}")
