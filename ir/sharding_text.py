"""Shardings as text: `shard<tp, 2 = [0:1 | 1:2] of 2 x 64>`, `shard<cp, 0 = [2 chunks] of S>`."""

from __future__ import annotations

from .sharding import Cut, Sharding
from .tokens import Tokens, format_key


def format_sharding(sharding: Sharding) -> str:
    words = [format_key(sharding.mesh_axis)]
    words += [f"{axis} = {_format_cut(cut)}" for axis, cut in sharding.cuts]
    words += [f"partial {sharding.partial}"] if sharding.partial else []
    return f"shard<{', '.join(words)}>"


def _format_cut(cut: Cut) -> str:
    parts = f"{cut.ranks} chunks"
    if cut.parts is not None:
        parts = " | ".join(", ".join(f"{a}:{b}" for a, b in ranges) for ranges in cut.parts)
    outer = "" if cut.outer == 1 else f"{cut.outer} x "
    return f"{outer}[{parts}] of {cut.extent}" + ("" if cut.inner == 1 else f" x {cut.inner}")


def read_sharding(tokens: Tokens) -> Sharding:
    tokens.expect("shard")
    tokens.expect("<")
    mesh_axis, partial = tokens.key(), None
    cuts: dict[int, Cut | None] = {}
    while tokens.accept(","):
        if tokens.accept("partial"):
            if tokens.token.text not in ("sum", "max", "min", "prod"):
                tokens.fail("expected sum, max, min or prod")
            partial = tokens.key()
        else:
            axis = tokens.integer()
            tokens.expect("=")
            cuts[axis] = _read_cut(tokens)
    tokens.expect(">")
    return Sharding(mesh_axis, tuple((a, c) for a, c in sorted(cuts.items()) if c), partial)


def _read_cut(tokens: Tokens) -> Cut | None:
    token, outer = tokens.token, 1
    if token.text != "[":
        outer = tokens.dim()
        tokens.expect("x")
    tokens.expect("[")
    start = tokens.integer()
    chunks = start if tokens.accept("chunks") else None
    parts: list[list[tuple[int, int]]] = [[]]
    while chunks is None:
        tokens.expect(":")
        parts[-1].append((start, tokens.integer()))
        if tokens.accept("|"):
            parts.append([])
        elif not tokens.accept(","):
            break
        start = tokens.integer()
    tokens.expect("]")
    tokens.expect("of")
    extent = tokens.dim()
    inner = tokens.dim() if tokens.accept("x") else 1
    if chunks is not None and 1 < chunks <= 1 << 16:
        return Cut.even(chunks, extent, outer, inner)
    if chunks is not None or not isinstance(extent, int) or extent > 1 << 24:
        tokens.fail("expected several chunks, or ranges of a static extent", token)
    if not all(a < b <= extent for ranges in parts for a, b in ranges):
        tokens.fail(f"a range is empty or lies outside 0:{extent}", token)
    return Cut.from_ranges(parts, extent, outer, inner)
