"""The `tp-shard` pass, which also says what it divides, and why it leaves the rest whole."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from ...base.dims import on_rank
from ...base.shares import Shares, ranks_for
from ...base.wording import counted
from ...dialects.tensor.grouped import RoutedMatMulOp
from ...ir.factors import factors_of
from ...ir.graph import GraphOp, nested_ops, walk
from ...ir.op import Op
from ...ir.types import stated_dims
from ...rewrite.passes import Session
from ..analysis.cost import Costs
from ..analysis.division import LOCAL_ROLES
from ..sharding.annotations import ShardingPlan, annotation_of
from ..sharding.axis_facts import AxisFacts
from ..sharding.pipeline import ShardingPass
from ..sharding.shard_collectives import ShardCollectives
from ..sharding.shard_propagate import Policy
from . import scatters
from .balance import gist, imbalance
from .experts import RULES
from .region import Region, matmuls_behind
from .search import UNPAIRED
from .seeds import choose_regions

_NOUNS: Final = {"head": "output head", "single": "single {}", "term": "added {}"}


@dataclass(frozen=True)
class TpShard(ShardingPass):
    """Divides the weights over a mesh axis (tensor parallelism).

    A block is a row-parallel matmul with the column-parallel ones behind it, and costs one
    all-reduce. Costs decide what is divided, for a step of 8 sequences of 8 tokens on GPUs with
    fast links:

    - A block is divided, unless that slows the step down and all such blocks together are at most
      1% of a rank's share. So an adapter stays whole, and narrow experts do not.
    - A matmul that pairs with no other, such as a router, needs a collective of its own. It is
      divided if that is faster, or if a rank would otherwise be 10% over its share.
    - A convolution counts as a matmul over channels. Transposed ones stay whole.

    A norm across a divided dim costs a small all-reduce for each statistic. An all-reduce never
    moves past a division by what may be 0, or a product with what may be infinite, where the parts
    would add up to NaN. An id outside a divided table fails on every rank. All ranks take the first
    one's random values.

    over: the mesh axis.
    ranks: the axis's size; by default --ranks, else the module's mesh, else 2.
    divide: tensors to divide, each as NAME:AXIS; a name may have * and ?.
    replicate: tensors to keep whole, by name.
    hints: a Polygraphy hints file to obey.
    annotate: keep the model whole, and write the choice as ONNX's multi-device annotations.
    vocabulary: also divide the embedding and the output head.
    shares: a number for each rank, as in 2,1,1; its parts are in proportion, in whole heads.
    sequence: also divide the tokens between blocks: a reduce-scatter and an all-gather take the
        place of each all-reduce.
    """

    name = "tp-shard"
    policy = Policy.WEIGHTS

    over: str = "tp"
    vocabulary: bool = True
    shares: Shares = ()
    sequence: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_annotatable(sequence=self.sequence)
        object.__setattr__(self, "ranks", ranks_for(self.name, self.shares, self.ranks))

    def collectives(self) -> ShardCollectives:
        return ShardCollectives(self.over, self.sequence)

    def prepare(self, graph: GraphOp, session: Session) -> None:
        super().prepare(graph, session)
        if any(isinstance(op, RoutedMatMulOp) for op in graph.ops):
            RULES.apply(graph, session.rules)
        if any(op.kind == "ScatterND" for op in walk(graph.block)):
            scatters.RULES.apply(graph, session.rules)

    def choose(self, facts: AxisFacts) -> ShardingPlan:
        facts.shares, facts.with_convolutions = self.shares, True
        regions, reasons = choose_regions(facts, vocabulary=self.vocabulary)
        plan = ShardingPlan(facts.mesh_axis)
        for region in regions:
            region.add_to(plan)
        explain(plan, facts, regions, reasons)
        return plan

    def review(self, graph: GraphOp, plan: ShardingPlan, session: Session) -> None:
        is_even = plan.summary and len(set(self.shares)) < 2
        if is_even and (text := imbalance(graph, self.over, plan.left_whole)):
            session.warn(None, f"{self.name}: {text}")


@dataclass(frozen=True)
class BlockNote:
    """A block of the model, with how it is divided or why it is not."""

    name: str
    kind: Literal["block", "vocabulary", "sequence", "experts", "whole"]
    matmuls: list[str]
    note: str


@dataclass(frozen=True)
class BlocksReport:
    blocks: list[BlockNote]
    """In the graph's order."""


class WholeBlock(NamedTuple):
    """A block that stays whole, with the op to name it by."""

    op: Op
    matmuls: list[Op]
    reason: str


def _layer(region: Region) -> str:
    return "convolution" if region.seed.factors.is_convolution else "matmul"


