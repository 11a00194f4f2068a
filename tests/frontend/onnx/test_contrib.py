"""onnxruntime's contrib ops: their standard forms and their division, against its own kernels."""

import numpy as np
import onnx
import pytest
from meshwright.api import MeshwrightError, load
from support import assert_close, compile_model, random_feeds, run
from support.onnx_models import onnx_model, saved

MS = "com.microsoft"
X, Y = "float[B, S, 32] x", "float[B, S, 32] y"
ANGLES = np.arange(16)[:, None] * 0.7 ** np.arange(4)
ROPE = {"cos": np.cos(ANGLES).astype(np.float32), "sin": np.sin(ANGLES).astype(np.float32)}
WIDE_ROPE = {name: np.hstack([table, table[::-1]]) for name, table in ROPE.items()}
VECTORS = {"g": (32,), "b": (32,), "c": (32,)}
PAST = "float[B, 4, P, 8] pk, float[B, 4, P, 8] pv"
PRESENT = "float[B, 4, T, 8] keys, float[B, 4, T, 8] values"
KV = "float[B, S, 32] k, float[B, S, 32] v"


def i32(*values):
    return np.array(values, np.int32)


def check(tmp_path, model, given=None, pipeline="", target="tensorrt", tolerance=1e-5, **sizes):
    path = saved(model, tmp_path)
    feeds = random_feeds(path, **{"B": 2, "S": 3, "P": 4, "T": 7} | sizes) | (given or {})
    compiled = load(path)
    compiled.run(pipeline)
    written = compiled.save(tmp_path / "out" / "m.onnx", target=target)
    assert_close(run(written, feeds), run(path, feeds), tolerance)
    return [onnx.load(file).graph for file in sorted(written.parent.glob("*.onnx"))]


def check_decomposed(tmp_path, model, given=None, **sizes):
    [graph] = check(tmp_path, model, given, **sizes)
    assert {node.domain for node in graph.node} <= {"", "trt"}
    assert not any("Simplified" in node.op_type for node in graph.node)


@pytest.mark.parametrize(
    "node",
    [
        f"y = {MS}.Gelu(x)",
        f"y = {MS}.BiasGelu(x, b)",
        f"y = {MS}.FastGelu(x)",
        f"y = {MS}.FastGelu(x, b)",
        f"y = {MS}.QuickGelu(x)",
        f"y = {MS}.QuickGelu<alpha=1.0>(x)",
        f"y = {MS}.FusedMatMul<transB=1, alpha=0.5>(x, w)",
        f"t = {MS}.FusedMatMul<transA=1>(x, x) y = MatMul(x, t)",
        f"t = Transpose<perm=[1, 0, 2]>(x) u = {MS}.FusedMatMul<transBatchA=1, transA=1, transBatchB=1>(t, t) y = MatMul(x, u)",  # noqa: E501
        "y = SimplifiedLayerNormalization<epsilon=0.1>(x, g)",
        f"t = Neg(x) u = Exp(t) y = {MS}.SkipLayerNormalization(x, u, g, b, c)",
        f't = Exp(x) u, "", "", s = {MS}.SkipLayerNormalization(x, t, g) y = Add(u, s)',
        f"t = Exp(x) u, m, d, s = {MS}.SkipSimplifiedLayerNormalization(x, t, g, b) y = Add(u, s)",
    ],
)
def test_simple_ops_in_standard_form(tmp_path, node):
    check_decomposed(tmp_path, onnx_model(f"({X}) => ({Y}) {{ {node} }}", w=(32, 32), **VECTORS))


def test_gpu_only_ops_in_standard_form(tmp_path):
    fused = f"t = {MS}.GemmFastGelu(x, w, d) u = {MS}.BiasSplitGelu(t, d) y = {MS}.BiasAdd(u, b, x)"
    plain = """m = MatMul(x, w) n = Add(m, d) t = Gelu<approximate="tanh">(n) s = Add(t, d)
        l, r = Split<axis=2, num_outputs=2>(s) e = Gelu(r) u = Mul(l, e) y = Sum(u, b, x)"""
    models = [
        onnx_model(f"({X}) => ({Y}) {{ {nodes} }}", w=(32, 64), d=(64,), b=(32,))
        for nodes in (fused, plain)
    ]
    expected = saved(models[1], tmp_path)
    feeds = random_feeds(expected)
    found = compile_model(models[0], tmp_path, target="tensorrt").run(feeds)
    assert_close(found, run(expected, feeds))


