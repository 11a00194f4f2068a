"""What each op does to the ranks' parts. Importing this fills `RULES`."""

from . import attention, contraction, elementwise, layout, lookup, positions

__all__ = ["attention", "contraction", "elementwise", "layout", "lookup", "positions"]
