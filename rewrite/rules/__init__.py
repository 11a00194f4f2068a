"""Declarative rewrites: see docs/rule-language.md."""

from .log import RuleLog
from .rule_set import RuleSet, apply_rules, shipped_rule_sets
from .scope import DeclineError

__all__ = ["DeclineError", "RuleLog", "RuleSet", "apply_rules", "shipped_rule_sets"]
