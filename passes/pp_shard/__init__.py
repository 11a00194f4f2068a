"""The `pp-shard` pass."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec import structs

from ...base.errors import MeshwrightError
from ...base.shares import Shares, ranks_for
from ...dialects.collective.ops import MeshOp
from ...dialects.memory.ops import LossOp, OrderedOp, PlaceOp, UpdateOp, VariableOp
from ...ir.declined import Declined
from ...ir.graph import MAX_RANKS, GraphOp, ops_of
from ...rewrite.passes import Pass, Session
from ..canonicalize import tidy
from ..fuse_experts import FuseExperts
from .backbone import Backbone
from .balance import choose_cuts
from .cutting import cut_into_stages
from .placement import place_nodes, placed_cuts
from .profile import Profile
from .report import StagesReport


@dataclass(frozen=True)
class PpShard(Pass):
    """Cuts the model into consecutive stages (pipeline parallelism), with a graph for each.

    The stages are even in weights and in time, and meet where few bytes are live. States stay on
    their stage. Masks, positions and rotary tables are computed by each stage that reads them.
    A pipeline holds this pass back until all others but `stream-memory` have run.

    A stage's cost is the mean of its shares of the weights and of the time, at the sizes of
    `--inputs`, or else with every symbol at 8. A narrower cut is worth a stage that is up to 30%
    heavier. Each stage that reads a tied weight holds a copy, and an encoder gets as many stages as
    its decoder. No cut goes through an If, Loop or Scan, a sequence, a tensor of unknown rank or a
    quantized activation. The mesh axis varies slowest, and no other pass can share it.

    In the IR each stage is a graph with the attribute `stage`, and takes by name what earlier ones
    return. `canonicalize`, rule files and `stream-memory` work on each stage as it is. For any
    other pass the stages are joined, and cut afresh afterwards.

    over: the mesh axis.
    ranks: the number of stages; by default --ranks, else the module's mesh, else 2.
    shares: a number for each stage, as in 2,1,1; its weights and time are in proportion.
    annotate: keep the model whole, and write each node's stage as ONNX's `pipeline_stage`.
    """

    name = "pp-shard"
    makes_stages = True

    over: str = "pp"
    ranks: int | None = None
    shares: Shares = ()
    annotate: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "ranks", ranks_for(self.name, self.shares, self.ranks))
        if not (self.over.isascii() and self.over.isidentifier()):
            raise MeshwrightError(f'pp-shard: over must be a name, such as pp, not "{self.over}"')
        if self.ranks is not None and not 1 <= self.ranks <= MAX_RANKS:
            raise MeshwrightError(
                f"pp-shard: ranks must be from 1 to {MAX_RANKS}, not {self.ranks}"
            )

    def run(self, graph: GraphOp, session: Session) -> None:
        asked = self.ranks or session.ranks
        if (stage := graph.stage) is not None:
            if (self.over, asked or stage.count) != (stage.over, stage.count):
                raise MeshwrightError(
                    f"pp-shard: the model has {stage.count} stages over {stage.over} already; "
                    "start from the model without stages"
                )
            if stage.index == 0:
                session.remark(None, f"pp-shard: the model is already divided over {self.over}")
            return
        placed = max(graph.placement.values(), default=1) + 1
        count = asked or graph.axes.get(self.over, placed)
        if count == 1:
            session.warn(None, "pp-shard divided nothing: there is one rank")
            return
        self._check_axis(graph, count)
        _check_order_is_free(graph)
        tidy(graph)
        # Lowering would do this too, but could not see a block that lay on two stages.
        FuseExperts(keep=("kernels", "fixed-groups"), quiet=True).run(graph, session)
        backbone = Backbone(graph)
        profile = Profile(backbone, session.sizes)
        edges = [0, *self._cuts(profile, count, session), len(backbone.ops)]
        if self.annotate:
            place_nodes(backbone, edges)
            graph.annotated = graph.annotated or self.over
            return
        graph.set_attr("placement", None)
        stages = cut_into_stages(backbone, edges, self.over)
        if self.shares and (first := stages[0].stage) is not None:
            stages[0].stage = structs.replace(first, shares=self.shares)
        report = StagesReport.of(profile, edges, stages)
        report.tell(session, self.shares or (1,) * count)
        module = graph.parent
        assert module is not None
        module.insert_ops_before(stages, graph)
        module.erase_op(graph)

    def _cuts(self, profile: Profile, count: int, session: Session) -> list[int]:
        if profile.backbone.graph.placement and not self.shares:
            try:
                return placed_cuts(profile, count)
            except Declined as error:
                session.warn(None, f"pp-shard does not follow the model's own stages: {error}")
        return choose_cuts(profile, self.shares or (1,) * count)

    def _check_axis(self, graph: GraphOp, count: int) -> None:
        if self.annotate and graph.mesh.ranks > 1:
            raise MeshwrightError("pp-shard: annotate needs a model that is not yet divided")
        if graph.annotated and not self.annotate:
            raise MeshwrightError("pp-shard: an annotated model stays one file; add annotate")
        used = {*graph.divided, *(op.over for op in ops_of(graph, MeshOp))}
        if self.over in used or graph.ports_over(self.over):
            raise MeshwrightError(
                f"pp-shard: the model is divided over {self.over} already, and stages need ranks "
                "of their own; name another axis, as in pp-shard{over=stages}"
            )
        ranks = graph.mesh.ranks // graph.axes.get(self.over, 1) * count
        if ranks > MAX_RANKS:
            raise MeshwrightError(f"pp-shard: {ranks} ranks exceed {MAX_RANKS}")


def _check_order_is_free(graph: GraphOp) -> None:
    for op in ops_of(graph, VariableOp, UpdateOp, LossOp):
        raise op.error("pp-shard cannot cut a training step: tensors pass to later stages only")
    for op in ops_of(graph, OrderedOp):
        if not isinstance(op, PlaceOp):
            raise op.error(
                "pp-shard cannot cut a graph that has phases; let stream-memory add them"
            )
