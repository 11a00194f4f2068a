"""How attention gets the keys and values that other ranks hold."""

from __future__ import annotations

from collections import Counter

from ...base.wording import counted
from ...dialects.collective.ops import AllGatherOp
from ...dialects.tensor.factors.attention import has_positions
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.edit import replace
from ...ir.factors import ranked
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import producer
from ...ir.sharding import Cut
from ...ir.types import value_type
from ...rewrite.passes import Session
from ..analysis.division import LOCAL_ROLES, Division
from ..analysis.graph_facts import GraphFacts
from ..sharding.annotations import annotate, annotate_result, annotation_of, requested
from ..sharding.pipeline import Seeds


def annotate_sequence(
    facts: GraphFacts, divisions: dict[Op, Division], strategy: str, session: Session
) -> Seeds:
    """Annotate the matmuls and attentions. Propagation divides what lies between them."""
    axis, used = facts.mesh_axis, Counter[str]()
    matmuls = 0
    for op in sorted(divisions, key=facts.order.__getitem__):
        division = divisions[op]
        index = next((i for i, need in enumerate(division.needs) if need), 0)
        note = annotation_of(op.input(index), axis)
        if note is not None and not requested(note, facts.ranks):
            continue
        if op.kind == "Attention":
            method = {"ulysses": _by_heads, "tensorrt": _inside_attention}.get(strategy)
            try:
                if method is not None:
                    method(facts, division)
                    used[strategy] += 1
                    continue
            except Declined as error:
                session.remark(op, f"K and V are gathered instead: {error}")
        elif op.kind == "Softmax" and strategy != "gather":
            session.remark(op, "K and V are gathered instead: this is not an Attention op")
        if op.kind in ("Attention", "Softmax"):
            used["gather"] += len(ranked(op.operands[0])) - 2 in dict(division.needs[0])
        if op.kind == "Attention" or division.factors.is_matmul:
            if note is None:
                annotate(op, index, axis, division.needs[index])
            matmuls += op in facts.weight_index
    how = {
        "gather": "with K and V gathered",
        "ulysses": "with the sequence exchanged for heads",
        "tensorrt": "as TensorRT's multi-device Attention",
    }
    cuts = [
        cut for op in facts.weight_index if op in divisions for cut in divisions[op].parts.values()
    ]
    sizes = ", ".join(dict.fromkeys(str(cut.extent * cut.inner) for cut in cuts))
    lines = [
        f"{matmuls} of {len(facts.weight_index)} weight matmuls work on a part of the dim {sizes}"
    ]
    lines = lines if cuts else []
    lines += [f"{counted(count, 'attention')} {how[name]}" for name, count in used.items() if count]
    divided = [op.label for op in facts.weight_index if op in divisions]
    whole = [op.label for op in facts.weight_index if op not in divisions]
    return Seeds(lines, {"divided": divided, "undivided": whole, "attentions": dict(+used)})


def _by_heads(facts: GraphFacts, by_sequence: Division) -> None:
    """Ulysses: each rank attends over the whole sequence with some of the heads."""
    op, ranks, shape = by_sequence.op, facts.ranks, ranked(by_sequence.op.operands[0])
    heads = shape[1] if len(shape) == 4 else op.attr("q_num_heads")
    if not isinstance(heads, int) or heads % ranks:
        raise Declined(f"has {heads} heads, which {ranks} ranks do not divide", op)
    axis = 1 if len(shape) == 4 else 2
    cuts = ((axis, Cut.even(ranks, shape[axis] or 0)),)
    division = facts.push(op, 0, cuts, LOCAL_ROLES)
    for index, need in enumerate(division.needs[:3]):
        annotate(op, index, facts.mesh_axis, need)
    annotate_result(op.results[0], facts.mesh_axis, by_sequence.gives[0])


def _obstacle(op: Op) -> str | None:
    """Why TensorRT's multi-device Attention cannot be trusted with this op."""
    if len(op.operands) > 3 or len(op.results) > 1 or has_positions(op):
        return "has a mask or a cache, whose meaning across ranks TensorRT does not document"
    if op.attr("softcap") or len(ranked(op.operands[0])) != 4:
        return "has a softcap or packed heads"
    return None


def _inside_attention(facts: GraphFacts, division: Division) -> None:
    op, ranks, axis = division.op, facts.ranks, facts.mesh_axis
    if reason := _obstacle(op):
        raise Declined(reason, op)
    lengths = [ranked(value)[2] for value in op.operands]
    if not all(isinstance(length, int) and length % ranks == 0 for length in lengths):
        raise Declined(f"has a length that {ranks} ranks may not divide", op)
    for index, length in enumerate(lengths):
        annotate(op, index, axis, ((2, Cut.even(ranks, length or 0)),))
        if index:
            annotate(op, index, axis, ())


def fuse_gathers(graph: GraphOp, mesh_axis: str) -> None:
    """Let each Attention whose K and V come straight from a gather do that itself."""
    if len(graph.axes) > 1:
        return  # The op names no group, so it spans the whole mesh.
    for op in graph.ops:
        if op.kind != "Attention" or _obstacle(op):
            continue
        gathers = [g for v in op.operands[1:] if (g := producer(v, AllGatherOp.name))]
        if [(g.attr("over"), g.attr("axis")) for g in gathers] == [(mesh_axis, 2)] * 2:
            inputs = [op.operands[0], *(gather.operands[0] for gather in gathers)]
            attributes = {"scale": op.attr("scale"), "nb_rank": graph.axes[mesh_axis]}
            types = [value_type(op.results[0])]
            replace(op, Builder(op).create("trt::Attention", inputs, attributes, types).results)
