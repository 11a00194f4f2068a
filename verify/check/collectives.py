"""What a collective needs of its partners' operands, and what it leaves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...base.parts import Classes, Parts, classes_of, joined, merge, ranges_of, select
from ...base.reshaping import Sizes, is_unit
from ...runtime.collectives import Collective
from .findings import Fault
from .step import Step
from .terms import as_own, opaque, unreduced
from .values import REPEATED, Value, Zeros, describe, is_unknown, own_values, product, settled

Groups = Sequence[tuple[int, ...]]
"""Each rank's group, in the order of its members."""


def exchange(step: Step, calls: Sequence[Collective]) -> Value:
    """`calls` has what each rank asks for, with ranks counted within the stage."""
    x, call, groups = step[0], calls[0], [each.group for each in calls]
    _check_partners(step, calls)
    if x.sizes is None or call.kind in ("gather", "reduce", "scatter"):
        step.doubt(f"what this {call.kind} leaves on each rank cannot be followed")
        return opaque(step, "it is a collective")[0]
    x = x._replace(numbers=None, within=None, pieces=())
    if len(call.group) == 1:
        return x
    if call.kind == "broadcast":
        _check_same_parts(x, groups, range(x.ndim), call)
        return _merged(x, groups)
    if call.kind in ("all_reduce", "reduce_scatter"):
        _check_same_parts(x, groups, range(x.ndim), call)
        total = _reduced(x, groups, call)
        mine = [group.index(rank) for rank, group in enumerate(groups)]
        return total if call.kind == "all_reduce" else _piece(total, mine, len(call.group))
    if x.partial and _varies(x.partial, groups):
        if x.of_weights or call.kind != "all_gather" or not is_unit(x.known_sizes[0]):
            raise unreduced(x, f"an {call.kind} does not add its terms")
        # The ranks' statistics are stacked, and each rank merges them itself.
        x = as_own(x)
    return _gathered(x, groups, call) if call.kind == "all_gather" else _exchanged(x, groups)


def _check_partners(step: Step, calls: Sequence[Collective]) -> None:
    x = step[0]
    for rank, call in enumerate(calls):
        for other in call.group:
            if (theirs := calls[other]) != call:
                message = f"runs {_said(call)}, but rank {other} of its stage runs {_said(theirs)}"
                raise Fault(f"{message}, so they hang", rank)
            if x.sizes and x.shape(other) != x.shape(rank):
                shapes = f"{list(x.shape(rank))}, but its partner {list(x.shape(other))}"
                raise Fault(f"gives its {call.kind} the shape {shapes}", rank)
        if call.kind in ("all_to_all", "reduce_scatter") and x.sizes is not None:
            length = x.shape(rank)[0] if x.sizes else 1
            if length % len(call.group) and not is_unknown(length):
                raise Fault(f"its {call.kind} cannot divide {length} rows evenly", rank)
    groups = [call.group for call in calls]
    has_unknown = any(is_unknown(n) for lengths in x.sizes or () for n in lengths)
    if has_unknown and any(_varies(parts.classes, groups) for parts in x.own):
        step.doubt("the data decides its shape, which may differ between the ranks")


def _said(call: Collective) -> str:
    reduction = f" ({call.reduction})" * (call.reduction != "none")
    return f"{call.kind}{reduction} among {list(call.group)}"


def _varies(classes: Classes, groups: Groups) -> bool:
    return any(classes[other] != classes[group[0]] for group in groups for other in group)


def _check_same_parts(x: Value, groups: Groups, axes: Sequence[int], call: Collective) -> None:
    for axis in axes:
        if (parts := x.parts(axis)) and _varies(parts.classes, groups):
            message = (
                f"holds {describe(parts.held[0])} of axis {axis}, and its partners other parts"
            )
            raise Fault(f"{message}: {_said(call)} has the wrong group", certain=x.of_weights)


def _shared(classes: Classes, groups: Groups) -> Classes:
    return classes_of(frozenset(classes[other] for other in group) for group in groups)


def _merged(x: Value, groups: Groups) -> Value:
    """What is left of the ranks' differences once the members of each group are alike."""
    own = (
        own_values(_shared(parts.classes, groups)) if _varies(parts.classes, groups) else parts
        for parts in x.own
    )
    partial = x.partial and product(_shared(x.partial, groups))
    return settled(
        x._replace(own=tuple(own), partial=partial, of_weights=x.of_weights and bool(partial))
    )


