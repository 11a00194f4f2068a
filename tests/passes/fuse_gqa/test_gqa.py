"""fuse-gqa: the repeats that it removes, and the graphs whose meaning a careless fusion changes."""

import numpy as np
import onnx.reference
import pytest
from support.attention import attention, feeds_for, kv_heads, model, ops
from support.compiling import assert_close, compile_model

NEW = "float[B,4,S,4] q, float[B,2,S,4] k, float[B,2,S,4] v"
CACHED = f"{NEW}, float[B,2,P,4] pk, float[B,2,P,4] pv"
PRESENT = "float[B,4,S,4] y, float[B,2,?,4] ck, float[B,2,?,4] cv"
CONCATS = "ck = Concat<axis=-2>(pk, k) cv = Concat<axis=2>(pv, v)"
ATTEND = "y = Attention(q, rk, rv)"
EXPAND = "u# = Unsqueeze(c#, at2) e# = Expand(u#, twice2) r# = Reshape(e#, heads)"
CONSTANTS = {
    "at1": [1],
    "at2": [2],
    "at3": [3],
    "twice1": [1, 2, 1, 1, 1],
    "twice2": [1, 1, 2, 1, 1],
    "twice3": [1, 1, 1, 2, 1],
    "heads": [0, 4, -1, 4],
}


def both(nodes):
    """`nodes` for the keys and for the values, with # for k or v."""
    return f"{nodes.replace('#', 'k')} {nodes.replace('#', 'v')}"


def fuse(tmp_path, nodes, inputs=CACHED, outputs=PRESENT, opset=23, **constants):
    source = model(inputs, nodes, outputs, opset=opset, **{**CONSTANTS, **constants})
    return compile_model(source, tmp_path, "fuse-gqa")


def check(compiled, **sizes):
    return compiled.check(feeds_for(compiled, **{"S": 2, "P": 3, "T": 5, **sizes}))


def has_past(op):
    return op.input(4) is not None


@pytest.mark.parametrize(
    ("repeat", "constants"),
    [
        (EXPAND, {}),
        (EXPAND, {"at2": [-3]}),
        (EXPAND.replace("Expand", "Tile"), {}),
        ("u# = Unsqueeze(c#, at2) e# = Concat<axis=2>(u#, u#) r# = Reshape(e#, heads)", {}),
        ("e# = Tile(c#, rows) r# = Reshape(e#, heads)", {"rows": [1, 1, 2, 1]}),
        ("r# = Gather<axis=1>(c#, each)", {"each": [0, 0, 1, 1]}),
    ],
)
def test_repeat_and_cache_are_folded_in(repeat, constants, tmp_path):
    compiled = fuse(tmp_path, f"{CONCATS} {both(repeat)} {ATTEND}", **constants)
    op = attention(compiled)
    assert [value for value in op.inputs if value] == list(op.parent.args)
    check(compiled)
    check(compiled, B=1, S=1, P=0)


def test_values_of_another_head_size_in_plain_ops(tmp_path):
    inputs = CACHED.replace("4] v", "6] v").replace("4] pv", "6] pv")
    repeats = both(EXPAND).replace("(ev, heads)", "(ev, wide)")
    plain = "kt = Transpose<perm=[0,1,3,2]>(rk) s = MatMul(q, kt) p = Softmax(s) y = MatMul(p, rv)"
    nodes = f"{CONCATS} {repeats} {plain}"
    compiled = fuse(tmp_path, nodes, inputs, "float[B,4,S,6] y", wide=[0, 4, -1, 6])
    assert has_past(attention(compiled))
    assert kv_heads(attention(compiled)) == 2
    check(compiled)


@pytest.mark.parametrize(
    ("kv", "repeat", "heads"),
    [
        ("B,2,T,4", EXPAND, 2),
        ("B,2,T,4", EXPAND.replace("r# =", "x# =") + " r# = Mul(x#, half)", 2),
        ("B,1,T,4", "r# = Expand(c#, all)", 1),
        ("B,1,T,4", "r# = Tile(c#, all)", 1),
        (
            "B,T,2,4",
            "u# = Unsqueeze(c#, at3) e# = Expand(u#, twice3) x# = Reshape(e#, late)"
            " r# = Transpose<perm=[0,2,1,3]>(x#)",
            2,
        ),
        ("B,T,2,4", "x# = Gather<axis=2>(c#, each) r# = Transpose<perm=[0,2,1,3]>(x#)", 2),
    ],
)
def test_repeat_without_a_cache(kv, repeat, heads, tmp_path):
    inputs = f"float[B,4,S,4] q, float[{kv}] ck, float[{kv}] cv"
    constants = {"all": [1, 4, 1, 1], "late": [0, 0, 4, 4], "each": [0, 0, 1, 1]}
    compiled = fuse(tmp_path, f"{both(repeat)} {ATTEND}", inputs, "float[B,4,S,4] y", **constants)
    assert kv_heads(attention(compiled)) == heads
    check(compiled)


