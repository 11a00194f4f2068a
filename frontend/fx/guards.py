"""The guards of a program that its types cannot say, as conditions on its inputs' shapes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...base import dims
from ...base.conditions import read_condition
from ...base.dims import Dim
from .sizes import Comparison, Sizes


class Guards(NamedTuple):
    conditions: list[str]
    """What the runner checks, as in `x.shape[0] <= 6`."""
    checked: list[str]
    """torch's guards among those, in its symbols."""
    unchecked: list[str]


def find_guards(sizes: Sizes, inputs: Mapping[str, Sequence[Dim]]) -> Guards:
    """`inputs` has each input's shape."""
    places: dict[Dim, Dim] = {
        dims.symbol(f"{name}.shape[{axis}]"): dim
        for name, shape in inputs.items()
        for axis, dim in enumerate(shape)
    }
    measured = _measured(places)

    def spelled(guard: Sequence[Comparison]) -> str:
        return " or ".join(f"{left} {relation} {right}" for left, relation, right in guard)

    def condition(guard: Sequence[Comparison]) -> str | None:
        if any(dims.symbols(left - right) - measured.keys() for left, _, right in guard):
            return None
        sides = [
            (dims.substitute(a, measured), r, dims.substitute(b, measured)) for a, r, b in guard
        ]
        text = spelled(sides).replace('"', "")
        return text if read_condition(text) else None

    found = Guards([], [], list(sizes.unread_guards))
    for guard in sizes.guards():
        if not any(map(_always_holds, guard)):
            text = condition(guard)
            found.conditions.extend([text] if text else [])
            (found.checked if text else found.unchecked).append(spelled(guard))
    # The runner compares sizes that have one name, but does not read a name such as `s0 + s1`.
    for place, dim in places.items():
        if not isinstance(dim, int) and dims.as_symbol(dim) is None:
            formula = dims.substitute(dim, measured)
            if formula != place and not dims.symbols(dim) - measured.keys():
                found.conditions.append(f"{place} == {formula}".replace('"', ""))
    return Guards(*([*dict.fromkeys(texts)] for texts in found))


def _measured(places: Mapping[Dim, Dim]) -> dict[str, Dim]:
    """Each symbol in terms of an axis whose size is the symbol, or else `a * symbol + b`."""
    measured: dict[str, Dim] = {}
    for place, dim in sorted(places.items(), key=lambda item: dims.as_symbol(item[1]) is None):
        for name, factor, offset in _as_linear(dim):
            measured.setdefault(name, (place - offset) // factor)
    return measured


def _as_linear(dim: Dim) -> Iterator[tuple[str, Dim, Dim]]:
    if len(names := dims.symbols(dim)) == 1:
        [name] = names
        offset = dims.substitute(dim, {name: 0})
        factor = dims.substitute(dim, {name: 1}) - offset
        if factor != 0 and dims.symbol(name) * factor + offset == dim:
            yield name, factor, offset


def _always_holds(comparison: Comparison) -> bool:
    """For all sizes from 2 up. torch assumes those, but what it traces suits 0 and 1 too."""
    left, relation, right = comparison
    names = dims.symbols(left - right)
    gap = dims.substitute(left - right, {name: dims.symbol(name) + 2 for name in names})
    margins = {"<": [-gap - 1], "<=": [-gap], ">": [gap - 1], ">=": [gap]}
    margins |= {"!=": [gap - 1, -gap - 1], "==": [0] if gap == 0 else []}
    return any(map(dims.is_nonnegative, margins[relation]))
