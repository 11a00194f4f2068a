"""Each way of writing attention fuses and keeps its results; look-alikes are left alone."""

import numpy as np
import pytest
from support.attention import (
    GUARDED_PV,
    KT,
    PV,
    QK,
    QKV,
    attention,
    feeds_for,
    kv_heads,
    model,
    ops,
)
from support.compiling import compile_model

BIAS = f"{QKV}, float[B,1,S,T] m"


def fused(source, tmp_path, tolerance=1e-5):
    compiled = compile_model(source, tmp_path, "fuse-attention")
    compiled.check(feeds_for(compiled), tolerance=tolerance)
    compiled.check(feeds_for(compiled, B=1, S=1, T=4), tolerance=tolerance)
    return attention(compiled)


@pytest.mark.parametrize(
    ("nodes", "scale"),
    [
        (f"{KT} l = MatMul(q, kt)", 1),
        (f"{QK} l = Mul(half, s)", 0.5),
        (f"{QK} l = Div(s, two)", 0.5),
        (f"{KT} a = Div(q, two) l = MatMul(a, kt)", 0.5),
        (f"{KT} a = Mul(q, half) b = Mul(kt, half) l = MatMul(a, b)", 0.25),
        ("a = Mul(three, k) b = Transpose<perm=[0,1,3,2]>(a) l = MatMul(q, b)", 3),
        (f"{QK} a = Add(s, m) l = Mul(a, half)", 0.5),
        (f"{QK} a = Mul(s, three) b = Sub(a, m) c = Div(b, two) l = Add(m, c)", 1.5),
        (f"{QK} a = ReduceMax(s, last) l = Sub(s, a)", 1),
        (
            "a = Shape<start=2>(k) b = Concat<axis=0>(last, a) c = Reshape(k, b)"
            " d = Transpose<perm=[0,2,1]>(c) e = Shape(k) f = Gather(e, swap)"
            " g = Reshape(d, f) h = Mul(g, half) l = MatMul(q, h)",
            0.5,
        ),
    ],
)
def test_scale_in_any_position(nodes, scale, tmp_path):
    op = fused(model(BIAS, f"{nodes} {PV}", last=[-1], swap=[0, 1, 3, 2]), tmp_path)
    assert op.attr("scale") == scale
    assert list(op.operands[:3]) == list(op.parent.args[:3])


def test_scale_computed_from_the_head_size(tmp_path):
    nodes = """
        a = Shape(q) b = Slice(a, three_, four) c = Cast<to=1>(b) d = Sqrt(c) e = Div(one, d)
        r = Sqrt(e) qs = Mul(q, r) ks = Mul(kt, r) l = MatMul(qs, ks)"""
    source = model(QKV, f"{KT} {nodes} {PV}", three_=[3], four=[4], one=1.0)
    assert fused(source, tmp_path).attr("scale") == pytest.approx(8**-0.5)


@pytest.mark.parametrize("shape", ["1", "4,1,1", "B,1,S,1"])
def test_factor_that_is_not_constant_moves_to_the_queries(shape, tmp_path):
    fused(model(f"{BIAS}, float[{shape}] t", f"{QK} a = Mul(s, t) l = Add(a, m) {PV}"), tmp_path)


@pytest.mark.parametrize(
    "shape", ["T", "S,T", "1,T", "4,S,T", "B,1,1,T", "B,1,S,1", "1,4,1,T", "B,4,S,T", "1"]
)
def test_mask_of_any_broadcast_shape(shape, tmp_path):
    fused(model(f"{QKV}, float[{shape}] m", f"{QK} l = Add(s, m) {PV}"), tmp_path)


def test_mask_whose_sizes_have_other_names(tmp_path):
    source = model(f"{QKV}, float[B2,1,S2,T2] m", f"{QK} l = Add(s, m) {PV}")
    compiled = compile_model(source, tmp_path, "fuse-attention")
    attention(compiled)
    for sizes in ({"B2": 2, "S2": 3, "T2": 5}, {"B2": 1, "S2": 1, "T2": 1}):
        compiled.check(feeds_for(compiled, **sizes))
    compiled.check(feeds_for(compiled, B=1, S=1, B2=2, S2=3, T2=5))


