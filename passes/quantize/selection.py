"""Chooses the weights to quantize."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import estimate, product
from ...base.errors import MeshwrightError
from ...base.quant_formats import COMPUTE_TYPES
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import users
from ...rewrite.passes import Session
from ..analysis.weight_uses import MatmulWeight, WeightUse, matmul_weights

_SCORING: Final = ("Add", "Cast", "Reshape", "Sigmoid", "Softmax")


def select(
    graph: GraphOp, session: Session, exclude: Sequence[str], *, tied: bool
) -> list[MatmulWeight]:
    candidates = matmul_weights(graph, session)
    excluded = _excluded([use for weight in candidates for use in weight.uses], exclude)
    chosen: list[MatmulWeight] = []
    for weight in candidates:
        if any(use.matmul in excluded for use in weight.uses):
            reason = "it is excluded"
        elif (reason := _obstacle(weight, tied)) is None:
            chosen.append(weight)
            continue
        session.remark(weight.uses[0].matmul, f"{weight.constants[0].label} stays float: {reason}")
    return chosen


def _obstacle(weight: MatmulWeight, tied: bool) -> str | None:
    whole, axis = weight.whole, weight.axis
    if whole.dtype not in COMPUTE_TYPES:
        return f"it is {whole.dtype}"
    if 0 in whole.shape or whole.shape[axis] == 1:
        return "it is an outer product's factor" if whole.shape[axis] else "it is empty"
    is_narrow = estimate(product(whole.shape)) <= estimate(whole.shape[axis]) ** 2
    if is_narrow and any(_is_ranked(use.matmul.results[0]) for use in weight.uses):
        return "it routes tokens to experts, where a small error changes the choice"
    if not tied and (sharing := weight.sharing):
        return f"{sharing}; tied=true quantizes it for all"
    return None


def _is_ranked(scores: SSAValue, steps: int = 6) -> bool:
    """Whether a TopK reads the scores, after at most a few ops that keep them scores."""
    return any(
        user.kind == "TopK"
        or (steps > 0 and user.kind in _SCORING and _is_ranked(user.results[0], steps - 1))
        for user in users(scores)
    )


def _excluded(uses: Sequence[WeightUse], patterns: Sequence[str]) -> set[Op]:
    excluded: set[Op] = set()
    for pattern in patterns:
        body = ".*".join(map(re.escape, pattern.split("*")))
        whole_parts = re.compile(rf"(\A|[./]){body}(\Z|[./])")
        matched = {use.matmul for use in uses if any(map(whole_parts.search, use.names))}
        if uses and not matched:
            raise MeshwrightError(
                f'quantize: exclude="{pattern}" matches no matmul by a weight; '
                f"the last one answers to {', '.join(dict.fromkeys(uses[-1].names))}"
            )
        excluded |= matched
    return excluded