def _reduced(x: Value, groups: Groups, call: Collective) -> Value:
    # The ranks' means may be averaged, but not their products with the parts of a weight.
    adds = call.reduction == "sum" or (call.reduction == "avg" and not x.of_weights)
    if not adds and x.partial and _varies(x.partial, groups):
        raise unreduced(x, f"its reduction is {call.reduction}")
    if x.looked_up and (x.route is None or _varies(x.route.classes, groups)):
        if x.zeros is not Zeros.OTHERS_ROWS:
            message = "sums looked-up rows that are not 0 on the ranks that do not answer for them"
            raise Fault(message, certain=False)
        if not (x.route and any(_shared(x.route.classes, groups))):
            x = x._replace(looked_up=False, zeros=Zeros.NOWHERE)
    terms = product(x.partial, *(parts.classes for parts in x.own)) or (0,) * len(groups)
    for rank, group in enumerate(groups):
        givers = [other for other in group if all(parts.held[other] for parts in x.own)]
        is_repeated = len({terms[other] for other in givers}) < len(givers)
        if call.reduction == "sum" and is_repeated and x.zeros is not Zeros.EVERYWHERE:
            message = f"sums over the ranks {list(group)}, which hold equal copies and not terms"
            raise Fault(
                f"{message}: the value is reduced twice, or over the wrong group",
                rank,
                certain=x.is_whole,
            )
    return _merged(x, groups)


def _with_rows(x: Value, parts: Parts | None, lengths: Sequence[int]) -> Value:
    sizes: Sizes = (tuple(lengths), *x.known_sizes[1:])
    return x._replace(sizes=sizes, axes=(parts, *x.axes[1:]))


def _piece(x: Value, indices: Sequence[int], count: int) -> Value:
    """One of `count` equal pieces of axis 0 on each rank."""
    lengths = [length // count for length in x.known_sizes[0]]
    picks = tuple(joined([(i * n, i * n + n)]) for i, n in zip(indices, lengths, strict=True))
    parts = select(x.parts(0) or Parts.whole(x.known_sizes[0]), picks)
    return settled(_with_rows(x, replace(parts, kind="part" if x.parts(0) else "slots"), lengths))


def _from_all(parts: Parts, groups: Groups) -> Parts:
    held = (joined(span for m in group for span in parts.compact.held[m]) for group in groups)
    return Parts(parts.compact.size, tuple(held), "gathered")


def _gathered(x: Value, groups: Groups, call: Collective) -> Value:
    _check_same_parts(x, groups, range(1, x.ndim), call)
    parts, lengths = x.parts(0), x.known_sizes[0]
    own = [each for each in x.own if _varies(each.classes, groups)]
    if not (parts and _varies(parts.classes, groups)):
        if not own and not x.stored and x.axes[0] is not REPEATED:
            message = f"gathers from the ranks {list(call.group)}, which hold equal copies"
            raise Fault(
                f"{message}: the value is gathered twice, or over the wrong group", certain=False
            )
        x, parts = x._replace(own=(*x.own, *filter(None, [parts]))), None
        if named := next((each for each in own if each.kind == "part"), None):
            heads = Parts(max(named.order) + 1, tuple(ranges_of([n]) for n in named.order))
            parts = merge(heads, Parts.whole(lengths))
    if parts and any(
        [parts.order[m] for m in group] != sorted(parts.order[m] for m in group)
        and group != tuple(sorted(group))
        for group in groups
    ):
        raise Fault(
            f"gathers the parts in the order of the ranks {list(call.group)}", certain=False
        )
    whole = parts and _from_all(parts, groups)
    return _merged(_with_rows(x, whole, [n * len(call.group) for n in lengths]), groups)


def _exchanged(x: Value, groups: Groups) -> Value:
    """Rows that were sent by their experts' ids come back, so they no longer depend on a route."""
    count = len(groups[0])
    mine = [group.index(rank) for rank, group in enumerate(groups)]
    pieces: list[Value] = []
    for source in range(count):
        senders = [(group[source],) for group in groups]
        axes = [
            _from_all(parts, senders)
            if parts in x.placed and _varies(parts.classes, groups)
            else parts
            for parts in x.axes[1:]
        ]
        sent = _merged(x._replace(axes=(x.axes[0], *axes)), groups)
        pieces.append(_piece(sent, mine, count))
    kept = (
        p if p and p in x.placed and not _varies(p.classes, groups) else None for p in x.axes[1:]
    )
    classes = product(classes_of(mine), *(_shared(each.classes, groups) for each in x.own))
    own = [own_values(classes)] if classes else []
    y = x._replace(axes=(None, *kept), own=tuple(own), looked_up=False, zeros=Zeros.NOWHERE)
    return settled(y)._replace(pieces=tuple(pieces))
