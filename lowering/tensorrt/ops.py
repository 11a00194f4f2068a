from pathlib import Path
from ...dialects.rules import RuleSet
RULES = RuleSet(Path(__file__).with_name("ops.rules"))
