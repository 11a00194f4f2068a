"""Lowers the quant dialect to ops that onnxruntime's CPU provider runs."""

from __future__ import annotations

from pathlib import Path
from typing import Final

from ...dialects.quant.ops import ScalingOp
from ...ir.graph import GraphOp, ops_of
from ...rewrite.passes import Session
from ...rewrite.rules import RuleSet
from . import kernels
from .arithmetic import Arithmetic
from .groups import lower_groups
from .standard import compute_unsupported, expand_scales, spell_standard
from .support import ONNXRUNTIME

RULES: Final = RuleSet(Path(__file__).with_name("onnxruntime.rules"))
RULES.function(kernels.has_integer_kernel)
RULES.function(kernels.has_nbits_kernel)
RULES.builder(kernels.gather_blocks)
RULES.builder(kernels.matmul_integer)
RULES.builder(kernels.matmul_nbits)


def lower(graph: GraphOp, session: Session) -> None:
    lower_groups(graph, Arithmetic(ONNXRUNTIME), session)
    RULES.apply(graph, session.rules)
    arithmetic = Arithmetic(ONNXRUNTIME)
    expand_scales(graph, arithmetic)
    compute_unsupported(graph, arithmetic)
    for op in ops_of(graph, ScalingOp):
        spell_standard(op)
