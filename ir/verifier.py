"""Checks a module, and reports the first fault as an error at the op that has it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ..base.dims import Expr, PerRank, Polynomial, symbols
from ..base.errors import MeshwrightError, Place
from .core_ops import ConstantOp, DimsOp
from .graph import GraphOp, ReturnOp, block_ops, input_symbols
from .names import name_of
from .op import Op
from .query import form_of
from .signature import TENSOR
from .stages import check_pipeline, models
from .traits import Hook, Ordered, ShapeInType
from .types import TensorType, shape_of, stated_dims
from .validation import check_named_sizes, check_properties, verify_op


class ChecksGraph(Hook[Callable[[GraphOp], None]]):
    """A check of the whole graph, which runs once if some op of the graph has it."""


def verify(module: ModuleOp, *, from_text: bool = False) -> None:
    """With `from_text`, also look for the slips that people make and passes do not."""
    names: set[str] = set()
    for op in module.ops:
        if not isinstance(op, GraphOp):
            name, place = (op.spelling(), op.place) if isinstance(op, Op) else (op.name, Place())
            raise MeshwrightError(f"{name} must be inside an onnx.graph", place)
        verify_graph(op, from_text=from_text)
        if op.sym_name in names:
            raise op.error(f"another graph is named @{op.sym_name}; rename one")
        names.add(op.sym_name)
    # The dump of a pass at work on one stage has that stage alone.
    for stages in models(module) if len(names) > 1 else ():
        if stages[0].stage is not None:
            check_pipeline(stages)


def verify_graph(graph: GraphOp, *, from_text: bool = False) -> None:
    if len(graph.regions) != 1 or len(graph.regions[0].blocks) != 1:
        raise graph.error("needs one region with one block")
    verify_op(graph)
    distinct: dict[Hashable, Op] = {}
    _verify_block(graph, graph.block, set(), distinct)
    _check_sizes(graph, distinct.values())
    names = graph.terminator.names
    if len(set(names)) != len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise graph.terminator.error(f'two outputs are named "{repeated}"; rename one with `as`')
    if from_text:
        _check_split(graph)
        inputs = frozenset(name for name in input_symbols(graph) if not name.startswith("?"))
        for op in distinct.values():
            check_named_sizes(op, inputs)
    classes = dict.fromkeys(type(op) for op in distinct.values())
    for check in dict.fromkeys(cls.get_trait(ChecksGraph) for cls in classes):
        if check is not None:
            check.function(graph)


def _check_split(graph: GraphOp) -> None:
    end = graph.terminator
    values: dict[str | None, SSAValue] = {name_of(value): value for value in graph.block.args}
    values.update(zip(end.names, end.operands, strict=True))
    for name, split in (*graph.split.items(), *graph.interleaved.items()):
        if name not in values:
            raise graph.error(f'the split names "{name}", which is no input or output')
        shape = shape_of(values[name])
        if shape is not None and not -len(shape) <= split.axis < len(shape):
            raise graph.error(
                f'the split of "{name}": {values[name].type} has no axis {split.axis}'
            )


def _verify_block(owner: Op, block: Block, visible: set[int], distinct: dict[Hashable, Op]) -> None:
    """Layers repeat themselves, so only the first op of a form is checked, and put in `distinct`.

    `visible` has the values by `id`, since xDSL hashes them in Python.
    """
    defined = [*map(id, block.args)]
    visible.update(defined)
    last = block.last_op
    if not isinstance(last, ReturnOp):
        raise owner.error("its body must end in onnx.return")
    for op in block_ops(block):
        if not isinstance(cast("Operation", op), Op) or isinstance(op, GraphOp):
            raise owner.error(f"{op.name} cannot be inside it")
        if isinstance(op, ReturnOp) and op is not last:
            raise op.error("must be the last op of its block")
        if op.properties or op.regions:
            check_properties(op)
            if len(op.prop("regions", ())) != len(op.regions):
                raise op.error('the property "regions" must name each region')
        if not visible.issuperset(map(id, operands := [*filter(None, op.inputs)])):
            late = next(value for value in operands if id(value) not in visible)
            raise op.error(f"%{name_of(late) or '?'} is used before its definition")
        is_first = distinct.setdefault(_verified_form(op, operands), op) is op
        for region in op.regions:
            if len(region.blocks) != 1:
                raise op.error("a region needs exactly one block")
            _verify_block(op, region.block, visible, distinct)
        if is_first:
            verify_op(op)
        defined += (results := [*map(id, op.results)])
        visible.update(results)
    visible.difference_update(defined)


def _verified_form(op: Op, operands: list[SSAValue]) -> Hashable:
    """Equal for ops that are valid or invalid together. A constant's elements do not matter."""
    if operands:
        return op if op.regions or op.has_trait(Ordered) else form_of(op)
    if type(op) is ConstantOp and not op.properties and TENSOR.accepts(op.attr("value")):
        types = [result.type for result in op.results]
        return op.weight.dtype, op.weight.shape, *op.attributes, *types
    return op


def _check_sizes(graph: GraphOp, ops: Iterable[Op]) -> None:
    """Check that every size can be worked out when the graph runs.

    Symbols come from an earlier value's type, and shardings and per-rank sizes fit the mesh.
    """
    known: set[str] = set()
    seen: set[object] = set()
    axes = graph.axes

    def note(op: Op, kind: object) -> None:
        if kind not in seen and isinstance(kind, TensorType):
            seen.add(kind)
            _check_sharding(op, kind, axes)
            for dim in kind.shape or ():
                _check_ranks(op, dim, axes)
                # The writer can solve a sum such as `S + P` for a symbol, or says that it cannot.
                terms = dim.terms if isinstance(dim, Polynomial) else ()
                known.update(t[0].name for t in terms if len(t) == 1 and not t[0].args)

    for value in graph.block.args:
        note(graph, value.type)
    for op in ops:
        for attribute in op.attributes.values():
            if isinstance(data := getattr(attribute, "data", None), PerRank | tuple):
                _check_ranks(op, data, axes)
        for dim in _computed_sizes(op, seen):
            if isinstance(dim, Expr) and (missing := symbols(dim) - known):
                raise op.error(f"no earlier value has the size {min(missing)}")
        for value in (*op.results, *(arg for region in op.regions for arg in region.block.args)):
            note(op, value.type)


def _computed_sizes(op: Op, seen: set[object]) -> tuple[object, ...]:
    """The sizes that the written model must compute for this op."""
    if isinstance(op, DimsOp):
        return op.values
    implied = op.get_trait(ShapeInType)
    is_new = implied and implied.index == len(op.operands) and op.results[0].type not in seen
    return stated_dims(op.results[0]) if is_new else ()


def _check_sharding(op: Op, kind: TensorType, axes: Mapping[str, int]) -> None:
    if (sharding := kind.sharding) is None:
        return
    axis = sharding.mesh_axis
    for ranks in [cut.ranks for _, cut in sharding.cuts] or [axes.get(axis, 2)]:
        if axes.get(axis) != ranks:
            raise op.error(f"{kind} needs a mesh with {axis} = {ranks}")


def _check_ranks(op: Op, value: Any, axes: Mapping[str, int]) -> None:
    if isinstance(value, PerRank):
        if axes.get(value.axis) != len(value.values):
            count = len(value.values)
            raise op.error(f"{value} needs a mesh with {value.axis} = {count}")
        value = value.values
    for item in cast("tuple[Any, ...]", value) if isinstance(value, tuple) else ():
        if type(item) is not int:
            _check_ranks(op, item, axes)
