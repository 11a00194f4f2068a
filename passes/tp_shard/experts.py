"""The rules that prepare routed experts for being divided."""

from __future__ import annotations

from pathlib import Path
from typing import Final

from xdsl.ir import SSAValue

from ...rewrite.rules import RuleSet
from ..analysis.infinities import may_be_infinite

RULES: Final = RuleSet(Path(__file__).with_name("experts.rules"))


@RULES.function
def is_finite(value: SSAValue) -> bool:
    return not may_be_infinite(value)
