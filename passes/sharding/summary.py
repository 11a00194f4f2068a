"""What a sharding pass tells the user."""

from __future__ import annotations

from collections import Counter

from ...base.amounts import format_bytes
from ...base.dims import Dim, on_rank, product
from ...base.weights import Weight
from ...dialects.collective.ops import communicates
from ...ir.graph import GraphOp, walk


def weight_bytes(graph: GraphOp) -> list[int]:
    """The bytes of constants, remote ones included, on each rank."""
    bits: Counter[Dim] = Counter()
    for op in walk(graph.block):
        if "value" in op.attributes and isinstance(weight := op.attr("value"), Weight):
            bits[product(weight.shape) or 0] += weight.dtype.bits
    total: Dim = sum(count * width for count, width in bits.items())
    sizes = [on_rank(total, graph.mesh.position(rank)) for rank in range(graph.mesh.ranks)]
    return [size // 8 for size in sizes if isinstance(size, int)]


def totals(graph: GraphOp, mesh_axis: str, bytes_before: int) -> list[str]:
    """The closing lines of a summary."""
    sizes = weight_bytes(graph)
    calls = [op for op in graph.ops if communicates(op) and op.attr("over") == mesh_axis]
    counts = Counter(op.name.removeprefix("collective.") for op in calls)
    low, high = format_bytes(min(sizes)), format_bytes(max(sizes))
    share = f"{max(sizes) / max(bytes_before, 1):.0%} of {format_bytes(bytes_before)}"
    lines = [
        f"weights per rank: {high if low == high else f'{low} to {high}'} ({share})",
        f"collectives: {', '.join(f'{n} {kind}' for kind, n in sorted(counts.items())) or 'none'}",
    ]
    divided = [name for name, how in graph.split.items() if how.over == mesh_axis]
    if divided:
        more = f" and {len(divided) - 2} more" if len(divided) > 2 else ""
        lines.append(f"inputs and outputs held in parts: {', '.join(divided[:2])}{more}")
    return lines
