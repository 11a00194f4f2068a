"""onnxruntime's attention ops."""

import numpy as np

from .draw import CONTRIB, draws


def _padding(d, *more):
    """A mask of flags, or of ends, or of ends and starts."""
    d.sizes["BB"], total = 2 * d.sizes["B"], d.sizes["T"]
    form = d.pick(None, None, "B", "B T", "B T", "B S T", *more)
    d.is_padded = form is not None
    if form == "BB":
        ends, starts = d.integers("B", 1, total + 1)[1], d.integers("B", 0, 2)[1]
        return d.fed(form, np.concatenate([ends, starts]))
    return d.fed(*d.integers(form, 0, total + 1 if form == "B" else d.pick(2, 3)))


def _score_bias(d, heads):
    return d.fed(d.maybe(f"{d.pick('B', 1)} {d.pick(heads, 1)} S T"))


def _score_settings(d):
    fill = d.pick(None, -1.0, -1e30, -np.inf)
    if fill is None and d.is_padded:
        d.tolerance = 1e-3  # In a wholly masked row, f32 rounds each score by that beside -10000.
    return {
        "num_heads": 2,
        "unidirectional": d.maybe(1),
        "scale": d.pick(None, 0.0, 0.2, -0.3),
        "mask_filter_value": fill,
    }


@draws(CONTRIB, "MultiHeadAttention")
def _multi_head_attention(d):
    form, size = d.pick("apart", "apart", "apart", "cached", "packed", "packed kv"), d.pick(8, 8, 4)
    has_past = form == "apart" and d.pick(False, True)
    d.sizes |= {"N": d.pick(d.sizes["S"], 4), "P": d.pick(0, 2) if has_past else 0}
    d.sizes["N"], size = (d.sizes["S"], 8) if form == "packed" else (d.sizes["N"], size)
    d.sizes["T"] = d.sizes["P"] + d.sizes["N"]
    shapes = {
        "apart": ("B S 16", "B N 16", f"B N {2 * size}"),
        "cached": ("B S 16", "B 2 N 8", f"B 2 N {size}"),
        "packed": ("B S 2 3 8", None, None),
        "packed kv": ("B S 16", "B N 2 2 8", None),
    }
    return d.node(
        *map(d.fed, shapes[form]),
        d.stored(d.maybe(str(32 + 2 * size))),
        _padding(d),
        _score_bias(d, 2),
        *(d.fed(f"B 2 P {n}" if has_past else None) for n in (8, size)),
        results=d.pick(*["y keys values"] * 3, "y keys values scores" if has_past else "y"),
        **_score_settings(d),
    )


@draws(CONTRIB, "Attention")
def _attention(d):
    d.float, past = np.float32, d.maybe("2 B 2 P 8")
    widths = d.pick(None, [16, 16, 16], None if past else [16, 16, 8])
    d.sizes["P"] = d.pick(0, 2) if past else 0
    d.sizes["T"], columns = d.sizes["P"] + d.sizes["S"], sum(widths or [48])
    return d.node(
        d.fed("B S 6"),
        d.stored(f"6 {columns}"),
        d.stored(d.pick(None, *[str(columns)] * 7)),
        _padding(d, "BB", "B 1", "1 T"),
        d.fed(past),
        _score_bias(d, 2),
        results="y present" if past or (columns == 48 and d.pick(0, 1)) else "y",
        qkv_hidden_sizes=widths,
        **_score_settings(d),
    )


def _step(d):
    """The lengths of a batch that is at its first prompt, at a later one, or decoding."""
    rows, step = d.sizes["S"], d.pick("prompt", "padded prompt", "later", "later")
    d.is_padded = step == "padded prompt"
    before = d.pick(2, 4) if step == "later" else 0
    d.sizes["B"] = 1 if before and rows > 1 else d.sizes["B"]
    total = d.sizes["T"] = before + rows
    d.sizes["P"] = d.pick(before, total + 2)
    last = d.integers("B", total - 1 if step == "prompt" else 0, total)[1]
    last[0] = total - 1
    return d.fed("B", last), d.fed(d.pick("", "1"), np.int32(total))


@draws(CONTRIB, "GroupQueryAttention")
def _group_query_attention(d):
    lengths, kv, rotary = _step(d), d.pick(1, 2, 4), d.pick(None, "12 8", "12 8", "12 16")
    size = 32 if rotary == "12 16" else d.pick(16, 32)
    packed = (f"B S {(4 + 2 * kv) * size}", None, None)
    qkv = d.pick(packed, (f"B S {4 * size}", *[f"B S {kv * size}"] * 2))
    past = f"B {kv} P {size}" if d.sizes["P"] or d.pick(0, 1) else None
    norm, causal = d.pick(None, None, None, str(size)), d.pick(None, None, 0)
    scores = d.pick(*[None] * 9, 1, 2)
    # For padding whose window holds no key, the kernels for f32 and f16 give different results.
    has_window = causal != 0 and not (d.is_padded and d.float is np.float16)
    return d.node(
        *map(d.fed, (*qkv, past, past)),
        *lengths,
        *map(d.stored, (rotary, rotary)),
        d.fed(*d.integers(rotary and d.maybe("B S"), 0, 6, np.int64)),
        _score_bias(d, 4),
        *map(d.stored, (d.pick(None, None, None, "4"), None, None, norm, norm)),
        results="y keys values scores" if scores else "y keys values",
        num_heads=4,
        kv_num_heads=kv,
        causal=causal,
        do_rotary=rotary and 1,
        local_window_size=d.pick(None, -1, 0, 1, 2) if has_window else None,
        qk_norm_epsilon=d.maybe(0.1),
        q_norm_epsilon=d.maybe(0.5),
        qk_output=scores,
        rotary_interleaved=d.maybe(1),
        scale=d.pick(None, 0.0, 0.2, -0.1),
        smooth_softmax=d.pick(None, None, None, -1, 0, 1),
        softcap=d.pick(None, 0.0, 1.5, -1.5),
    )
