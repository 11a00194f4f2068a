"""Sequence parallelism: between the blocks of a divided model, each rank has some of the tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

from xdsl.ir import SSAValue

from ...base.wording import counted
from ...dialects.collective.ops import MeshOp, ShardOp
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.regions import Edge
from ...ir.traits import MovesData
from ...ir.types import dtype_of, stated_dims
from ...rewrite.passes import Session
from ..analysis.division import Division
from .axis_facts import AxisFacts
from .imposing import impose, is_whole
from .reshard import reduction_of
from .sequence import find_sequence

_ROUNDINGS: Final = ("quant.quantize", "quant.dequantize")


def scatter_tokens(graph: GraphOp, mesh_axis: str, session: Session) -> None:
    """Divide the whole ops that follow each all-reduce by tokens, up to the next matmuls.

    The planner then finds a reduce-scatter and an all-gather cheaper than the all-reduce.
    """
    facts = AxisFacts(graph, mesh_axis)
    totals = [value for op in facts.ops for value in op.results if reduction_of(value, mesh_axis)]
    facts.projected |= facts.downstream(totals)  # An embedding's rows are activations too.
    able = {op: d for op, d in find_sequence(facts, annotated=False).items() if _is_between(d)}
    gathered = _needed_whole(facts, able)
    # One number for each token, such as a statistic, is not worth a second collective.
    totals = [value for value in totals if stated_dims(value)[-1:] not in ((), (1,))]
    scattered, divisions = set(totals) - gathered, list[Division]()
    for op in facts.ops:
        if op in able and not scattered.isdisjoint(op.operands):
            divisions.append(able[op])
            scattered.update(result for result in op.results if result not in gathered)
    if left := [value for value in totals if value in gathered]:
        count = counted(len(left), "all-reduce")
        reason = "what follows needs all the tokens at once"
        session.remark(facts.top_producer(left[0]), f"sequence leaves {count}: {reason}")
    impose(divisions, mesh_axis)


def _is_between(division: Division) -> bool:
    """Matmuls read gathered tokens."""
    op = division.op
    if isinstance(op, MeshOp | ShardOp | Edge) or division.factors.is_matmul or not is_whole(op):
        return False
    if op.kind.startswith("quant."):
        return op.kind in _ROUNDINGS
    return all(dtype.is_float and dtype.bits > 8 for dtype in map(dtype_of, op.results))


def _needed_whole(facts: AxisFacts, able: Mapping[Op, Division]) -> set[SSAValue]:
    """The values that some reader needs with all tokens, perhaps after rearranging them.

    What quantizes for a matmul counts as a part of it, since targets fuse the two.
    """
    whole: set[SSAValue] = set()
    for op in reversed(facts.ops):
        follows = op.has_trait(MovesData) or op.kind in _ROUNDINGS
        if op not in able or (follows and whole.issuperset(op.results)):
            whole.update(op.reads())
        else:
            needs = zip(op.inputs, able[op].needs, strict=True)
            whole.update(value for value, need in needs if value is not None and not need)
    return whole