@pytest.mark.parametrize("rest", ["", ", mask", ", mask, places"])
def test_embed_layer_norm(tmp_path, rest):
    model = onnx_model(
        f"""(int32[B, S] ids, int32[B, S] kinds, int32[B, S] mask, int32[B, S] places)
        => ({Y}, int32[B] lengths) {{
          y, lengths = {MS}.EmbedLayerNormalization(ids, kinds, words, where, types, g, b{rest})
        }}""",
        words=(9, 32), where=(8, 32), types=(2, 32), **VECTORS,
    )  # fmt: skip
    check_decomposed(tmp_path, model)


@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ("B, S, 32", "B, S", ""),
        ("B, S, 32", "1", "<interleaved=1>"),
        ("B, 4, S, 8", "B, S", ""),
        ("B, S, 32", "B, S", "<num_heads=2, rotary_embedding_dim=8>"),
    ],
)
def test_rotary_embedding(tmp_path, shape, positions, attributes):
    text = f"""(float[{shape}] x, int64[{positions}] p) => (float[{shape}] y) {{
      y = {MS}.RotaryEmbedding{attributes}(x, p, cos, sin) }}"""
    check_decomposed(tmp_path, onnx_model(text, **ROPE))


FLAGS = np.array([[1, 1, 1, 1, 1, 1, 1], [1, 0, 1, 1, 1, 0, 0]], np.int32)


@pytest.mark.parametrize(
    ("attributes", "mask_shape", "mask"),
    [
        (", unidirectional=1", "B, T", FLAGS),
        (", scale=0.2", "B", i32(7, 5)),
        (", mask_filter_value=-1.0", "B, S, T", np.stack([FLAGS, FLAGS[::-1], FLAGS], 1)),
    ],
)
def test_multi_head_attention(tmp_path, attributes, mask_shape, mask):
    text = f"""({X}, {KV}, int32[{mask_shape}] mask, float[1, 4, S, T] bias, {PAST})
      => ({Y}, {PRESENT}) {{
      y, keys, values = {MS}.MultiHeadAttention<num_heads=4{attributes}>(
        x, k, v, b, mask, bias, pk, pv) }}"""
    check_decomposed(tmp_path, onnx_model(text, b=(96,)), {"mask": mask})


@pytest.mark.parametrize(("queries", "keys"), [(1, 7), (3, 7), (3, 2)])
def test_the_last_unidirectional_query_sees_every_key(tmp_path, queries, keys):
    text = f"""({X}, float[B, T, 32] k, float[B, T, 32] v) => ({Y}) {{
      y = {MS}.MultiHeadAttention<num_heads=4, unidirectional=1>(x, k, v) }}"""
    check_decomposed(tmp_path, onnx_model(text), S=queries, T=keys)


