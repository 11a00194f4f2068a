"""The `fuse-experts` pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ...base.wording import counted
from ...dialects.tensor.grouped import RoutedMatMulOp
from ...ir.graph import GraphOp, ops_of, sharded_axes
from ...rewrite.passes import Pass, Session
from ..canonicalize import Canonicalize
from .dense import fuse_dense
from .gathered import fuse_gathered
from .groups import fuse_groups
from .kernels import fuse_kernels
from .lookups import fuse_lookups
from .loops import fuse_loops
from .sorting import remove_sorts


@dataclass(frozen=True)
class FuseExperts(Pass):
    """Rewrites routed experts, however they are spelled, as `tensor.routed_matmul`.

    It recognises:

    - Grouped matmuls: torch's `_grouped_mm` and ONNX's `GroupedMatMul`.
    - Weights that are gathered from a stack for each token.
    - A sum over all experts whose terms are provably 0 but for the chosen ones.
    - An unrolled loop of experts that are masked, or that find their tokens with NonZero.
    - A Split of rows whose pieces each have their own matrices.
    - onnxruntime's `MoE` and `QMoE`, unless they have FP4, FP8, 3-bit or prepacked weights, or the
      sparse mixer.

    A product stays dense if other ops read the results of all experts, or if its scores are an
    input. A loop that writes `y[mask] = ...` element by element is not recognised. An infinity or
    NaN in an expert that a token has not chosen no longer reaches that token.

    The sharding passes and lowering run it themselves.

    keep: spellings that are sparse already, to leave as they are: `kernels` (onnxruntime's MoE and
        QMoE) and `fixed-groups` (each expert takes a number of rows that the types give).
    quiet: print no summary.
    """

    name = "fuse-experts"

    keep: tuple[Literal["kernels", "fixed-groups"], ...] = ()
    quiet: bool = False

    def run(self, graph: GraphOp, session: Session) -> None:
        if graph.memory is not None or sharded_axes(graph):  # As a step of lowering.
            return
        steps: dict[str, Callable[[GraphOp, Session], int]] = {
            "kernels": fuse_kernels,
            "groups": partial(fuse_groups, fixed="fixed-groups" not in self.keep),
            "gathered weights": fuse_gathered,
            "sorted rows": remove_sorts,
            "lookups": fuse_lookups,
            "loops": fuse_loops,
            "dense products": fuse_dense,
        }
        found = Counter[str]()
        for spelling, step in steps.items():
            if spelling not in self.keep and (count := step(graph, session)):
                found[spelling] = count
                Canonicalize().run(graph, session)
        if not self.quiet:
            total = counted(len(ops_of(graph, RoutedMatMulOp)), "routed matmul")
            sources = "".join(f", {spelling} {count}" for spelling, count in found.items())
            session.summaries.append(f"{self.name}: {total}{sources}")
