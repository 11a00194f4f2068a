"""One block of routed experts in each of its spellings, as an ONNX model.

Each takes `x: [T, 16]` and the router's `scores: [T, experts]`, so a test can force the routing.
"""

import numpy as np

from .onnx_models import onnx_model

WIDTH, HIDDEN = 16, 32


def _noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / 4


def block(body, experts=5, choices=2, outputs="", **weights):
    """`body` gives `y` from `x`, and from each token's best `shares` and `chosen` experts."""
    stored = {
        "up": _noise(1, experts, WIDTH, HIDDEN),
        "up_bias": _noise(2, experts, HIDDEN),
        "down": _noise(3, experts, HIDDEN, WIDTH),
        "down_bias": _noise(4, experts, WIDTH),
    }
    stored |= {f"{name}{e}": stack[e] for name, stack in stored.items() for e in range(experts)}
    stored |= {f"e{e}": np.array(e) for e in range(experts + 1)}
    stored |= {f"axis{axis}": np.array([axis]) for axis in range(4)}
    stored |= {"k": np.array([choices]), "copies": np.array(choices), "flat": np.array([-1])}
    stored |= {"zero": np.float32(0), "numbers": np.arange(experts), "depth": np.array(experts)}
    stored |= {"by_choice": np.array([-1, choices, WIDTH]), "off_on": np.array([0, 1])}
    stored |= {"width": np.array([WIDTH])}
    text = f"""(float[T, {WIDTH}] x, float[T, {experts}] scores)
        => (float[T, {WIDTH}] y{outputs}) {{
        probabilities = Softmax(scores)
        shares, chosen = TopK(probabilities, k)
        {body} }}"""
    words = set(text.translate(str.maketrans("(),", "   ")).split())
    return onnx_model(text, **{name: a for name, a in (stored | weights).items() if name in words})


def _expert(e, rows):
    return f"""
        a{e} = Gemm({rows}, up{e}, up_bias{e})  h{e} = Tanh(a{e})
        m{e} = MatMul(h{e}, down{e})  out{e} = Add(m{e}, down_bias{e})"""


_SCATTERED = """sizes = Shape(scores)  zeros = Expand(zero, sizes)
    gates = ScatterElements<axis = 1>(zeros, chosen, shares)"""
_MIXED = (
    "s = Unsqueeze(shares, axis2)  terms = Mul(out, s)  y = ReduceSum<keepdims = 0>(terms, axis1)"
)


def gathered(experts):
    return f"""
        w1 = Gather(up, chosen)  b1 = Gather(up_bias, chosen)
        w2 = Gather(down, chosen)  b2 = Gather(down_bias, chosen)
        a = Einsum<equation = "th,tkhi->tki">(x, w1)  c = Add(a, b1)  h = Tanh(c)
        row = Unsqueeze(h, axis2)  m = MatMul(row, w2)  n = Squeeze(m, axis2)  out = Add(n, b2)
        {_MIXED}"""


def dense(experts):
    return f"""{_SCATTERED}
        b1 = Unsqueeze(up_bias, axis1)  b2 = Unsqueeze(down_bias, axis1)
        a = MatMul(x, up)  c = Add(a, b1)  h = Tanh(c)  m = MatMul(h, down)  out = Add(m, b2)
        turned = Transpose(gates)  s = Unsqueeze(turned, axis2)  terms = Mul(out, s)
        y = ReduceSum<keepdims = 0>(terms, axis0)"""


def einsums(experts):
    return """
        marks = OneHot(chosen, depth, off_on)  hot = Cast<to = 1>(marks)
        gates = Einsum<equation = "tk,tke->te">(shares, hot)
        a = Einsum<equation = "th,ehi->tei">(x, up)  c = Add(a, up_bias)  h = Tanh(c)
        m = Einsum<equation = "tei,eih->teh">(h, down)  out = Add(m, down_bias)
        y = Einsum<equation = "te,teh->th">(gates, out)"""