def test_softcap_precedes_the_mask(tmp_path):
    nodes = "a = Mul(s, half) b = Div(a, three) c = Tanh(b) d = Mul(c, three) l = Add(d, m)"
    op = fused(model(BIAS, f"{QK} {nodes} {GUARDED_PV}"), tmp_path)
    assert (op.attr("scale"), op.attr("softcap")) == (0.5, 3)


def test_float32_softmax_in_a_float16_model(tmp_path):
    nodes = "a = Add(s, m) l = Cast<to=1>(a) p = Softmax(l) w = Cast<to=10>(p) y = MatMul(w, v)"
    op = fused(model(BIAS, f"{QK} {nodes}", dtype=np.float16), tmp_path, 5e-3)
    assert op.attr("softmax_precision") == 1
    assert str(op.results[0].type.dtype) == "f16"


def test_float32_mask_in_a_float16_model_keeps_its_type(tmp_path):
    nodes = "a = Cast<to=1>(s) l = Add(a, m) p = Softmax(l) w = Cast<to=10>(p) y = MatMul(w, v)"
    source = model(f"{QKV}, single[B,1,S,T] m", f"{QK} {nodes}", dtype=np.float16)
    assert str(fused(source, tmp_path, 5e-3).operands[3].type.dtype) == "f32"


@pytest.mark.parametrize(
    ("q", "kv", "mask", "heads"),
    [
        ("", "", "S,T", (1, 1)),
        ("B,", "B,", "B,1,T", (1, 1)),
        ("B,", "", "S,T", (1, 1)),
        ("B,4,", "B,1,", "B,1,S,T", (4, 1)),
        ("B,4,", "4,", "B,1,S,T", (4, 4)),
        ("1,4,", "B,4,", "B,1,1,T", (4, 4)),
        ("B,2,3,", "B,2,1,", "B,1,1,S,T", (6, 2)),
        ("B,2,3,", "B,2,1,", "2,1,S,T", (6, 2)),
        ("B,2,3,", "B,1,3,", "3,S,T", (6, 6)),
        ("B,4,1,", "B,4,1,", "B,1,1,S,T", (4, 4)),
        ("B,W,4,", "B,W,4,", "W,1,S,T", (4, 4)),
    ],
)
def test_any_rank_and_broadcast(q, kv, mask, heads, tmp_path):
    inputs = f"float[{q}S,8] q, float[{kv}8,T] kt, float[{kv}T,6] v, float[{mask}] m"
    nodes = f"s = MatMul(q, kt) l = Add(s, m) {PV}"
    op = fused(model(inputs, nodes, f"float[{'?,' * q.count(',')}?,?] y"), tmp_path)
    assert (op.operands[0].type.shape[1], kv_heads(op)) == heads


def test_heads_merged_into_the_batch_and_parted_for_the_mask(tmp_path):
    nodes = """
        qs = Shape<start=2>(q) qm = Concat<axis=0>(any, qs) q3 = Reshape(q, qm)
        ks = Shape<start=2>(k) km = Concat<axis=0>(any, ks) k3 = Reshape(k, km) v3 = Reshape(v, km)
        kt = Transpose<perm=[0,2,1]>(k3) s = MatMul(q3, kt) a = Add(s, alibi)
        st = Shape<start=1>(a) parted = Concat<axis=0>(any, heads, st) b = Reshape(a, parted)
        l = Add(b, m) p = Softmax(l) merged = Shape(a) w = Reshape(p, merged) y = MatMul(w, v3)"""
    source = model(f"{BIAS}, float[1,1,T] alibi", nodes, "float[?,?,?] y", any=[-1], heads=[4])
    op = fused(source, tmp_path)
    assert list(op.operands[:3]) == list(op.parent.args[:3])
    assert op.operands[3].type.shape[1] == 1


