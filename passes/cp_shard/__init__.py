"""The `cp-shard` pass: its seeds, and how attention gets the keys and values of other ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Literal

from ...base.wording import counted
from ...dialects.tensor.standard import AttentionOp
from ...ir.declined import Declined
from ...ir.factors import ranked
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.sharding import Cut
from ...rewrite.passes import Session, find_pass
from ..analysis.division import LOCAL_ROLES, Division
from ..sharding.annotations import ShardingPlan, annotation_of, annotations_in, requested
from ..sharding.axis_facts import AxisFacts
from ..sharding.caches import find_caches, find_region
from ..sharding.local_ops import fusion_obstacle
from ..sharding.pipeline import ShardingPass
from ..sharding.sequence import find_sequence, has_queries, is_arranged, zigzag_for
from ..sharding.shard_propagate import Policy
from .decoding import prepare_caches, seed_caches, why_no_cache
from .streams import separate_streams


@dataclass(frozen=True)
class CpShard(ShardingPass):
    """Divides the sequence over a mesh axis (context parallelism).

    The sequence is the dim that attention's queries run along, or else the rows of the matmuls.
    Each rank works on `ceil(length / ranks)` positions, padded so that any length works. An op that
    mixes positions, such as a cumulative sum, gets its input gathered, with a remark.

    `ulysses` needs query heads that the ranks divide. `tensorrt` needs a static length that they
    divide, and no mask, cache, soft cap or other mesh axis; TensorRT-RTX parses its op, but it has
    never been built. Both fall back to `gather`, with a remark.

    With `cache`, a layer takes five collectives, or two with `tokens=false`. A cache stays whole,
    with a remark, if no attention mask tells its length, or if an op needs all its positions, as
    onnxruntime's `GroupQueryAttention` does. For its `MultiHeadAttention`, run `decompose-contrib`
    first.

    over: the mesh axis.
    ranks: the axis's size; by default --ranks, else the module's mesh, else 2.
    divide: tensors whose sequence axis to divide, each as NAME:AXIS; a name may have * and ?.
    replicate: tensors to keep whole, by name.
    hints: a Polygraphy hints file to obey.
    annotate: keep the model whole, and write the choice as ONNX's multi-device annotations.
    strategy: gather (K and V), ulysses (all-to-all over heads) or tensorrt (its nb_rank Attention).
    balance: give each rank an early and a late piece of the sequence, so that causal work is even.
    cache: divide the KV caches by position, for decoding; by default only a checkpoint's, and only
        with no strategy, balance, hints or annotate.
    tokens: divide the new tokens; without that, decoding takes fewer collectives.
    """

    name = "cp-shard"
    policy = Policy.SEQUENCE

    over: str = "cp"
    strategy: Literal["gather", "ulysses", "tensorrt"] = "gather"
    balance: bool = False
    cache: bool | None = None
    tokens: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_annotatable(balance=self.balance, cache=self.cache or not self.tokens)

    def divides_caches(self, graph: GraphOp) -> bool:
        is_plain = self.strategy == "gather" and not (self.balance or self.hints or self.annotate)
        by_default = not self.tokens or (is_plain and graph.generation is not None)
        return by_default if self.cache is None else self.cache

    @property
    def fuses_communication(self) -> bool:
        return self.strategy == "tensorrt"

    def fused(self) -> CpShard:
        return replace(self, strategy="tensorrt")

    def prepare(self, graph: GraphOp, session: Session) -> None:
        super().prepare(graph, session)
        if self.strategy != "gather":
            find_pass("fuse-attention")().run(graph, session)
        elif self.tokens and not annotations_in(graph, self.over):
            separate_streams(AxisFacts(graph, self.over))
        if self.divides_caches(graph):
            prepare_caches(graph, session)

    def choose(self, facts: AxisFacts) -> ShardingPlan:
        graph = facts.graph
        region = find_region(facts, find_caches(graph) if self.divides_caches(graph) else ())
        plan = ShardingPlan(self.over, report=SequenceReport(frozenset()))
        if self.tokens:
            plan = choose_sequence(facts, self.strategy, region.divisions, zigzag=self.balance)
        seed_caches(facts, region, plan)
        if self.cache and not region.caches and not region.refusals:
            plan.remarks.append((graph, f"no cache is divided: {why_no_cache(graph)}"))
        return plan


@dataclass(frozen=True)
class SequenceReport:
    """The names of the weight matmuls that work on a part of the sequence."""

    matmuls: frozenset[str]


def choose_sequence(
    facts: AxisFacts, strategy: str, taken: Container[Op] = (), *, zigzag: bool = False
) -> ShardingPlan:
    """Seed the matmuls and attentions. Propagation divides what lies between them."""
    divisions, plan = find_sequence(facts, zigzag=zigzag), ShardingPlan(facts.mesh_axis)
    divisions = {op: division for op, division in divisions.items() if op not in taken}
    for note in annotations_in(facts.graph, plan.mesh_axis) if zigzag else ():
        plan.refined[note] = zigzag_for(note, facts.ranks)
    method = {"ulysses": _by_heads, "tensorrt": _inside_attention}.get(strategy)
    used, matmuls = Counter[str](), 0
    for op in sorted(divisions, key=facts.order.__getitem__):
        division = divisions[op]
        index = division.first_divided
        note = annotation_of(op.input(index), plan.mesh_axis)
        if note is not None and not requested(note, facts.ranks):
            continue
        if method is not None and isinstance(op, AttentionOp):
            try:
                if not is_arranged(op, plan.mesh_axis):
                    method(facts, division, plan)
                used[strategy] += 1
                continue
            except Declined as error:
                plan.remarks.append((op, f"K and V are gathered instead: {error}"))
        elif method is not None and op.kind == "Softmax":
            plan.remarks.append((op, "K and V are gathered instead: this is not an Attention op"))
        if has_queries(facts, op):
            used["gather"] += len(ranked(op.operands[0])) - 2 in dict(division.needs[0])
        if isinstance(op, AttentionOp) or division.factors.is_matmul:
            if note is None and op.input(index) not in plan.results:
                plan.operands.append((op, index, division.needs[index]))
            matmuls += op in facts.weight_index
    how = {
        "gather": "with K and V gathered",
        "ulysses": "with the sequence exchanged for heads",
        "tensorrt": "as TensorRT's multi-device Attention",
    }
    divided = [op for op in facts.weight_index if op in divisions]
    sizes = {str(c.extent * c.inner): None for op in divided for c in divisions[op].parts.values()}
    if sizes:
        share = f"{matmuls} of {len(facts.weight_index)} weight matmuls"
        part = "an early and a late part" if zigzag else "a part"
        plan.summary.append(f"{share} work on {part} of the dim {', '.join(sizes)}")
    plan.summary += [f"{counted(n, 'attention')} {how[name]}" for name, n in used.items() if n]
    plan.report = SequenceReport(frozenset(op.label for op in divided))
    return plan


def _by_heads(facts: AxisFacts, by_sequence: Division, plan: ShardingPlan) -> None:
    """Ulysses: each rank attends over the whole sequence with some of the heads."""
    op, ranks, shape = by_sequence.op, facts.ranks, ranked(by_sequence.op.operands[0])
    heads = shape[1] if len(shape) == 4 else op.attr("q_num_heads")
    if not isinstance(heads, int) or heads % ranks:
        raise Declined(f"has {heads} heads, which {ranks} ranks do not divide", op)
    axis = 1 if len(shape) == 4 else 2
    cuts = ((axis, Cut.even(ranks, shape[axis] or 0)),)
    division = facts.push(op, 0, cuts, LOCAL_ROLES)
    plan.operands += [(op, index, need) for index, need in enumerate(division.needs[:3])]
    plan.results[op.results[0]] = by_sequence.gives[0]


def _inside_attention(facts: AxisFacts, division: Division, plan: ShardingPlan) -> None:
    """Have K and V gathered right before the op, where `fuse_gathers` finds that."""
    op, ranks = division.op, facts.ranks
    if reason := fusion_obstacle(op):
        raise Declined(reason, op)
    lengths = [ranked(value)[2] for value in op.operands]
    if not all(isinstance(length, int) and length % ranks == 0 for length in lengths):
        raise Declined(f"has a length that {ranks} ranks may not divide", op)
    for index, length in enumerate(lengths):
        plan.operands.append((op, index, ((2, Cut.even(ranks, length or 0)),)))
        if index:
            plan.operands.append((op, index, ()))
