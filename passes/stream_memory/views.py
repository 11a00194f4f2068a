"""Values computed from weights alone: transposed, cast, dequantized or gathered ones.

Such a value takes as much room as an activation, but can be made again wherever it is needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Final

from xdsl.ir import SSAValue

from ...dialects.collective.ops import MeshOp
from ...dialects.memory.ops import GatherShardsOp, UpdateOp, VariableOp
from ...dialects.memory.slots import Slot
from ...ir.core_ops import ConstantOp, DimsOp
from ...ir.edit import erase, is_unused, replace
from ...ir.factors import factors_of
from ...ir.graph import GraphOp, ReturnOp
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import producer
from ...ir.traits import MovesData, is_repeatable
from ...ir.types import dtype_of
from .tensors import is_weight

_LONGEST_CHAIN: Final = 8
_NOT_VIEWS: Final = (
    "Concat",
    "Expand",
    "Gather",
    "GatherElements",
    "GatherND",
    "Identity",
    "Split",
    "Tile",
)
"""These move data, but may enlarge it, have several results, or mark an output."""


def find_views(graph: GraphOp) -> dict[Op, SSAValue]:
    """Each op that rearranges or converts one weight or variable, with the version it reads."""
    roots: dict[SSAValue, SSAValue] = {}
    lengths: dict[SSAValue, int] = {}
    views: dict[Op, SSAValue] = {}
    for op in graph.ops:
        if is_weight(op) or isinstance(op, VariableOp | UpdateOp):
            roots[op.results[0]] = op.results[0]
            continue
        sources = [value for value in op.operands if value in roots]
        others = (value for value in op.operands if value not in roots)
        if not sources or not all(isinstance(value.owner, ConstantOp | DimsOp) for value in others):
            continue
        state = {roots[v] for v in sources if not isinstance(roots[v].owner, ConstantOp)}
        length = 1 + sum(lengths.get(value, 0) for value in sources)
        # Arithmetic on a variable is the optimizer's work, which must happen once.
        is_cheap = len(state) == 0 or (len(state) == 1 and _rearranges(op))
        if is_cheap and length <= _LONGEST_CHAIN and _can_repeat(op):
            views[op] = next(iter(state), roots[sources[0]])
            roots.update(dict.fromkeys(op.results, views[op]))
            lengths.update(dict.fromkeys(op.results, length))
    return views


def _rearranges(op: Op) -> bool:
    moves = op.has_trait(MovesData) and op.kind not in _NOT_VIEWS
    floats = [value for value in op.operands if dtype_of(value).is_float]
    return isinstance(op, GatherShardsOp) or ((moves or op.kind == "Cast") and len(floats) <= 1)


def _can_repeat(op: Op) -> bool:
    if isinstance(op, MeshOp):
        return isinstance(op, GatherShardsOp)
    factors = factors_of(op)
    return is_repeatable(op) and not (factors and factors.is_matmul)


def rebuild(reader: Op, wanted: Callable[[Op], bool], copies: dict[Op, Op]) -> list[Op]:
    """Repeat the wanted ops that feed `reader` just before it. Return the new ops.

    Ops in `copies` have a copy already, which is used again.
    """
    made: list[Op] = []
    assert reader.parent is not None
    pending = [op for op in map(producer, reader.reads()) if op and wanted(op)][::-1]
    while pending:
        op = pending[-1]
        sources = map(producer, op.operands)
        if op in copies:
            pending.pop()
        elif missing := [p for p in sources if p and p not in copies and wanted(p)]:
            pending += missing[::-1]
        else:
            copies[op] = copy = op.clone()
            copy.location = op.location
            for old, new in zip(op.results, copy.results, strict=True):
                set_name(new, name_of(old))
            _redirect(copy, copies)
            reader.parent.insert_op_before(copy, reader)
            made.append(copy)
    _redirect(reader, copies)
    return made


def _redirect(reader: Op, copies: Mapping[Op, Op]) -> None:
    for op in reader.walk():
        for index, value in enumerate(op.operands):
            if (source := producer(value)) in copies and source is not None:
                op.operands[index] = copies[source].results[source.results.index(value)]


def rebuild_views(graph: GraphOp) -> None:
    """Give each reader of a view its own, made just before it from the same version."""
    views = find_views(graph)
    overwritten: set[SSAValue] = set()
    for op in graph.ops:
        if op not in views and not isinstance(op, ReturnOp):
            rebuild(op, lambda source: source in views and views[source] not in overwritten, {})
        if isinstance(op, UpdateOp):
            overwritten.add(op.target)
    erase_unused(views)


def erase_unused(ops: Iterable[Op]) -> None:
    for op in filter(is_unused, reversed(list(ops))):
        erase(op)


def share_views(graph: GraphOp, slots: dict[Op, Slot], reach: int) -> None:
    """Merge equal views in one slot, and gathers that are read at most `reach` phases apart."""
    kept: dict[object, tuple[Op, Slot]] = {}
    for op in find_views(graph):
        key = (op.kind, *op.inputs, frozenset(op.attributes.items()), *op.result_types)
        slot = slots[op]
        first, last = kept.get(key, (op, slot))
        near = isinstance(op, GatherShardsOp) and are_neighbours(last, slot, reach)
        if first is not op and (last == slot or near):
            replace(op, first.results)
            del slots[op]
        else:
            first = op
        kept[key] = first, slot


def are_neighbours(earlier: Slot, later: Slot, reach: int) -> bool:
    if earlier.phase is None or later.phase is None:
        return False
    return 0 <= later.phase - earlier.phase <= reach
