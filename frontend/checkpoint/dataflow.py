"""What a decoder's graph shows about it: the states that matter, its longest sequence, padding."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Final

from xdsl.ir import BlockArgument, SSAValue

from ...base.dims import symbols
from ...base.dtypes import DType
from ...base.plan import StatePair
from ...ir.core_ops import DimsOp
from ...ir.edit import erase, remove_dead, symbol_sources, used_symbols
from ...ir.graph import GraphOp, ReturnOp, walk
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import dims_of, ints_of, known_shape, producer, weight_of
from ...ir.traits import Elementwise, MovesData
from ...ir.types import dtype_of
from .conditions import LENGTH, PAST, SOURCE

_LOOKUPS: Final = ("Gather", "GatherND", "GatherElements")


def inputs_of(graph: GraphOp) -> dict[str, BlockArgument]:
    return {name_of(value) or "": value for value in graph.block.args}


def keep_outputs(graph: GraphOp, names: Collection[str]) -> None:
    """Remove the other outputs, and the ops that only they need."""
    old = graph.terminator
    kept = {n: value for n, value in zip(old.names, old.operands, strict=True) if n in names}
    erase(old)
    graph.block.add_op(ReturnOp.of(list(kept.values()), list(kept)))
    remove_dead(graph)


def drop_unused_states(
    graph: GraphOp, states: Sequence[StatePair], keep: Collection[str]
) -> tuple[StatePair, ...]:
    """Remove the states that are never read, and the unused inputs that are not in `keep`."""
    inputs = inputs_of(graph)
    used = tuple(state for state in states if inputs[state.input].first_use)
    keep_outputs(graph, {"logits", *(state.output for state in used)})
    sources = symbol_sources(graph)
    sizes = {size for op in walk(graph.block) for size in used_symbols(op)}
    gives_a_size = {sources[name][0] for name in sizes & sources.keys()}
    for name, value in inputs.items():
        if not value.first_use and name not in keep and value not in gives_a_size:
            graph.block.erase_arg(value)
    return drop_unused_states(graph, used, keep) if len(used) < len(states) else used


def position_limit(graph: GraphOp) -> int | None:
    """The number of positions for which the model has a row in a table, if it looks them up.

    Positions come from an input, or from counting along the sequence.
    """
    offsets: dict[SSAValue, int] = {}
    if (positions := inputs_of(graph).get("position_ids")) is not None:
        offsets[positions] = 0
    limits: list[int] = []
    for op in graph.ops:
        if _counts_tokens(op):
            offsets[op.results[0]] = 0
        known = [offsets[value] for value in op.operands if value in offsets]
        if not known:
            continue
        if op.kind == "Gather" and op.operands[1] in offsets and weight_of(op.operands[0]):
            rows = known_shape(op.operands[0])[op.attr("axis") or 0]
            limits += [rows - known[0]] if isinstance(rows, int) else []
        elif op.kind == "Add" and any(_is_size(value, PAST) for value in op.operands):
            offsets[op.results[0]] = known[0]
        elif op.kind == "Add":
            addends = [each for value in op.operands for each in ints_of(value) or ()]
            offsets.update((op.results[0], known[0] + addend) for addend in addends[:1])
        elif op.has_trait(MovesData) and op.operands[0] in offsets:
            offsets.update(dict.fromkeys(op.results, known[0]))
    return min(limits, default=None)


def _counts_tokens(op: Op) -> bool:
    """Whether the op is a range with a number for each token, from 0 or from the past's length."""
    if op.kind != "Range":
        return False
    start, stop, step = op.operands
    starts_with_tokens = ints_of(start) == (0,) or _is_size(start, PAST)
    ends_with_tokens = _is_size(stop, SOURCE) or _mentions_length([producer(stop)])
    return starts_with_tokens and ends_with_tokens and ints_of(step) == (1,)


def _is_size(value: SSAValue, name: str) -> bool:
    return [*map(str, dims_of(value) or ())] == [name]


def allows_left_padding(graph: GraphOp, states: Sequence[StatePair]) -> bool:
    """Whether masked tokens in front of a sequence leave its results as they are.

    Padding moves each token's place in the cache. So no state may sum over tokens, and a place may
    decide only what is masked: it must be compared before it reaches any arithmetic on floats.
    """
    mask = inputs_of(graph).get("attention_mask")
    if mask is None or not mask.first_use or any(state.grows is None for state in states):
        return False
    places: set[SSAValue] = set()
    from_inputs: set[SSAValue] = set(graph.block.args)
    for op in walk(graph.block):
        if not (is_fixed := from_inputs.isdisjoint(op.operands)):
            from_inputs.update(op.results)
        if op.kind in _LOOKUPS and dtype_of(op.operands[0]) in (DType.BOOL, DType.I64):
            is_place = op.operands[0] in places  # A row of the mask is not itself a place.
        else:
            is_place = _makes_places(op, is_fixed) or not places.isdisjoint(op.operands)
        if is_place and any(dtype_of(result).is_float for result in op.results):
            return False
        if is_place:
            places.update(value for value in op.results if dtype_of(value) is not DType.BOOL)
    return True


def _makes_places(op: Op, is_fixed: bool) -> bool:
    """Whether the op counts along the sequence, computes with its length, or cuts a table to it."""
    counts = op.kind == "Range" or op.has_trait(Elementwise) or (op.kind == "Slice" and is_fixed)
    return counts and _mentions_length(map(producer, op.operands))


def _mentions_length(ops: Iterable[Op | None]) -> bool:
    sizes = (size for op in ops if isinstance(op, DimsOp) for size in op.values)
    return any(symbols(size) & {LENGTH, PAST} for size in sizes)
