"""What each op does to the ranks' parts."""

from ..step import RULES
from . import attention, contraction, elementwise, layout, lookup, positions

__all__ = ["RULES", "attention", "contraction", "elementwise", "layout", "lookup", "positions"]