def one_einsum(experts):
    return f"""{_SCATTERED}
        a = Einsum<equation = "th,ehi->eti">(x, up)  h = Tanh(a)
        y = Einsum<equation = "eti,eih,te->th">(h, down, gates)"""


def picked(experts):
    return f"""
        a = Einsum<equation = "th,ehi->tei">(x, up)  c = Add(a, up_bias)  h = Tanh(c)
        all = Einsum<equation = "tei,eih->teh">(h, down)
        column = Unsqueeze(chosen, axis2)  places = Expand(column, width)
        out = GatherElements<axis = 1>(all, places)  {_MIXED}"""


def stacked(experts):
    turns = (f"{_expert(e, 'x')} item{e} = Unsqueeze(out{e}, axis1)" for e in range(experts))
    return f"""{_SCATTERED} {" ".join(turns)}
        out = Concat<axis = 1>({", ".join(f"item{e}" for e in range(experts))})
        s = Unsqueeze(gates, axis2)  terms = Mul(out, s)
        y = ReduceSum<keepdims = 0>(terms, axis1)"""


def masked_loop(experts):
    turns = (
        f"""{_expert(e, "x")}
        is{e} = Equal(chosen, e{e})  own{e} = Where(is{e}, shares, zero)
        gate{e} = ReduceSum(own{e}, axis1)  term{e} = Mul(out{e}, gate{e})
        sum{e + 1} = Add(sum{e}, term{e})"""
        for e in range(experts)
    )
    return f"size = Shape(x) sum0 = Expand(zero, size) {' '.join(turns)} y = Identity(sum{experts})"


def lookup_loop(experts):
    turns = (
        f"""is{e} = Equal(chosen, e{e})  found{e} = NonZero(is{e})
        tokens{e} = Gather(found{e}, e0)  pairs{e} = Transpose(found{e})
        rows{e} = Gather(x, tokens{e})  {_expert(e, f"rows{e}")}
        own{e} = GatherND(shares, pairs{e})  gate{e} = Unsqueeze(own{e}, axis1)
        term{e} = Mul(out{e}, gate{e})  places{e} = Unsqueeze(tokens{e}, axis1)
        sum{e + 1} = ScatterND<reduction = "add">(sum{e}, places{e}, term{e})"""
        for e in range(experts)
    )
    return f"size = Shape(x) sum0 = Expand(zero, size) {' '.join(turns)} y = Identity(sum{experts})"


def split(experts):
    names = {stem: ", ".join(f"{stem}{e}" for e in range(experts)) for stem in ("rows", "out")}
    return f"""
        keys = Reshape(chosen, flat)  count = Shape(keys)
        ascending, order = TopK<largest = 0>(keys, count)
        marks = OneHot(keys, depth, off_on)  sizes = ReduceSum<keepdims = 0>(marks, axis0)
        tokens = Div(order, copies)  rows = Gather(x, tokens)
        {names["rows"]} = Split(rows, sizes)
        {" ".join(_expert(e, f"rows{e}") for e in range(experts))}
        joined = Concat<axis = 0>({names["out"]})
        counting, back = TopK<largest = 0>(order, count)
        unsorted = Gather(joined, back)  out = Reshape(unsorted, by_choice)  {_MIXED}"""


SPELLINGS = {
    each.__name__: each
    for each in (
        gathered,
        dense,
        einsums,
        one_einsum,
        picked,
        stacked,
        masked_loop,
        lookup_loop,
        split,
    )
}


def mixture(spelling, experts=5, choices=2):
    return block(SPELLINGS[spelling](experts), experts, choices)


def routings(experts=5, choices=2, tokens=7):
    """Feeds with a random routing, with all tokens on the first or last experts, and one token."""
    for count, favoured in (
        (tokens, []),
        (tokens, range(choices)),
        (tokens, range(-choices, 0)),
        (1, []),
    ):
        scores = 4 * _noise(6, count, experts)
        scores[:, list(favoured)] += 10
        yield {"x": 4 * _noise(5, count, WIDTH), "scores": scores}
