"""The plan file, which ties the ranks' models together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Final, cast

from ..ir.graph import GraphOp
from .legalize import find_function
from .program import Program

FORMAT: Final = 1

SECTIONS: Final[Mapping[str, str]] = {"memory": "schedule:memory_section"}
"""Further keys of the plan. Each is written if the lowered graph has an attribute of that name.

The value is a `module:function` of this package. It takes the graph and its `Program`, whose
`names` are those in the files, and returns JSON data.
"""


def needs_plan(graph: GraphOp) -> bool:
    return graph.mesh.ranks > 1 or any(key in graph.attributes for key in SECTIONS)


def make_plan(graph: GraphOp, program: Program, ranks: Sequence[str]) -> dict[str, Any]:
    plan: dict[str, Any] = {"format": FORMAT, "ranks": list(ranks)}
    plan["mesh"] = dict(graph.mesh.axes)
    if "devices" in graph.attributes:
        plan["devices"] = graph.attr("devices")
    plan["split"] = _split(graph, {*map(program.names.get, graph.block.args)})
    for key, function in SECTIONS.items():
        if key in graph.attributes:
            plan[key] = find_function(function)(graph, program)
    return plan


def _split(graph: GraphOp, inputs: set[str | None]) -> dict[str, Any]:
    entries, mesh = graph.attr("split", {}), graph.mesh
    if not isinstance(entries, Mapping):
        raise graph.error("split must map names to {axis, over, ranges}")
    positions = [mesh.position(rank) for rank in range(mesh.ranks)]
    interface = inputs | set(graph.terminator.names)
    found: dict[str, Any] = {}
    for name, entry in cast("Mapping[str, Any]", entries).items():
        if name not in interface:
            raise graph.error(f'split names "{name}", which is neither an input nor an output')
        if not _is_split(entry, mesh.axes):
            raise graph.error(
                f'the split of "{name}" needs an axis, a mesh axis to be over, and for each '
                "position on that a list of [start, stop] ranges"
            )
        ranges = [entry["ranges"][position[entry["over"]]] for position in positions]
        found[name] = {"axis": entry["axis"], "over": entry["over"], "ranges": ranges}
    return found


def _is_split(entry: Any, axes: Mapping[str, int]) -> bool:
    try:
        spans = [span for ranges in entry["ranges"] for span in ranges]
        numbers = [entry["axis"], *(end for span in spans for end in span)]
        return (
            len(entry["ranges"]) == axes[entry["over"]]
            and all(type(number) is int for number in numbers)
            and all(0 <= start <= stop for start, stop in spans)
        )
    except (KeyError, TypeError, ValueError):
        return False