def test_repeat_under_a_mask_that_may_widen_the_batch(tmp_path):
    plain = "kt = Transpose<perm=[0,1,3,2]>(rk) s = MatMul(q, kt) l = Add(s, m)"
    nodes = f"{CONCATS} {both(EXPAND)} {plain} p = Softmax(l) y = MatMul(p, rv)"
    compiled = fuse(tmp_path, nodes, f"{CACHED}, float[B2,1,S,T] m", "float[?,4,S,4] y")
    assert kv_heads(attention(compiled)) == 2
    check(compiled, B=1, B2=3)


def test_repeat_in_rank_3_operands(tmp_path):
    repeat = "u# = Reshape(c#, parted) e# = Expand(u#, twice3) r# = Reshape(e#, merged)"
    nodes = f"{both(repeat)} y = Attention<q_num_heads=4, kv_num_heads=4>(q, rk, rv)"
    inputs = "float[B,S,16] q, float[B,T,8] ck, float[B,T,8] cv"
    shapes = {"parted": [0, 0, 2, 1, 4], "merged": [0, 0, 16]}
    compiled = fuse(tmp_path, nodes, inputs, "float[B,S,16] y", **shapes)
    assert attention(compiled).attr("kv_num_heads") == 2
    check(compiled)


def test_causal_mask_keeps_its_alignment(tmp_path):
    compiled = fuse(tmp_path, f"{CONCATS} {both(EXPAND)} y = Attention<is_causal=1>(q, rk, rv)")
    assert kv_heads(attention(compiled)) == 2
    assert "cache stays outside" in str(compiled.report)
    check(compiled)
    found = check(compiled, S=1, P=3)
    np.testing.assert_allclose(found["y"][:, ::2, 0], found["cv"][:, :, 0], atol=1e-6)


def test_causal_query_after_a_past_operand_sees_every_key(tmp_path):
    nodes = "y, ck, cv = Attention<is_causal=1>(q, k, v, , pk, pv)"
    found = check(fuse(tmp_path, nodes), S=1, P=3)
    assert_close(found, check(fuse(tmp_path, f"{CONCATS} y = Attention(q, ck, cv)"), S=1, P=3))


def test_window_keeps_its_alignment(tmp_path):
    nodes = f"{CONCATS} {both(EXPAND)} y = Attention<left_window_size=1>(q, rk, rv)"
    compiled = fuse(tmp_path, nodes, opset=25)
    assert kv_heads(attention(compiled)) == 2
    assert not has_past(attention(compiled))
    feeds = feeds_for(compiled, S=2, P=3)
    source, result = (
        onnx.reference.ReferenceEvaluator(str(path)).run(["y"], feeds)[0]
        for path in (compiled.reference, compiled.path)
    )
    np.testing.assert_allclose(result, source, atol=1e-6)


@pytest.mark.parametrize(
    ("repeat", "constants"),
    [
        (EXPAND, {"twice2": [2, 1, 1, 1, 1, 1], "heads": [1, 4, -1, 4]}),
        ("u# = Unsqueeze(c#, at1) e# = Expand(u#, twice1) r# = Reshape(e#, heads)", {}),
        ("r# = Tile(c#, tiled)", {"tiled": [1, 2, 1, 1]}),
        ("r# = Gather<axis=1>(c#, tiled)", {"tiled": [0, 1, 0, 1]}),
        ("u# = Unsqueeze(c#, at3) e# = Expand(u#, twice3) r# = Reshape(e#, heads)", {}),
        ("u# = Unsqueeze(c#, at2) r# = Reshape(u#, heads)", {}),
    ],
    ids=["expand target", "unsqueeze at 1", "tile", "gather", "rows", "sequence cut into heads"],
)
def test_other_orders_are_not_repeats(repeat, constants, tmp_path):
    inputs = CACHED.replace("B,", "1,").replace("S,", "2,").replace("P,", "2,")
    nodes = f"{CONCATS} {both(repeat)} {ATTEND}"
    compiled = fuse(tmp_path, nodes, inputs, "float[1,4,2,4] y", **constants)
    assert kv_heads(attention(compiled)) == 4
    check(compiled)


