"""What a seed chooser decides."""

from __future__ import annotations

from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from ...dialects.collective.ops import ShardOp
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.sharding import Sharding
from ..analysis.cuts import Cuts
from .annotations import annotate, annotate_result


@dataclass
class ShardingPlan:
    """Which values to hold in which parts over one mesh axis. Propagation decides the others."""

    mesh_axis: str
    operands: list[tuple[Op, int, Cuts]] = field(default_factory=list[tuple[Op, int, Cuts]])
    """Ops, each with an index into its inputs. Several for one operand are met in turn."""
    results: dict[SSAValue, Cuts] = field(default_factory=dict[SSAValue, Cuts])
    """Values that all their readers find so."""
    refined: dict[ShardOp, Cuts] = field(default_factory=dict[ShardOp, Cuts])
    """The exact parts for annotations that name only an axis."""
    remarks: list[tuple[Op, str]] = field(default_factory=list[tuple[Op, str]])
    summary: list[str] = field(default_factory=list[str])
    report: object = None
    """The summary as data, for `Session.results`."""

    def write(self, graph: GraphOp) -> None:
        """Put the plan into the graph, as annotations."""
        for annotation, cuts in self.refined.items():
            annotation.axis, annotation.sharding = None, Sharding(self.mesh_axis, cuts)
        for op, index, cuts in self.operands:
            annotate(op, index, self.mesh_axis, cuts)
        for value, cuts in self.results.items():
            annotate_result(value, self.mesh_axis, cuts)
        graph.seeded = self.mesh_axis
