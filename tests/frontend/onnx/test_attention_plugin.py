"""AttentionPlugin: its reference against standard ops, and its division by heads."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import assert_close, compile_model, random_feeds, run
from support.onnx_models import onnx_model, saved

HEADS = "num_q_heads=4, num_kv_heads=2, head_size=16"
CACHE = "float[B, 2, 2, C, 16]"
SIZES = {"B": 2, "S": 3, "C": 8, "R": 8}
WEIGHTS = {"wq": (64, 64), "wk": (64, 32), "wv": (64, 32), "wo": (64, 64)}
PROJECT = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) qkv = Concat<axis=-1>(q, k, v)"


def i32(*values):
    return np.array(values, np.int32)


def batched(operands, prefix="", **weights):
    text = f"""(float[B, S, 64] x, {CACHE} past, int32[B] lengths, float[1, R, 8] rope,
        int32[N] starts) => (float[B, S, 64] y, {CACHE} present) {{
      {prefix} {PROJECT}
      a, present = trt.AttentionPlugin<{HEADS}>({operands}, past, lengths, rope, starts)
      flat = Reshape(a, target)
      y = MatMul(flat, wo) }}"""
    return onnx_model(text, target=np.array([0, 0, -1]), **weights or WEIGHTS)


def paged(optional="", attributes=""):
    text = f"""(float[T, 64] x, float[2, 4, 4, 2, 16] past, int32[B] counts, float[T, 8] rope,
        int32[B] pasts, int32[B, 2, 2] table) => (float[T, 64] y, float[2, 4, 4, 2, 16] present) {{
      {PROJECT}
      a, present = trt_edgellm.AttentionPlugin<{HEADS}{attributes}>(
        qkv, past, counts, rope, pasts, table{optional})
      flat = Reshape(a, target)
      y = MatMul(flat, wo) }}"""
    return onnx_model(text, target=np.array([0, -1]), **WEIGHTS, norm=(16,), sinks=(4,))


def standard():
    text = f"""(float[B, S, 64] x, float[B, 2, P, 16] pk, float[B, 2, P, 16] pv, float[B, S, 4] cos,
        float[B, S, 4] sin) => (float[B, S, 64] y, float[B, 2, T, 16] keys) {{
      {PROJECT}
      rq = RotaryEmbedding<num_heads=4, rotary_embedding_dim=8>(q, cos, sin)
      rk = RotaryEmbedding<num_heads=2, rotary_embedding_dim=8>(k, cos, sin)
      a, keys, values = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(rq, rk, v, "", pk, pv)
      y = MatMul(a, wo) }}"""
    return onnx_model(text, 24, **WEIGHTS)


@pytest.mark.parametrize(
    ("length", "past", "lengths", "starts"),
    [(3, 0, i32(3, 3), i32()), (3, 2, i32(3, 3), i32(2, 2)), (1, 4, i32(5, 5), i32(0, 0))],
    ids=["prefill", "chunk", "decode"],
)
@pytest.mark.parametrize("operands", ["qkv", "q, k, v"])
def test_the_reference_is_rope_and_causal_attention(
    tmp_path, operands, length, past, lengths, starts
):
    path = saved(batched(operands), tmp_path)
    feeds = random_feeds(path, **SIZES | {"S": length}) | {"lengths": lengths, "starts": starts}
    found = run(path, feeds)
    cos, sin = np.split(feeds["rope"][[0, 0], past : past + length], 2, axis=-1)
    pk, pv = feeds["past"][:, :, :, :past].swapaxes(0, 1)
    given = {"x": feeds["x"], "pk": pk, "pv": pv, "cos": cos, "sin": sin}
    expected = run(saved(standard(), tmp_path, "standard.onnx"), given)
    assert_close({"y": found["y"], "keys": found["present"][:, 0, :, : past + length]}, expected)
    untouched = (..., slice(past + length, None), slice(None))
    np.testing.assert_array_equal(found["present"][untouched], feeds["past"][untouched])


@pytest.mark.parametrize(("starts", "ids"), [(i32(), 3), (i32(2, 2), 1)], ids=["first", "chunk"])
def test_a_prefill_ignores_the_tree(tmp_path, starts, ids):
    plain, model = saved(batched("qkv"), tmp_path), batched("qkv")
    [node] = [node for node in model.graph.node if node.op_type == "AttentionPlugin"]
    node.attribute.append(onnx.helper.make_attribute("enable_tree_attention", 1))
    for name, shape in {"tree": (2, ids, 1), "places": (2, ids)}.items():
        node.input.append(name)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, "i"), name))
    feeds = random_feeds(plain, **SIZES) | {"lengths": i32(3, 3), "starts": starts}
    assert_close(run(saved(model, tmp_path, "tree.onnx"), feeds), run(plain, feeds))


def paged_feeds(path):
    table = i32([[2, 0], [2, 0]], [[1, 3], [1, 3]])
    return random_feeds(path, T=6) | {"counts": i32(3, 3), "pasts": i32(2, 2), "table": table}


def test_the_paged_form_agrees_with_the_batched(tmp_path):
    path = saved(paged(), tmp_path, "paged.onnx")
    feeds = paged_feeds(path)
    rope = np.random.default_rng(1).standard_normal((1, 8, 8)).astype(np.float32)
    feeds["rope"] = np.tile(rope[0, 2:5], (2, 1))

    def unpaged(pool):
        return pool[:, [2, 0, 1, 3]].reshape(2, 2, 8, 2, 16).transpose(1, 0, 3, 2, 4)

    given = {"x": feeds["x"].reshape(2, 3, 64), "past": unpaged(feeds["past"]), "rope": rope}
    given |= {"lengths": i32(3, 3), "starts": i32(2, 2)}
    found = run(path, feeds)
    found = {"y": found["y"].reshape(2, 3, 64), "present": unpaged(found["present"])}
    assert_close(found, run(saved(batched("qkv"), tmp_path), given))


def plugin_attributes(model):
    [node] = [node for node in model.graph.node if node.op_type == "AttentionPlugin"]
    return {attribute.name: attribute.i for attribute in node.attribute}


def stored(model):
    return {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("operands", ["qkv", "q, k, v"])
def test_heads_and_caches_are_divided(tmp_path, operands, ranks, target):
    model = batched(operands)
    compiled = compile_model(model, tmp_path, "tp-shard", ranks=ranks, target=target)
    compiled.check(random_feeds(compiled.source, **SIZES, N=2))
    whole = stored(model)
    assert compiled.plan["split"]["past"]["axis"] == 2
    for rank, written in enumerate(compiled.ranks):
        counts = {"num_q_heads": 4 // ranks, "num_kv_heads": 1, "head_size": 16}
        assert plugin_attributes(written) == counts
        own, kv = stored(written), rank * 2 // ranks
        np.testing.assert_array_equal(own["wq"], np.split(whole["wq"], ranks, 1)[rank])
        np.testing.assert_array_equal(own["wk"], np.split(whole["wk"], 2, 1)[kv])
        np.testing.assert_array_equal(own["wo"], np.split(whole["wo"], ranks, 0)[rank])


def test_the_paged_form_is_divided_with_its_sinks(tmp_path):
    compiled = compile_model(
        paged(", norm, norm, sinks", ", enable_qk_norm=1"), tmp_path, "tp-shard"
    )
    compiled.check(paged_feeds(compiled.source))
    assert compiled.plan["split"]["past"]["axis"] == 3
    assert [stored(compiled.ranks[0])[name].shape for name in ("norm", "sinks")] == [(16,), (2,)]


def test_nvfp4_weights_are_cut_with_their_scales(tmp_path):
    generator, weights, nodes = np.random.default_rng(0), {"g": np.float32(0.1)}, ""
    for name, (rows, columns) in WEIGHTS.items():
        codes = generator.integers(0, 16, (columns, rows), np.uint8)
        scales = generator.uniform(0.5, 2, (columns, rows // 16))
        weights[f"{name}_q"] = codes.view(ml_dtypes.float4_e2m1fn)
        weights[f"{name}_s"] = scales.astype(ml_dtypes.float8_e4m3fn)
        nodes += f"""{name}_t = DequantizeLinear({name}_s, g)
          {name}_d = DequantizeLinear<axis=-1, block_size=16>({name}_q, {name}_t)
          {name} = Transpose<perm=[1, 0]>({name}_d) """
    model = batched("q, k, v", nodes, **weights)
    model.opset_import[0].version = 23
    compiled = compile_model(model, tmp_path, "tp-shard", target="tensorrt")
    compiled.check(random_feeds(compiled.source, **SIZES, N=2))
    for rank, written in enumerate(compiled.ranks):
        for name in weights.keys() - {"g"}:
            part = np.split(weights[name], 2, axis=int(name.startswith("wo")))[rank]
            assert stored(written)[name].tobytes() == part.tobytes()
