"""The pass's rules. The modules beside this one register the functions that they call."""

from pathlib import Path
from typing import Final

from ...rewrite.rules import RuleSet

RULES: Final = RuleSet(Path(__file__).with_name("sink_split.rules"))