def test_heads_folded_into_the_queries(tmp_path):
    inputs = "float[B,12,8] q, float[B,8,T] kt, float[B,T,8] v, float[B,3,1,T] m"
    nodes = """
        s = MatMul(q, kt) a = Reshape(s, parted) l = Add(a, m) p = Softmax(l)
        merged = Shape(s) w = Reshape(p, merged) y = MatMul(w, v)"""
    fused(model(inputs, nodes, "float[?,?,?] y", parted=[0, 3, 4, -1]), tmp_path)


@pytest.mark.parametrize(
    ("q", "kv", "scores", "result"),
    [
        ("B,4,S,8", "B,4,T,8", "...id,...jd->...ij", "...ij,...jd->...id"),
        ("B,S,4,8", "B,T,4,8", "bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd"),
        ("B,4,S,8", "B,T,8", "bhid,bjd->bhij", "bhij,bjd->bhid"),
    ],
)
def test_einsum(q, kv, scores, result, tmp_path):
    nodes = f"""
        s = Einsum<equation="{scores}">(q, k) l = Mul(s, half) p = Softmax(l)
        y = Einsum<equation="{result}">(p, v)"""
    fused(model(f"float[{q}] q, float[{kv}] k, float[{kv}] v", nodes), tmp_path)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (f"{QK} p = Softmax<axis=2>(s) y = MatMul(p, v)", "no form for MatMul, Softmax, MatMul"),
        (f"{QK} l = Mul(s, m) {PV}", "no form for MatMul, Mul, Softmax"),
        (f"{QK} l = Sub(m, s) {PV}", "no form for MatMul, Sub, Softmax"),
        (f"{QK} l = Div(two, s) {PV}", "no form for MatMul, Div, Softmax"),
        (f"{QK} a = Add(s, m) l = Tanh(a) {PV}", "no form for MatMul, Add, Tanh"),
        (f"{QK} p = Softmax(s) w = Mul(p, m) y = MatMul(w, v)", "Softmax, Mul, MatMul"),
        (f"{QK} l = Mul(s, minus) {PV}", "cannot scale the scores by -1"),
        (f"{QK} l = Mul(s, zero) {PV}", "cannot scale the scores by 0"),
        (f"{QK} l = Add(s, s) {PV}", "reads the scores twice"),
        (f"{QK} c = Less(m, zero) l = Where(c, s, zero) {PV}", "replaced by 0, which does not"),
        (
            f"{QK} c = Less(m, zero) a = Where(c, s, modest) l = Add(a, m) {PV}",
            "replaced by -10000 and others have a mask added",
        ),
        (
            f"{QK} p = Softmax(s) a = MatMul(p, v) b = MatMul(p, k) y = Add(a, b)",
            "several readers",
        ),
    ],
)
def test_declines_with_a_reason(nodes, reason, tmp_path):
    source = model(BIAS, nodes, minus=-1.0, modest=-1e4)
    compiled = compile_model(source, tmp_path, "fuse-attention,fuse-gqa")
    [remark] = compiled.report.diagnostics
    assert reason in remark.message
    assert str(compiled.model) == str(compile_model(source, tmp_path, "canonicalize").model)


def test_weights_that_are_an_output_stay(tmp_path):
    source = model(QKV, f"{KT} l = MatMul(q, kt) {PV}", "float[B,4,S,8] y, float[B,4,S,T] p")
    assert "also an output" in str(compile_model(source, tmp_path, "fuse-attention").report)


def test_a_router_is_not_attention(tmp_path):
    weights = {"kt": np.ones((8, 4), np.float32), "v": np.ones((4, 8), np.float32)}
    source = model("float[B,S,8] x", f"l = MatMul(x, kt) {PV}", "float[B,S,8] y", **weights)
    compiled = compile_model(source, tmp_path, "fuse-attention")
    assert not ops(compiled, "Attention")
    assert not compiled.report.diagnostics