@pytest.mark.parametrize("fill", ["-1.0", "-10000.0", "-1.0e30", "-3.4028234e38"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float", 1e-3), ("float16", 4e-3)])
def test_wholly_masked_rows(tmp_path, dtype, tolerance, fill):
    text = f"""({X}, {KV}, int32[B, S] mask) => ({Y}) {{
      y = {MS}.MultiHeadAttention<num_heads=4, unidirectional=1, mask_filter_value={fill}>(
        x, k, v, "", mask) }}"""
    given = {"mask": np.int32([[0, 0, 1], [0, 0, 0]])}
    model = onnx_model(text.replace("float[", f"{dtype}["))
    check_decomposed(tmp_path, model, given, tolerance=tolerance)


def test_rows_wholly_masked_by_an_f16_bias(tmp_path):
    text = f"""({X}, {KV}, float[1, 1, S, S] bias) => ({Y}) {{
      y = {MS}.MultiHeadAttention<num_heads=4>(x, k, v, "", "", bias) }}"""
    given = {"bias": np.full((1, 1, 3, 3), -10000, np.float16)}
    model = onnx_model(text.replace("float[", "float16["))
    check_decomposed(tmp_path, model, given, tolerance=4e-3)


def test_cross_attention_with_cached_keys(tmp_path):
    text = f"({X}, {PAST}) => ({Y}) {{ y = {MS}.MultiHeadAttention<num_heads=4>(x, pk, pv, b) }}"
    check_decomposed(tmp_path, onnx_model(text, b=(96,)))


def test_attention_with_its_projection(tmp_path):
    text = f"""({X}, int32[B, T] mask, float[2, B, 4, P, 8] past)
      => ({Y}, float[2, B, 4, T, 8] present) {{
      y, present = {MS}.Attention<num_heads=4, unidirectional=1>(x, w, b, mask, past) }}"""
    check_decomposed(tmp_path, onnx_model(text, w=(32, 96), b=(96,)), {"mask": FLAGS})


def test_attention_with_narrow_values_and_a_start(tmp_path):
    text = f"""(float[2, S, 32] x, int32[4] mask) => (float[2, S, 16] y) {{
      y = {MS}.Attention<num_heads=4, qkv_hidden_sizes=[32, 32, 16]>(x, w, b, mask) }}"""
    check_decomposed(tmp_path, onnx_model(text, w=(32, 80), b=(80,)), {"mask": i32(3, 2, 1, 0)})


def group_query(attributes="", operands="x, k, v", rest=""):
    text = f"""(float[B, S, 64] x, {KV}, float[B, 2, P, 16] pk,
        float[B, 2, P, 16] pv, int32[B] last, int32 total, int64[B, S] places,
        float[1, 4, S, N] bias)
      => (float[B, S, 64] y, float[B, 2, T, 16] keys, float[B, 2, T, 16] values) {{
      packed = Concat<axis=2>(x, k, v)
      y, keys, values = {MS}.GroupQueryAttention<num_heads=4, kv_num_heads=2{attributes}>(
        {operands}, pk, pv, last, total{rest}) }}"""
    return onnx_model(text, sinks=(4,), norm=(16,), **WIDE_ROPE)


STEPS = {
    "prompt": ({"S": 3, "P": 0, "N": 3}, i32(2, 2), 3),
    "decode of two lengths": ({"S": 1, "P": 4, "N": 5}, i32(4, 2), 5),
    "decode in a long cache": ({"S": 1, "P": 9, "N": 5}, i32(3, 4), 5),
    "second prompt": ({"B": 1, "S": 3, "P": 4, "N": 7}, i32(6), 7),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"attributes": ", do_rotary=1", "operands": 'packed, "", ""', "rest": ", cos, sin"},
        {"attributes": ", local_window_size=2, softcap=1.5, scale=0.5"},
        {"attributes": ", causal=0"},
        {"attributes": ", do_rotary=1, rotary_interleaved=1", "rest": ", cos, sin, places, bias"},
    ],
    ids=["plain", "packed", "window", "bidirectional", "positions"],
)
def test_group_query_attention(tmp_path, form, step):
    sizes, last, total = STEPS[step]
    places = last[:, None].astype(np.int64) + np.arange(sizes["S"])
    given = {"last": last, "total": np.array(total, np.int32), "places": places}
    check_decomposed(tmp_path, group_query(**form), given, **sizes)


def test_a_first_prompt_counts_on_from_the_first_position(tmp_path):
    places = np.int64([[5, 2, 9], [3, 7, 1]])
    given = {"last": i32(2, 2), "total": np.array(3, np.int32), "places": places}
    model = group_query(", do_rotary=1", rest=", cos, sin, places")
    check_decomposed(tmp_path, model, given, P=0, N=3)


@pytest.mark.parametrize("queries", [1, 3, 4])
@pytest.mark.parametrize(("length", "rotary"), [("N", 0), ("N", 1), ("0", 1)])
def test_group_query_attention_without_new_keys(tmp_path, length, rotary, queries):
    text = f"""(float[B, S, 64] x, float[B, {length}, 32] k, float[B, {length}, 32] v,
        float[B, 2, P, 16] pk, float[B, 2, P, 16] pv, int32[B] last, int32 total)
      => (float[B, S, 64] y, float[B, 2, T, 16] keys, float[B, 2, T, 16] values) {{
      y, keys, values = {MS}.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary={rotary}>(
        x, k, v, pk, pv, last, total{", cos, sin" * rotary}) }}"""
    given = {"last": i32(3), "total": np.array(4, np.int32)}
    given |= dict.fromkeys("kv", np.zeros((1, 0, 32), np.float32))
    check_decomposed(tmp_path, onnx_model(text, **WIDE_ROPE), given, B=1, S=queries, N=0)


@pytest.mark.parametrize("width", [1, 3])
def test_a_fill_of_minus_infinity(tmp_path, width):
    """The first query sees only padding. A mask of one flag for all keys is ignored."""
    text = f"""({X}, int32[B, {width}] mask) => ({Y}) {{
      y = {MS}.Attention<num_heads=4, unidirectional=1>(x, qkv, bias, mask) }}"""
    model = onnx_model(text, qkv=(32, 96), bias=(96,))
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("mask_filter_value", -np.inf))
    check_decomposed(tmp_path, model, {"mask": i32([0, 1, 1], [1, 1, 0])[:, :width]})


