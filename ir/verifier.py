"""Checks a module, and reports the first fault as an error at the op that has it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ..base.errors import MeshwrightError, Place
from .graph import GraphOp, ReturnOp, block_ops, walk
from .names import name_of
from .op import Op
from .query import form_of
from .size_checks import check_sizes
from .traits import Hook, Ordered
from .validation import check_properties, verify_op


class ChecksGraph(Hook[Callable[[GraphOp], None]]):
    """A check of the whole graph, which runs once if some op of the graph has it."""


def verify(module: ModuleOp) -> None:
    for op in module.ops:
        if not isinstance(op, GraphOp):
            name, place = (op.spelling(), op.place) if isinstance(op, Op) else (op.name, Place())
            raise MeshwrightError(f"{name} must be inside an onnx.graph", place)
        verify_graph(op)


def verify_graph(graph: GraphOp) -> None:
    if len(graph.regions) != 1 or len(graph.regions[0].blocks) != 1:
        raise graph.error("needs one region with one block")
    verify_op(graph)
    _verify_block(graph, graph.block, set(), set())
    check_sizes(graph)
    names = graph.terminator.names
    if len(set(names)) != len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise graph.terminator.error(f'two outputs are named "{repeated}"; rename one with `as`')
    classes = dict.fromkeys(map(type, walk(graph.block)))
    for check in dict.fromkeys(cls.get_trait(ChecksGraph) for cls in classes):
        if check is not None:
            check.function(graph)


def _verify_block(owner: Op, block: Block, visible: set[SSAValue], forms: set[Hashable]) -> None:
    """`forms` are those verified so far: the layers of a model repeat themselves."""
    defined: list[SSAValue] = list(block.args)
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
        if not visible.issuperset(op.operands):
            late = next(value for value in op.operands if value not in visible)
            raise op.error(f"%{name_of(late) or '?'} is used before its definition")
        for region in op.regions:
            if len(region.blocks) != 1:
                raise op.error("a region needs exactly one block")
            _verify_block(op, region.block, visible, forms)
        if op.regions or not op.operands or op.has_trait(Ordered):
            verify_op(op)
        elif (form := form_of(op)) not in forms:
            verify_op(op)
            forms.add(form)
        defined += op.results
        visible.update(op.results)
    visible.difference_update(defined)
