"""The largest models that import accepts. Anything beyond is refused before it costs time."""

from typing import Final

MAX_NESTING: Final = 24
"""Subgraphs and function calls inside one another."""
TOO_DEEP: Final = f"subgraphs and functions are nested more than {MAX_NESTING} deep"

MAX_NODES: Final = 2_000_000
"""Nodes, once every function call is replaced by its body."""

MAX_RANK: Final = 32
"""Axes of one tensor."""

MAX_SPARSE_BYTES: Final = 256 << 20
"""The dense size of a sparse constant, which is expanded in memory."""
