"""The check that every save runs."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Final

from xdsl.dialects.builtin import ModuleOp

from ...base.errors import Diagnostic, MeshwrightError
from ...ir.graph import graphs
from . import PlanFault, check_plan

_MOST_RANKS: Final = 64


def is_worth_checking(module: ModuleOp) -> bool:
    """Whether passes have divided the model, and nothing else has.

    A program with collectives of its own may mean what would be a fault in a pass's work.
    """
    every = graphs(module)
    axes = [(graph, axis) for graph in every for axis, size in graph.axes.items() if size > 1]
    by_passes = all(axis in (*graph.divided, *graph.experts) for graph, axis in axes)
    return bool(axes) and by_passes and all(graph.mesh.ranks <= _MOST_RANKS for graph in every)


def refuse_faults(plan: Path) -> Diagnostic | None:
    """Only what is wrong however the graphs are read stops a save. Any other fault is returned."""
    try:
        check_plan(plan, quickly=True)
    except PlanFault as fault:
        place = replace(fault.place, file=fault.place.file and Path(fault.place.file).name)
        if not fault.certain:
            return Diagnostic("warning", f"{fault.message}; use --verify to be sure", place)
        message = (
            f"{fault.message}. The compiler is at fault, so nothing was written; "
            "--no-check writes the files all the same"
        )
        raise MeshwrightError(message, place) from None
    return None
