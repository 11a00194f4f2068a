"""The edits with which the reducer makes a module smaller. They do not preserve results."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeVar, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Region, SSAValue

from ..base.conditions import condition_fault
from ..base.dims import as_symbol, symbols
from ..base.weights import Random, Stored
from ..ir.core_ops import ConstantOp, DimsOp
from ..ir.edit import erase, is_unused, replace, used_symbols
from ..ir.graph import GraphOp, ReturnOp, block_ops, graph_of, graphs, walk
from ..ir.names import Namer, name_of, set_name
from ..ir.op import Op
from ..ir.types import NONE, stated_dims, value_type

T = TypeVar("T")


@dataclass(frozen=True)
class Edit(Generic[T]):
    targets: Callable[[ModuleOp], list[T]]
    """Where it can be made, in the order of the text."""
    apply: Callable[[T], None]


def _ops(keep: Callable[[Op], object]) -> Callable[[ModuleOp], list[Op]]:
    return lambda module: [op for each in graphs(module) for op in walk(each.block) if keep(op)]


def _computes(op: Op) -> bool:
    return not isinstance(op, ReturnOp | ConstantOp | DimsOp)


def _make_input(graph: GraphOp, value: SSAValue) -> None:
    """Hand the uses of `value` to a new input. If it is an output, `repair` drops that."""
    if value.first_use is not None:
        name = Namer(name_of(each) or "" for each in graph.block.args).fresh(name_of(value) or "x")
        new = graph.block.insert_arg(value.type, len(graph.block.args))
        value.replace_all_uses_with(new)
        set_name(new, name)


def _cut_out(op: Op) -> None:
    for result in op.results:
        _make_input(cast("GraphOp", graph_of(op)), result)
    erase(op)


def _like_result(op: Op) -> SSAValue | None:
    """An operand that can stand for the op's only result."""
    return next((x for x in op.operands if (x.type,) == tuple(op.result_types)), None)


def _bypass(op: Op) -> None:
    replace(op, [_like_result(op)])


def _regions(module: ModuleOp) -> list[Region]:
    return [region for graph in graphs(module) for op in graph.ops for region in op.regions]


def _hoist(region: Region) -> None:
    """Put a region's ops in the place of the op that has it."""
    owner = region.parent_op()
    if owner is None or not isinstance(graph := owner.parent_op(), GraphOp):
        return  # Another of its regions has taken the place.
    for argument in region.block.args:
        _make_input(graph, argument)
    for op in block_ops(region.block)[:-1]:
        op.detach()
        graph.block.insert_op_before(op, owner)
    _cut_out(cast("Op", owner))


def _remove_graph(graph: GraphOp) -> None:
    for each in graphs(cast("ModuleOp", graph.parent_op())):
        each.stage = None
    erase(graph)


def _attributes(module: ModuleOp) -> list[tuple[GraphOp, str]]:
    return [(graph, name) for graph in graphs(module) for name in graph.attrs if name != "sym_name"]


def _reads_floats_from_a_file(op: Op) -> bool:
    if not isinstance(op, ConstantOp) or not op.weight.dtype.is_float:
        return False
    is_stored = any(isinstance(leaf, Stored) for leaf in op.weight.leaves())
    return is_stored and all(type(size) is int for size in op.weight.shape)


def _randomise(op: Op) -> None:
    weight = op.attr("value")
    seed = block_ops(cast("Any", op.parent)).index(op)
    op.set_attr("value", Random(weight.dtype, weight.shape, seed))


EDITS: Final[tuple[Edit[Any], ...]] = (
    Edit(graphs, _remove_graph),
    Edit(_attributes, lambda target: target[0].set_attr(target[1], None)),
    Edit(_ops(_computes), _cut_out),
    Edit(_regions, _hoist),
    Edit(_ops(lambda op: _computes(op) and _like_result(op)), _bypass),
    Edit(_ops(lambda op: isinstance(op, ConstantOp | DimsOp)), _cut_out),
    Edit(_ops(_reads_floats_from_a_file), _randomise),
)


def repair(graph: GraphOp) -> None:
    """After edits, return what nothing reads, and drop the constants and ports that are idle."""
    for op in reversed(list(walk(graph.block))):
        if is_unused(op) and (op.parent is not graph.block or not _computes(op)):
            erase(op)
    _choose_outputs(graph)
    _drop_idle_inputs(graph)
    ranks = {name_of(value) or "": len(stated_dims(value)) for value in graph.block.args}
    graph.conditions = tuple(text for text in graph.conditions if not condition_fault(text, ranks))
    ports = {*ranks, *graph.terminator.names}
    for name in ("split", "interleaved", "roles"):
        kept = {port: how for port, how in graph.attr(name, {}).items() if port in ports}
        graph.set_attr(name, kept or None)


def _choose_outputs(graph: GraphOp) -> None:
    end = graph.terminator
    declared = zip(end.operands, end.names, end.types, strict=True)
    outputs = [each for each in declared if isinstance(each[0].owner, Op)]
    for op in graph.ops:
        if all(result.first_use is None for result in op.results):
            results = (result for result in op.results if result.type != NONE)
            outputs += [(result, name_of(result) or "y", value_type(result)) for result in results]
    namer = Namer(name_of(value) or "" for value in graph.block.args)
    names = [namer.fresh(name) for _, name, _ in outputs]
    erase(end)
    graph.block.add_op(ReturnOp.of([o[0] for o in outputs], names, [o[2] for o in outputs]))


def _drop_idle_inputs(graph: GraphOp) -> None:
    """An input that nothing reads stays if it alone has some size as a dim of its own."""

    def defined_by(values: Iterable[SSAValue]) -> set[str | None]:
        return {as_symbol(dim) for value in values for dim in stated_dims(value) if dim is not None}

    read = [value for value in graph.block.args if value.first_use is not None]
    wanted = {name for op in walk(graph.block) for name in used_symbols(op)}
    wanted |= {name for value in read for dim in stated_dims(value) for name in symbols(dim)}
    wanted -= defined_by(read)
    for value in [each for each in graph.block.args if each.first_use is None]:
        if wanted.isdisjoint(defined_by([value])):
            graph.block.erase_arg(value)
        wanted -= defined_by([value])