def _description(region: Region) -> str:
    facts, cut = region.facts, region.seed.needs[region.seed.first_divided][0][1]
    size = cut.local_size(facts.mesh_axis)
    parts = [str(on_rank(size, {facts.mesh_axis: r})) for r in range(facts.ranks)]
    sizes = f"parts of {parts[0] if len(set(parts)) == 1 else ', '.join(parts)}"
    if region.kind == "term":
        return f"by rows, within the all-reduce of a block, in {sizes}"
    if region.kind in ("single", "table"):
        return f"by columns, each with a gather, in {sizes}"
    if region.kind != "block":
        return f"by vocabulary, in {sizes}"
    columns, rows = len(region.columns), len(region.matmuls) - len(region.columns)
    statistics = any(not d.factors.contracts and not d.roles <= LOCAL_ROLES for d in region.anchors)
    extra = ", with a statistic reduced over the ranks" if statistics else ""
    return (
        f"of {columns} column-parallel + {rows} row-parallel {_layer(region)}s, in {sizes}{extra}"
    )


def explain(
    plan: ShardingPlan, facts: AxisFacts, regions: list[Region], reasons: dict[Op, str]
) -> None:
    """Give the plan a summary of the regions, and a remark for each block that stays whole."""
    alike: dict[tuple[str, str], list[str]] = {}
    notes: list[tuple[int, BlockNote]] = []
    for region in regions:
        op, description = region.seed.op, _description(region)
        noun = _NOUNS.get(region.kind, region.kind).format(_layer(region))
        alike.setdefault((noun, description), []).append(op.label)
        kind = "vocabulary" if region.kind in ("embedding", "head") else "block"
        names = [matmul.label for matmul in region.matmuls]
        notes.append((facts.order[op], BlockNote(op.label, kind, names, f"{noun} {description}")))
    plan.summary = [
        f"{counted(len(names), noun)} {text}: {' ... '.join([names[0], *names[1:][-1:]])}"
        for (noun, text), names in alike.items()
    ]
    costs, whole = Costs(facts), _whole_blocks(facts, regions, reasons)
    convolutions = [op for op in facts.ops if op.kind in ("Conv", "ConvTranspose")]
    for ops, reason in (
        (convolutions, "no block includes this convolution"),
        *(([op], reason) for op, reason in reasons.items()),
        *((members, reason) for _, members, reason in whole),
    ):
        plan.left_whole |= dict.fromkeys(costs.weights(ops), reason)
    plan.remarks += _remarks(whole)
    for op, members, reason in whole:
        names = [member.label for member in members]
        notes.append((facts.order[op], BlockNote(op.label, "whole", names, reason)))
    plan.report = BlocksReport([note for _, note in sorted(notes, key=lambda pair: pair[0])])


def _remarks(blocks: list[WholeBlock]) -> Iterator[tuple[Op, str]]:
    """One remark for each kind of block."""
    alike: dict[Hashable, list[WholeBlock]] = {}
    for block in blocks:
        types = tuple(value.type for op in block.matmuls for value in op.operands)
        alike.setdefault((types, gist(block.reason)), []).append(block)
    for (op, members, reason), *rest in alike.values():
        others = [member.label for member in members if member is not op]
        company = f" (with {', '.join(others)})" if others else ""
        more = f"; so it is with {len(rest)} more, up to {rest[-1].op.label}" if rest else ""
        yield op, f"stays replicated{company}: {reason}{more}"


def _whole_blocks(
    facts: AxisFacts, regions: list[Region], reasons: dict[Op, str]
) -> list[WholeBlock]:
    settled = {op for region in regions for op in region.matmuls}
    for op in facts.weight_index:
        note = annotation_of(facts.weight(op), facts.mesh_axis)
        if note is not None and (note.axis is not None or note.sharding):
            settled.add(op)
    blocks: list[tuple[Op, list[Op], str]] = []
    for region in regions:
        left = [op for op in matmuls_behind(facts, region.seed.op) if op not in settled]
        if left and region.stops and region.kind == "block":
            blocks.append((left[0], left, "; ".join(map(str, region.stops[:2]))))
            settled.update(left)
    for op in reversed(facts.weight_index):
        if op not in settled:
            members = [*(m for m in matmuls_behind(facts, op) if m not in settled), op]
            blocks.append((op, members, reasons.get(op, UNPAIRED)))
            settled.update(members)
    for op in facts.ops:
        if any((factors := factors_of(each)) and factors.is_matmul for each in nested_ops(op)):
            blocks.append((op, [op], f"the matmuls inside {op.kind} cannot be divided"))
        elif (
            op not in facts.experts
            and facts.factors(op) is None
            and any(v in facts.static and len(stated_dims(v)) > 1 for v in op.operands)
        ):
            blocks.append((op, [op], f"{op.kind} has a weight but no rule for dividing it"))
    convolutions = [op for op in facts.ops if op.kind == "Conv" and op not in settled]
    if convolutions and not regions:
        blocks.append((convolutions[0], convolutions[:1], "no convolution is divided"))
    return sorted(map(WholeBlock._make, blocks), key=lambda block: facts.order[block.op])
