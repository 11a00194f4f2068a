"""Attention and rotary embeddings."""

from __future__ import annotations

from dataclasses import replace
from typing import Final

from ..indices import Indices, follow, trailing
from ..step import Step, rule
from ..terms import NOT_LINEAR, facts_of, typed
from ..values import Value

_MICROSOFT: Final = "com.microsoft"


def _arranged(value: Value, heads: str, rows: str | None, depth: str | None = None) -> Indices:
    """Heads and their elements may be one axis, or two."""
    return ["batch", heads, rows, depth] if value.ndim == 4 else ["batch", rows, heads]


def _heads_apart(results: list[Value]) -> list[Value]:
    """Give results whose heads are arranged in another way than any operand's no axis for them."""
    for index, value in enumerate(results):
        for axis in range(value.ndim):
            if (parts := value.parts(axis)) and parts.lengths != value.known_sizes[axis]:
                axes = (*value.axes[:axis], None, *value.axes[axis + 1 :])
                results[index] = value = value._replace(axes=axes, own=(*value.own, parts))
    return results


@rule("Attention")
@rule("Attention", "trt")
def _attention(step: Step) -> list[Value]:
    """Causal masks and windows count from the first query, so they need all of them."""
    windows = (step.attr(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    rows = None if step.attr("is_causal") or any(windows) else "rows"
    keys = "rows" if step.attr("nb_rank", 1) > 1 else None  # TensorRT then gathers them itself.
    scores = ["batch", "heads", rows, None]
    attended: dict[int, Indices] = {
        0: _arranged(step[0], "heads", rows),
        1: _arranged(step[1], "kv", keys),
        2: _arranged(step[2], "kv", keys, "depth"),
        4: ["batch", "kv", None, None],
        5: ["batch", "kv", None, "depth"],
        6: ["batch"],
    }
    if mask := step.get(3):
        attended[3] = trailing(mask, scores)
    kinds = [step.results[0], *step.results[3:]]
    output = _arranged(step[0], "heads", rows, "depth")
    results = follow(replace(step, results=kinds), attended, [output, scores])
    for index, kind in enumerate(step.results[1:3], 1):
        cache = attended[index + 3]
        joined = {index: attended[index], index + 3: cache}
        [present] = follow(replace(step, results=[kind]), joined, [cache]) if kind.sizes else [kind]
        results.insert(index, present)
    return _heads_apart(results)


@rule("RotaryEmbedding")
@rule("RotaryEmbedding", _MICROSOFT)
def _rotary_embedding(step: Step) -> list[Value]:
    x = _arranged(step[0], "heads", "rows")
    operands = {0: x}
    for index, value in list(step.operands.items())[1:]:
        tokens = ["batch", "rows", None] if value.dtype.is_float else ["batch", "rows"]
        is_table = value.dtype.is_float and value.ndim == 2
        operands[index] = [None, None] if is_table else trailing(value, tokens)
    return follow(step, operands, [x])


@rule("Attention GroupQueryAttention MultiHeadAttention", _MICROSOFT)
@rule("AttentionPlugin")
@rule("AttentionPlugin", "trt")
@rule("AttentionPlugin", "trt_edgellm")
def _by_heads(step: Step) -> list[Value]:
    """These pack their operands in many ways. All parts must be in one order, and give results
    of each rank's own. A cache comes out divided as it went in.
    """
    facts = facts_of(step, step.operands, NOT_LINEAR)
    every = [parts for value in step.operands.values() for parts in value.placed]
    caches = [value for value in step.operands.values() if value.ndim > 3 and value.dtype.is_float]
    if step.kind == "MultiHeadAttention" and (key := step.get(1)) and key.ndim == 3:
        follow(replace(step, results=step.results[:1]), {1: ["batch", None, "kv"]}, [])
    results = [typed(facts, kind, None, *every) for kind in step.results]
    for index, kind in enumerate(results[1:], 1):
        if cache := next((each for each in caches if each.ndim == kind.ndim), None):
            keys = [each for each in cache.own if each.kind == "part"] + cache.placed
            results[index] = typed(facts._replace(own=()), kind, None, *keys)
    return results
