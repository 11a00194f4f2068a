"""Ops that take graphs."""

from __future__ import annotations

from typing import Any

from xdsl.ir import Block, Region

from ....base.dtypes import DType
from ....ir.builder import Builder
from ....ir.graph import ReturnOp
from ..aliases import Cell
from ..call import Operand, Value
from ..importer import ImporterCall
from ..program import Graph
from ..registry import register_converter


@register_converter("higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast")
def inline(c: ImporterCall, *arguments: Any) -> None:
    """Autocast needs nothing more: the types that it chose are recorded in the body."""
    position = next(i for i, argument in enumerate(arguments) if isinstance(argument, Graph))
    importer = c.importer
    results = importer.inline(arguments[position], c.node.args[position + 1 :], importer.block)
    for name, result in zip(c.node.results, results, strict=False):
        if name is not None:
            importer.scope[name] = result


@register_converter("higher_order.cond")
def cond(
    c: ImporterCall, predicate: Operand, if_true: Graph, if_false: Graph, operands: Any
) -> list[Value]:
    regions: dict[str, Region] = {}
    for name, graph in (("then_branch", if_true), ("else_branch", if_false)):
        block = Block()
        results = c.importer.inline(graph, c.node.args[3], block)
        builder = Builder(block, c.location)
        with c.importer.inside(block):
            values = [r.read() if isinstance(r, Cell) else builder.dims(r) for r in results]
        block.add_op(ReturnOp.of([builder.op("Identity", value) for value in values]))
        regions[name] = Region(block)
    condition = c.reshape(c.tensor(predicate, DType.BOOL), [])
    types = [kind for kind in c.types if kind is not None]
    return list(c.create("If", [condition], results=types, regions=regions).results)
