"""The reshard planner: the cheapest collectives that take a value from one sharding to others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Final, NamedTuple

from xdsl.ir import SSAValue

from ...dialects.collective.ops import (
    AllGatherOp,
    AllReduceOp,
    AllToAllOp,
    MeshOp,
    ReduceScatterOp,
    ShardOp,
    SliceOp,
    ToPartialOp,
)
from ...ir.builder import Builder
from ...ir.edit import erase, merge_duplicates, replace
from ...ir.graph import GraphOp
from ...ir.query import producer, users
from ...ir.sharding import Sharding
from ...ir.types import type_of
from ..analysis.cost import TYPICAL_SIZE, Cost, exchange
from ..analysis.cuts import Cuts, align, can_gather, contains, handed_over, largest_part
from ..analysis.sizes import Sizes
from .annotations import annotations_in, is_annotation
from .stage import held_as

_SIZES: Final = Sizes({}, TYPICAL_SIZE)


class Route(NamedTuple):
    """A collective, or none, and what it leaves each rank. The rest needs no communication."""

    collective: type[MeshOp] | None
    gives: Cuts
    cost: Cost


def routes(held: Sharding, need: Sharding, size: int, ranks: int) -> Iterator[Route]:
    """The ways to have `need` of a value of `size` bytes. Parts travel padded to the largest."""

    def moving(share: float) -> Cost:
        return exchange(round(size * ranks * share), ranks, reduces=False)

    if held == need or (need.partial and not held.partial and can_gather(held.cuts)):
        yield Route(None, held.cuts, Cost())
    elif held.partial:
        yield Route(AllReduceOp, (), exchange(size, ranks, reduces=True))
        for axis, new in need.cuts:
            yield Route(ReduceScatterOp, ((axis, new),), moving(largest_part(new)))
    elif contains(held.cuts, need.cuts):
        yield Route(None, held.cuts, Cost())
    elif can_gather(held.cuts):
        [(source, old)] = held.cuts
        yield Route(AllGatherOp, (), moving(largest_part(old)))
        for axis, new in need.cuts:
            if axis != source:
                share = largest_part(old) * largest_part(new)
            elif (common := align(old, new)) is not None:
                share = float(handed_over(*common[:2]).mean(axis=2).max())
            else:
                continue
            yield Route(AllToAllOp, ((axis, new),), moving(share))


@lru_cache(maxsize=1 << 10)
def cheapest(held: Sharding, needs: tuple[Sharding, ...], size: int, ranks: int) -> Sequence[Route]:
    """A route for each need, or none if there is no way. One whole copy may serve them all."""

    def seconds(chosen: Sequence[Route]) -> float:
        return sum((route.cost for route in dict.fromkeys(chosen)), Cost()).seconds()

    options = [list(routes(held, need, size, ranks)) for need in needs]
    if not all(options):
        return ()
    shared = [each[0] for each in options]
    apart = [min(each, key=lambda route: route.cost.seconds()) for each in options]
    return min(shared, apart, key=seconds)


def reshard(graph: GraphOp, mesh_axis: str, *, only_reductions: bool = False) -> None:
    """Replace the `collective.shard` ops, whose types say what is held and what is needed."""
    changes: dict[SSAValue, list[ShardOp]] = {}
    for op in annotations_in(graph, mesh_axis):
        if not only_reductions or (_held(op.x, mesh_axis).partial and not type_of(op.y).sharding):
            changes.setdefault(op.x, []).append(op)
    for ops in changes.values():
        _reshard_value(ops, mesh_axis, graph.axes[mesh_axis])
    merge_duplicates(graph.block, only=lambda op: isinstance(op, MeshOp | ShardOp))


def reduction_of(value: SSAValue, mesh_axis: str) -> AllReduceOp | None:
    """The all-reduce over all of the mesh axis that gives `value`, from a partial value."""
    op = producer(value)
    if isinstance(op, AllReduceOp) and (op.over, op.group) == (mesh_axis, None):
        return None if op.reduce == "avg" else op
    return None


def _held(value: SSAValue, mesh_axis: str) -> Sharding:
    return type_of(value).sharding or Sharding(mesh_axis)


def _reshard_value(changes: Sequence[ShardOp], mesh_axis: str, ranks: int) -> None:
    """An all-reduce that only these changes read is planned again with them."""
    value, needs = changes[0].x, tuple(_held(op.y, mesh_axis) for op in changes)
    held, total = _held(value, mesh_axis), reduction_of(value, mesh_axis)
    if total is not None and all(is_annotation(op, mesh_axis) for op in users(value)):
        value, held = total.x, Sharding(mesh_axis, (), total.reduce)
    if not (chosen := cheapest(held, needs, _SIZES(value), ranks)):
        raise changes[0].error(f"cannot gather {value.type}: its parts must cover one axis")
    for op, need, route in zip(changes, needs, chosen, strict=True):
        replace(op, [_follow(Builder(op), value, held, route, need)])
    if total is not None and total.y.first_use is None:
        erase(total)


def _follow(
    builder: Builder, x: SSAValue, held: Sharding, route: Route, need: Sharding
) -> SSAValue:
    def step(collective: type[MeshOp], cuts: Cuts, **attributes: object) -> SSAValue:
        attributes["over"] = held.mesh_axis
        types = [held_as(x, held.mesh_axis, cuts)]
        return builder.create(collective.name, [x], attributes, types).results[0]

    collective, have, _ = route
    source, target = (min(dict(cuts), default=None) for cuts in (held.cuts, have))
    if collective is AllGatherOp:
        x = step(AllGatherOp, have, axis=source)
    elif collective is AllToAllOp:
        x = step(AllToAllOp, have, split_axis=target, concat_axis=source)
    elif collective is not None:
        how = {} if target is None else {"axis": target}
        x = step(collective, have, reduce=None if held.partial == "sum" else held.partial, **how)
    if need.partial and need != held:
        types = [held_as(x, held.mesh_axis, (), need.partial)]
        return builder.create(ToPartialOp.name, [x], {"over": held.mesh_axis}, types).results[0]
    for axis, cut in need.cuts:
        if dict(have).get(axis) != cut:
            have = tuple(sorted({**dict(have), axis: cut}.items()))
            x = step(SliceOp, have, axis=axis)
    return x
