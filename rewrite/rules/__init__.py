"""Declarative rewrites: see docs/rule-language.md."""

from .log import RuleLog
from .rule_set import RuleSet, apply_rules, shipped_rule_sets

__all__ = ["RuleLog", "RuleSet", "apply_rules", "shipped_rule_sets"]
