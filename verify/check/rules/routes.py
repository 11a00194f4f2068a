"""Divided tables and stacks of experts: which ids a rank answers for, and what it gives for others.

A rank subtracts the first of its ids, looks up or multiplies, and zeroes the rows of other ranks.
Only then is the sum over the ranks the whole result.
"""

from __future__ import annotations

from typing import Final

from ....base.parts import Parts, classes_of
from ..findings import Fault
from ..step import Step
from ..values import FAR, Value, Zeros, describe, settled


def _scalars(step: Step, index: int) -> list[int] | None:
    """Each rank's one integer, where an op applies that to integers that only the data decides."""
    x, value = step.get(1 - index), step.get(index)
    if not (x and value and value.numbers and x.dtype.is_integer) or x.numbers or x.route:
        return None
    return [int(each[0]) for each in value.numbers] if {*map(len, value.numbers)} == {1} else None


def with_route(step: Step, result: Value) -> Value:
    """Ids less a number that differs between the ranks count from each rank's first id."""
    starts = _scalars(step, 1) if step.kind in ("Add", "Sub") else None
    if not starts or len(set(starts)) == 1 or (step.kind == "Add" and max(starts) > 0):
        return result
    if result.looked_up:
        raise not_reduced()
    starts = starts if step.kind == "Sub" else [-start for start in starts]
    held = (((start, min((s for s in starts if s > start), default=FAR)),) for start in starts)
    return settled(result._replace(own=(*result.own, Parts(FAR, tuple(held), "route"))))


def not_reduced() -> Fault:
    message = "reads rows of a divided table or of experts that were not summed over the ranks"
    return Fault(message, certain=False)


def with_range(step: Step, result: Value) -> Value:
    """Note for which integers a test holds."""
    tests = [value.within for value in step.operands.values()]
    if step.kind in ("Cast", "Identity"):
        return result._replace(within=tests[0])
    if step.kind == "And" and tests[0] and tests[1]:
        pairs = zip(tests[0], tests[1], strict=True)
        return result._replace(within=tuple((max(a, c), min(b, d)) for (a, b), (c, d) in pairs))
    if step.kind == "Not" and tests[0] and all(FAR in (-a, b) for a, b in tests[0]):
        return result._replace(
            within=tuple((-FAR, a) if b == FAR else (b, FAR) for a, b in tests[0])
        )
    if step.kind in _BOUNDS and (numbers := _scalars(step, 1)):
        low, high = _BOUNDS[step.kind]
        within = (
            (-FAR if low is None else n + low, FAR if high is None else n + high) for n in numbers
        )
        return result._replace(within=tuple(within))
    return result


_BOUNDS: Final = {
    "Equal": (0, 1),
    "Greater": (1, None),
    "GreaterOrEqual": (0, None),
    "Less": (None, 0),
    "LessOrEqual": (None, 1),
}


def looked_up(result: Value, route: Parts, parts: Parts) -> Value:
    """The result of using `parts` of a table or a stack for the ids in `route`."""
    for rank, ([(first, end)], ranges) in enumerate(zip(route.held, parts.held, strict=True)):
        if any(start < first or stop > end for start, stop in ranges) or min(route.held)[0][0]:
            ids = f"from {first}" + f" to {end - 1}" * (end < FAR)
            message = f"answers for the ids {ids}, but holds {describe(ranges)} of {parts.size}"
            raise Fault(message, rank)
    held = tuple(((first, min(end, parts.size)),) for [(first, end)] in route.held)
    others = [each for each in result.own if each.kind != "route"]
    return result._replace(own=(Parts(parts.size, held, "route"), *others), looked_up=True)


def with_experts(step: Step, result: Value) -> Value:
    """A product of routed rows with one expert's matrix on each rank."""
    values = step.operands.values()
    if route := next(filter(None, (value.route for value in values)), None):
        for parts in (parts for value in values if value.stored for parts in value.own):
            if parts.kind == "part" and parts.classes == route.classes:
                return looked_up(result, route, parts)
    return result


def masked(step: Step, result: Value) -> Value:
    """A Where that keeps looked-up rows on the rank that answers for them, and is 0 on the others.

    It tests the id itself, or else the number of the rank that the id belongs to.
    """
    if step.kind != "Where" or step[2].zeros is not Zeros.EVERYWHERE or not result.looked_up:
        return result
    within, route = step[0].within, step[1].route
    if not within or not route or not any(classes_of(within)):
        return result
    by_rank = tuple((n, n + 1) for n in route.order)
    for rank, ((start, stop), ids) in enumerate(zip(within, route.held, strict=True)):
        kept = ((max(start, 0), min(stop, route.size)),)
        if within != by_rank and kept != ids:
            message = f"keeps the rows of the ids {describe(kept)}, but answers for {describe(ids)}"
            raise Fault(message, rank)
    return result._replace(zeros=Zeros.OTHERS_ROWS)