def test_a_negative_soft_cap_is_ignored(tmp_path):
    text = f"""({X}, {KV}, int32[B] last, int32 total) => ({Y}) {{
      y, keys, values = {MS}.GroupQueryAttention<num_heads=4, kv_num_heads=4, softcap=-0.5>(
        x, k, v, "", "", last, total) }}"""
    check_decomposed(tmp_path, onnx_model(text), {"last": i32(2, 2), "total": np.array(3, "i")})


def test_contrib_quantize_divides_halves_in_f32(tmp_path):
    text = f"(float16[B, 999] x) => (int8[B, 999] y) {{ y = {MS}.QuantizeLinear(x, scale, zero) }}"
    model = onnx_model(text, scale=np.float16(0.0307), zero=np.int8(1))
    check(tmp_path, model, tolerance=0)


def test_a_feature_without_a_standard_form_is_named(tmp_path):
    model = group_query(rest=', "", "", "", "", sinks')
    with pytest.raises(MeshwrightError, match=r"GroupQueryAttention.*attention sinks"):
        compile_model(model, tmp_path, target="tensorrt")


def stored_shapes(graph):
    return {tensor.name: list(tensor.dims) for tensor in graph.initializer}


def attribute(graph, op_type, name):
    [node] = [node for node in graph.node if node.op_type == op_type]
    return next(found.i for found in node.attribute if found.name == name)


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
def test_an_encoder_layer_is_divided(tmp_path, target):
    text = f"""({X}, int32[B] mask) => ({Y}) {{
      a = {MS}.Attention<num_heads=4, qkv_hidden_sizes=[32, 32, 32]>(x, qkv, bias, mask)
      p = MatMul(a, out)
      n = {MS}.SkipLayerNormalization(p, x, g, b, c)
      u = MatMul(n, up)
      h = {MS}.BiasGelu(u, d)
      m = {MS}.FusedMatMul<transB=1>(h, down)
      y = {MS}.SkipLayerNormalization(m, n, g, b, c) }}"""
    weights = {"qkv": (32, 96), "bias": (96,), "out": (32, 32), "up": (32, 64), "down": (32, 64)}
    model = onnx_model(text, d=(64,), **weights, **VECTORS)
    for graph in check(tmp_path, model, {"mask": i32(3, 2)}, "tp-shard", target):
        found = [stored_shapes(graph)[name] for name in weights]
        assert found == [[32, 48], [48], [16, 32], [32, 32], [32, 32]]


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
@pytest.mark.parametrize(("ranks", "heads", "width"), [(2, 2, 64), (4, 1, 48)])
def test_packed_group_query_attention_is_divided(tmp_path, ranks, heads, width, target):
    text = f"""({X}, float[B, 2, P, 16] pk, float[B, 2, P, 16] pv, int32[B] last, int32 total)
      => ({Y}, float[B, 2, T, 16] keys, float[B, 2, T, 16] values) {{
      packed = MatMul(x, qkv)
      a, keys, values = {MS}.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
        packed, "", "", pk, pv, last, total, cos, sin)
      y = MatMul(a, out) }}"""
    model = onnx_model(text, qkv=(32, 128), out=(64, 32), **WIDE_ROPE)
    given = {"last": i32(4, 3), "total": np.array(5, np.int32)}
    for graph in check(tmp_path, model, given, f"tp-shard{{ranks={ranks}}}", target, S=1):
        assert stored_shapes(graph)["qkv"] == [32, width]
        assert target != "onnx" or attribute(graph, "GroupQueryAttention", "num_heads") == heads


def test_multi_head_attention_is_divided_with_its_biases(tmp_path):
    text = f"""({X}, float[1, 4, S, T] bias, {PAST}) => ({Y}, {PRESENT}) {{
      q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
      a, keys, values = {MS}.MultiHeadAttention<num_heads=4>(q, k, v, b, "", bias, pk, pv)
      y = MatMul(a, out) }}"""
    model = onnx_model(text, b=(96,), **dict.fromkeys(("wq", "wk", "wv", "out"), (32, 32)))
    for graph in check(tmp_path, model, None, "tp-shard", "onnx"):
        assert stored_shapes(graph)["b"] == [48]
        assert attribute(graph, "MultiHeadAttention", "num_heads") == 2
