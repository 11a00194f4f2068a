"""Edits that passes share: replacing values, and removing dead and repeated ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

from xdsl.ir import Block, SSAValue, Use

from ..base.dims import Expr, as_symbol, symbols
from .builder import Builder
from .graph import GraphOp, block_ops, walk
from .op import Op
from .traits import Ordered, is_repeatable
from .types import stated_dims


def erase(op: Op) -> None:
    """Remove an op whose results are unused."""
    assert op.parent is not None
    op.parent.erase_op(op)


def replace(op: Op, values: Sequence[SSAValue | None]) -> None:
    """Put `values` in place of the op's results, and remove it. Unnamed values take the names."""
    for old, new in zip(op.results, values, strict=False):
        if new is not None:
            old.replace_all_uses_with(new)
    erase(op)


def redirect(uses: Iterable[Use], value: SSAValue) -> None:
    """Make these uses read `value`. List them before building a `value` that is itself a use."""
    for use in uses:
        use.operation.operands[use.index] = value


def insert_after(value: SSAValue, build: Callable[[Builder], SSAValue]) -> SSAValue:
    """Build a value just after the definition of `value`, and hand it all the uses there were."""
    uses = list(value.uses)
    redirect(uses, new := build(Builder.after(value)))
    return new


def is_unused(op: Op) -> bool:
    """Whether nothing reads the op's results, and it is not there for its own sake."""
    for result in op.results:
        if result.first_use:
            return False
    return not op.has_trait(Ordered)


def used_symbols(op: Op) -> Iterator[str]:
    """The symbols in an op's result types and in its lists of sizes, such as `onnx.dims` has."""
    sizes = [dim for result in op.results for dim in stated_dims(result)]
    for name in ("values", "sizes"):
        if name in op.attributes and isinstance(listed := op.attr(name), tuple):
            sizes += cast("tuple[Any, ...]", listed)
    for dim in sizes:
        if isinstance(dim, Expr):
            yield from symbols(dim)


def symbol_sources(graph: GraphOp) -> dict[str, tuple[SSAValue, int]]:
    """For each symbol, the first value and axis that have it: where its size can be read."""
    sources: dict[str, tuple[SSAValue, int]] = {}
    seen: set[object] = set()

    def note(values: Sequence[SSAValue]) -> None:
        for value in values:
            if value.type in seen:
                continue
            seen.add(value.type)
            for axis, dim in enumerate(stated_dims(value)):
                if isinstance(dim, Expr) and (name := as_symbol(dim)) is not None:
                    sources.setdefault(name, (value, axis))

    note(graph.block.args)
    for op in walk(graph.block):
        note(op.results)
        for region in op.regions:
            note(region.block.args)
    return sources


def remove_dead(graph: GraphOp) -> None:
    """Remove the ops that no output needs, for their values or for a size that they determine."""
    defines: dict[object, set[str]] = {}
    for name, (value, _) in symbol_sources(graph).items():
        if isinstance(value.owner, Op):
            defines.setdefault(value.owner, set()).add(name)
    live: set[str] = set()

    def sweep(block: Block) -> None:
        for op in reversed(block_ops(block)):
            if is_unused(op) and live.isdisjoint(defines.get(op, ())):
                erase(op)
                continue
            for region in op.regions:
                sweep(region.block)
            if defines:
                live.update(used_symbols(op))

    sweep(graph.block)


def merge_duplicates(block: Block, only: Callable[[Op], bool] | None = None) -> None:
    """Keep the first of the ops that compute the same thing."""
    seen: dict[object, Op] = {}
    for op in block_ops(block):
        for region in op.regions:
            merge_duplicates(region.block, only)
        if (only is not None and not only(op)) or not is_repeatable(op):
            continue
        types = [result.type for result in op.results]
        key = (op.kind, *map(id, op.inputs), frozenset(op.attributes.items()), *types)
        if (first := seen.setdefault(key, op)) is not op:
            replace(op, first.results)