def test_mask_sized_from_the_present_cache(tmp_path):
    mask = """
        t = Shape<start=2, end=3>(ck) s = Shape<start=2, end=3>(q) size = Concat<axis=0>(s, t)
        m = ConstantOfShape<value=float[1] {1}>(size) tri = Trilu(m)"""
    compiled = fuse(tmp_path, f"{CONCATS} {both(EXPAND)} {mask} y = Attention(q, rk, rv, tri)")
    assert has_past(attention(compiled))
    check(compiled)


def test_mask_computed_from_the_present_cache(tmp_path):
    mask = "ct = Transpose<perm=[0,1,3,2]>(ck) a = MatMul(k, ct) m = ReduceMax(a, at1)"
    compiled = fuse(tmp_path, f"{CONCATS} {both(EXPAND)} {mask} y = Attention(q, rk, rv, m)")
    assert kv_heads(attention(compiled)) == 2
    assert "cycle" in str(compiled.report)
    check(compiled)


def test_other_readers_of_the_intermediates(tmp_path):
    nodes = f"{CONCATS} {both(EXPAND)} y, , , qk = Attention(q, rk, rv)"
    compiled = fuse(tmp_path, nodes, outputs=f"{PRESENT}, float[B,4,?,4] rk, float[B,4,S,?] qk")
    assert has_past(attention(compiled))
    check(compiled)


def test_head_counts_are_dropped(tmp_path):
    attend = "y = Attention<q_num_heads=4, kv_num_heads=4>(q, rk, rv)"
    compiled = fuse(tmp_path, f"{CONCATS} {both(EXPAND)} {attend}")
    assert "kv_num_heads" not in attention(compiled).attrs
    feeds = feeds_for(compiled, S=2, P=3)
    plain = fuse(tmp_path, f"{CONCATS} {both(EXPAND)} {ATTEND}")
    assert_close(compiled.run(feeds), plain.check(feeds))


def test_anonymous_dims_are_not_equal(tmp_path):
    inputs = CACHED.replace("S,", "?,").replace("P,", "?,")
    compiled = fuse(tmp_path, f"{CONCATS} {both(EXPAND)} {ATTEND}", inputs, "float[B,4,?,4] y")
    generator = np.random.default_rng(0)
    lengths = {"q": 2, "k": 2, "v": 4, "pk": 3, "pv": 1}
    feeds = {
        name: generator.standard_normal((2, 4 if name == "q" else 2, length, 4), np.float32)
        for name, length in lengths.items()
    }
    compiled.check(feeds)
    assert not has_past(attention(compiled))


def test_lengths_operand_keeps_the_cache_outside(tmp_path):
    nodes = f"{CONCATS} {both(EXPAND)} y = Attention(q, rk, rv, , , , n)"
    compiled = fuse(tmp_path, nodes, f"{CACHED}, int64[B] n", opset=24)
    assert not has_past(attention(compiled))
    compiled.check({**feeds_for(compiled, S=2, P=3), "n": np.array([5, 3])})


def test_two_layers_share_one_cache(tmp_path):
    nodes = f"{CONCATS} {both(EXPAND)} a = Attention(q, rk, rv) y = Attention(a, rk, rv)"
    compiled = fuse(tmp_path, nodes)
    assert [(kv_heads(op), has_past(op)) for op in ops(compiled, "Attention")] == [
        (2, True),
        (2, False),
    ]
    check(compiled)


def test_second_step_is_fed_from_the_first(tmp_path):
    compiled = fuse(tmp_path, f"{CONCATS} {both(EXPAND)} {ATTEND}")
    first = check(compiled, S=3, P=0)
    assert list(first) == ["y", "ck", "cv"]
    compiled.check({**feeds_for(compiled, S=1), "pk": first["ck"], "pv": first["cv"]})


@pytest.mark.parametrize(
    "nodes",
    [
        "r# = Concat<axis=1>(c#, c#)",
        "u# = Unsqueeze(c#, at2) n# = Neg(u#) e# = Concat<axis=2>(u#, n#) r# = Reshape(e#, heads)",
    ],
)
def test_other_concats_of_heads_are_not_repeats(tmp_path, nodes):
    compiled = fuse(tmp_path, f"{CONCATS} {both(nodes)} {ATTEND}")
    assert kv_heads(attention(compiled)) == 4
    check(compiled)
