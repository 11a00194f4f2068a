"""onnxruntime's fused activations, matmuls, norms and embeddings."""

import numpy as np

from .draw import CONTRIB, draws


@draws(CONTRIB, "Gelu BiasGelu FastGelu QuickGelu")
def _activation(d):
    bias = {"BiasGelu": "8", "FastGelu": d.maybe("8")}.get(d.kind)
    alpha = d.pick(None, 1.0, -0.5, 0.0) if d.kind == "QuickGelu" else None
    return d.node(d.fed(d.pick("8", "B 8", "B S 8")), d.stored(bias), alpha=alpha)


@draws(CONTRIB, "FusedMatMul")
def _fused_matmul(d):
    attributes, shapes = {"alpha": d.pick(None, 0.5, -2.0, 0.0)}, []
    ranks = d.pick((3, 3), (4, 4), (2, 2), (3, 2), (2, 4), (1, 2), (3, 1), (1, 1))
    for side, matrix, rank in zip("AB", (["S", "4"], ["4", "6"]), ranks, strict=True):
        # Beside a vector, the kernel reads a transposed batch as if it were reshaped.
        is_turned, is_batch_turned = (
            int(ranks != (3, 1) and d.pick(0, 1)),
            min(ranks) > 2 and d.pick(0, 1),
        )
        attributes |= {f"trans{side}": is_turned, f"transBatch{side}": int(is_batch_turned)}
        (first, last), batch = matrix[:: -1 if is_turned else 1], ["3", "B"][4 - rank :]
        dims = [first, *batch, last] if is_batch_turned else [*batch, first, last]
        shapes.append(" ".join(dims) if rank > 1 else "4")
    return d.node(*map(d.fed, shapes), **attributes)


@draws(CONTRIB, "SimplifiedLayerNormalization")
def _simplified_layer_norm(d):
    d.domain, (axis, scale) = "", d.pick((None, "8"), (2, "8"), (1, "4 8"), (-2, "4 8"))
    x, d.float = d.fed("B 4 8"), d.pick(d.float, d.float, np.float32)
    attributes = {"axis": axis, "epsilon": d.maybe(0.1), "stash_type": d.maybe(1)}
    return d.node(x, d.stored(scale), results=d.pick("y", "y", "y inverse"), **attributes)


@draws(CONTRIB, "SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_layer_norm(d):
    shapes = d.pick(("B S 8", "B S 8"), ("B S 8", "1 S 8"), ("B S 8", "S 8"), ("S 8", "S 8"))
    vectors = [d.stored(d.maybe("8")) for _ in range(1 if "Simplified" in d.kind else 2)]
    results = d.pick("y", "y _ _ sum", "y _ _ sum", "y mean inverse sum")
    return d.node(
        *map(d.fed, shapes), d.stored("8"), *vectors, results=results, epsilon=d.maybe(0.1)
    )


@draws(CONTRIB, "EmbedLayerNormalization")
def _embed_layer_norm(d):
    d.float, segments = np.float32, d.maybe("B S")
    return d.node(
        d.fed(*d.integers("B S", 0, 9)),
        d.fed(*d.integers(segments, 0, 2)),
        *map(d.stored, ("9 8", "7 8", segments and "2 8", "8", "8")),
        d.fed(*d.integers(d.maybe("B S"), 0, 2)),
        d.fed(*d.integers(d.pick(None, "B S", "1 S"), 0, 7)),
        results=d.pick("y", "y lengths", "y lengths sum", "y _ sum"),
        epsilon=d.maybe(0.1),
        mask_index_type=d.pick(None, 0, 1),
    )


@draws(CONTRIB, "RotaryEmbedding")
def _rotary_embedding(d):
    width = d.pick(None, 0, 4, 8)
    return d.node(
        d.fed(d.pick("B S 16", "B 2 S 8")),
        d.fed(*d.integers(d.pick("B S", "1", ""), 0, 5, np.int64)),
        *(d.stored(f"12 {(width or 8) // 2}") for _ in "cs"),
        rotary_embedding_dim=width,
        num_heads=2 if width else d.pick(None, 0, 2),
        interleaved=d.maybe(1),
        scale=d.maybe(0.5),
        is_packed_batching=d.pick(None, None, None, 0, 1),
    )
