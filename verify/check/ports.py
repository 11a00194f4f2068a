"""What the plan says about the inputs and outputs of a stage."""

from __future__ import annotations

from collections.abc import Sequence

from ...base.groups import Groups
from ...base.parts import Parts, classes_of, in_order, joined, ranges_of
from ...base.plan import StateEntry
from ...runtime.interface import Port
from ...runtime.plan import Plan
from .findings import Fault
from .indices import check_gathered
from .rules.routes import not_reduced
from .values import Value, check_order, describe, implies, is_unknown, own_values, settled


def as_planned(plan: Plan, members: Sequence[int], name: str, kind: Value) -> Value:
    """A port of the type `kind`, held as the plan says."""
    memory, axes = plan.memory_of(members[0]), list(kind.axes)
    for first, state in memory.state.items() if memory else ():
        if name in (first, state.versions[-1]):
            return _variable(state, kind, len(members))
    if turns := plan.interleaved.get(name):
        counts = dict(
            zip((turns.starts[m] for m in members), kind.known_sizes[turns.axis], strict=True)
        )
        length = sum(counts.values())
        axes[turns.axis] = Parts(
            length, tuple(ranges_of(turns.positions(m, length)) for m in members)
        )
    if split := plan.split.get(name):
        parts = Parts(split.size, tuple(joined(split.ranges[member]) for member in members))
        if plan.trains:  # Each replica has a batch of its own, which it may use in any way.
            return settled(kind._replace(own=(parts,)))
        axes[split.axis] = parts
    return settled(kind._replace(axes=tuple(axes)))


def _variable(state: StateEntry, kind: Value, ranks: int) -> Value:
    shared = Groups.parse(str(state.shared or "all"), ranks)
    own = own_values(classes_of(shared.members(rank)[0] for rank in range(ranks)))
    if not state.sharded:
        return settled(kind._replace(own=(own,)))
    groups, [[length, *_]] = Groups.parse(str(state.sharded), ranks), kind.known_sizes
    held = tuple(((i * length, i * length + length),) for i in map(groups.index, range(ranks)))
    return settled(kind._replace(axes=(Parts(length * groups.size, held),), own=(own,)))


def check_passed(value: Value, ports: Sequence[Port]) -> Value:
    """What an earlier stage hands on must have the type that this one takes."""
    for rank, port in enumerate(ports if value.sizes is not None else ()):
        shape = value.shape(rank)
        taken = shape if port.shape is None else port.shape
        dims = zip(taken, shape, strict=False)
        fits = all(a == b or not isinstance(a, int) or is_unknown(b) for a, b in dims)
        if not fits or len(taken) != len(shape) or port.dtype not in (None, value.dtype):
            message = f"takes {port}, but an earlier stage hands on {value.dtype}{list(shape)}"
            raise Fault(message, rank)
    return value


def check_output(value: Value, planned: Value, doubts: list[str]) -> None:
    if value.partial:
        raise Fault("returns a partial sum that is not reduced", certain=value.of_weights)
    if value.looked_up:
        raise not_reduced()
    expected = [*planned.placed, *planned.own]
    for parts in (*value.own, *value.placed):
        if not any(parts.classes):
            check_gathered(parts)
            if not in_order(parts.held[0]):
                doubts.append("it still has the padding of its parts")
        elif not any(implies(each.classes, parts.classes) for each in expected):
            what = "value" if parts.kind != "part" else f"part, {describe(parts.held[0])}"
            message = f"returns its own {what}, where the plan has the same for other ranks"
            raise Fault(message, certain=False)
        for each in expected:
            check_order(parts, each, certain=True)
    for axis in range(planned.ndim if value.ndim == planned.ndim else 0):
        mine, theirs = value.parts(axis), planned.parts(axis)
        if (
            mine
            and theirs
            and mine.compact.size == theirs.size
            and mine.compact.held != theirs.held
        ):
            doubts.append(f"it may not be the part {describe(theirs.held[0])} that the plan says")
