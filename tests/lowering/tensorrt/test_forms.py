"""Each rewrite gives the numbers of ONNX's reference for the original, and TensorRT builds it."""

import numpy as np
import onnx
import pytest
from meshwright.verify.tensorrt import build
from onnx.reference import ReferenceEvaluator
from support import assert_close, compile_model
from support.tensorrt import needs_tensorrt

QKV = "float[B, 4, S, 8] q, float[B, 2, S, 8] k, float[B, 2, S, 8] v"
CACHE = "float[B, 2, P, 8] pk, float[B, 2, P, 8] pv"
Y = "float[B, 4, S, 8] y"
PRESENT = "float[B, 2, T, 8] keys, float[B, 2, T, 8] values"
LONG = "float[B, 4, S, 8] q, float[B, 2, T, 8] k, float[B, 2, T, 8] v"
SIZES = {"B": 2, "S": 3, "P": 4, "T": 7}

# Inputs, outputs, body, and how many Attention ops are left.
ATTENTION = {
    "causal": (QKV, Y, "y = Attention<is_causal = 1, scale = 0.3>(q, k, v)", 1),
    "causal with a mask": (
        f"{QKV}, bool[B, 1, S, S] m", Y, "y = Attention<is_causal = 1>(q, k, v, m)", 1),
    "causal with a bias and a cache": (
        f"{QKV}, float[S, T] m, {CACHE}", f"{Y}, {PRESENT}",
        "y, keys, values = Attention<is_causal = 1>(q, k, v, m, pk, pv)", 1),
    "causal with a cache": (
        f"{QKV}, {CACHE}", f"{Y}, {PRESENT}",
        'y, keys, values = Attention<is_causal = 1>(q, k, v, "", pk, pv)', 1),
    "presents without a past": (
        QKV, f"{Y}, float[B, 2, S, 8] keys, float[B, 2, S, 8] values",
        "y, keys, values = Attention(q, k, v)", 1),
    "valid lengths and a short mask": (
        f"{LONG}, float[S, 6] m, int64[B] lengths", Y,
        'y = Attention<is_causal = 1>(q, k, v, m, "", "", lengths)', 1),
    "windows": (
        LONG, Y, "y = Attention<left_window_size = 1, right_window_size = 2>(q, k, v)", 1),
    "three dims": (
        "float[B, S, 32] q, float[B, T, 16] k, float[B, T, 16] v", "float[B, S, 32] y",
        "y = Attention<q_num_heads = 4, kv_num_heads = 2>(q, k, v)", 1),
    "mask of another type": (f"{QKV}, float16[S, S] m", Y, "y = Attention(q, k, v, m)", 1),
    "one tensor thrice": ("float[B, 4, S, 8] q", Y, "y = Attention(q, q, q)", 1),
    "widened operands": (
        "float16[B, 4, S, 8] h, float[B, 2, S, 8] k, float[B, 2, S, 8] v", Y,
        "q = Cast<to = 1>(h) y = Attention(q, k, v)", 0),
    "a single query": (
        "float[1, 1, 16] q, float[1, T, 16] k, float[1, T, 16] v", "float[1, 1, 16] y",
        "y = Attention<q_num_heads = 2, kv_num_heads = 2>(q, k, v)", 0),
    "soft cap": (
        f"{QKV}, bool[B, 1, S, S] m", Y,
        "y = Attention<softcap = 0.5, is_causal = 1>(q, k, v, m)", 0),
    "softmax precision": (QKV, Y, "y = Attention<softmax_precision = 11>(q, k, v)", 0),
    "other value size": (
        "float[B, 4, S, 8] q, float[B, 2, S, 8] k, float[B, 2, S, 6] v", "float[B, 4, S, 6] y",
        "y = Attention(q, k, v)", 0),
    "scores": (
        QKV, f"{Y}, float[B, 4, S, S] p",
        'y, "", "", p = Attention<qk_matmul_output_mode = 3, is_causal = 1>(q, k, v)', 0),
}  # fmt: skip

X = "float[B, S, 4] x"
OPS = {
    "rotary tables for one sequence": (
        "float[B, 4, S, 8] x, float[1, S, 4] c, float[1, S, 4] s", Y,
        "y = RotaryEmbedding(x, c, s)"),
    "integer exponent": (f"{X}, int64[B] lengths", "float[B, S, 4] y",
        "e = ReduceMin(lengths) y = Pow(x, e)"),
    "mixed batch norm": (
        "float16[B, 4, S] x, float[4] a", "float16[B, 4, S] y",
        "v = Exp(a) y = BatchNormalization(x, a, a, a, v)"),
    "layer norm statistics": (
        f"{X}, float[4] g", "float[B, S, 4] y, float[B, S, 1] mean, float[B, S, 1] inverse",
        "y, mean, inverse = LayerNormalization<epsilon = 0.1>(x, g)"),
    "unused pool indices": (X, "float[B, S, 3] y", "y, i = MaxPool<kernel_shape = [2]>(x)"),
    "any": ("bool[B, S] x", "bool[1, 1] y", "y = ReduceMax(x)"),
    "unsigned": (
        "uint8[B, S] a, uint8[S] b", "uint8[S, B] y, bool[B, S] less",
        "d = Sub(a, b) y = Transpose(d) less = Less(a, b)"),
    "bitwise not": ("int32[B] x", "int32[B] y", "y = BitwiseNot(x)"),
    "unsorted top k": (X, "float[B, S, 1] y, int64[B, S, 1] i",
        "k = Constant<value = int64[1] {1}>() y, i = TopK<sorted = 0>(x, k)"),
    "circular cache": (
        "float[B, T, 4] cache, float[B, S, 4] x, int64[B] lengths", "float[B, T, 4] y",
        'y = TensorScatter<mode = "circular">(cache, x, lengths)'),
    "narrow indices": (
        "float[8, 4] x, int64[B, 1] lengths", "float[B, 4] y",
        "i = Cast<to = 6>(lengths) y = GatherND(x, i)"),
    "vector times batch": (f"float[S] v, {X}", "float[B, 4] y", "y = MatMul(v, x)"),
    "floored modulo": (f"{X}, float[4] d", "float[B, S, 4] y", "y = Mod(x, d)"),
    "geglu": (X, "float[B, S, 4] y", 'n = Neg(x) y = GeGLU<approximate = "tanh">(x, n)'),
    "experts": (
        "float[B, 4] x, float[7, 5, 4] w, int64[B, 1] lengths, float[7, 5] b", "float[B, 1, 5] y",
        "y = GroupedMatMul<transB = 1>(x, w, lengths, b)"),
    "clip bytes": ("int8[B, S] x", "int8[B, S] y",
        'top = Constant<value = int8 {5}>() y = Clip(x, "", top)'),
    "modulo of bytes": ("int8[B, S] x", "int8[B, S] y",
        "d = Constant<value = int8 {-7}>() y = Mod(x, d)"),
    "bytes times a constant": ("int8[B, S] x", "int8[B, S] y",
        "c = Constant<value = int8 {-7}>() y = Mul(x, c)"),
    "sum of magnitudes": (X, "float[B, S, 1] y", "y = GlobalLpPool<p = 1>(x)"),
    "pooled magnitudes": (X, "float[B, S, 3] y", "y = LpPool<p = 1, kernel_shape = [2]>(x)"),
    "log sum exp": (X, "float[B, 4] y", """a = Constant<value = int64[1] {1}>()
        c = Constant<value = float {200}>() z = Mul(x, c)
        y = ReduceLogSumExp<keepdims = 0>(z, a)"""),
    "integer relu": ("int32[B] x", "int32[B] y", "n = Neg(x) y = Relu(n)"),
    "symmetric resize": ("float[1, 1, 4] x", "float[1, 1, 7] y",
        """n = Constant<value = int64[3] {1, 1, 7}>() y = Resize<mode = "linear",
        coordinate_transformation_mode = "half_pixel_symmetric">(x, "", "", n)"""),
    "cubic samples": ("float[1, 2, 4, 4] x, float[1, 2, 3, 2] g", "float[1, 2, 2, 3] y",
        'y = GridSample<mode = "cubic">(x, g)'),
    "log1p": (X, "float[B, S, 4] y", "a = Abs(x) y = Log1p(a)"),
    "expm1": (X, "float[B, S, 4] y", "y = Expm1(x)"),
}  # fmt: skip


def model_of(inputs, outputs, body):
    opset = onnx.defs.onnx_opset_version()
    header = f'<ir_version: 11, opset_import: ["" : {opset}]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")


def feeds_of(model):
    generator, feeds = np.random.default_rng(0), {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [dim.dim_value or SIZES[dim.dim_param] for dim in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        if value.name == "lengths":
            array = np.reshape([6, 4], shape)
        elif dtype.kind == "f":
            array = generator.standard_normal(shape)
        else:
            array = generator.integers(0, 2 if dtype.kind == "b" else 256, shape)
        feeds[value.name] = array.astype(dtype)
    return feeds


def check(model, folder):
    compiled, feeds = compile_model(model, folder, target="tensorrt"), feeds_of(model)
    names = [value.name for value in model.graph.output]
    expected = dict(zip(names, ReferenceEvaluator(model).run(None, feeds), strict=True))
    is_half = any(array.dtype == np.float16 for array in expected.values())
    assert_close(compiled.run(feeds), expected, 2e-3 if is_half else 1e-5)
    return compiled


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name, tmp_path):
    *text, count = ATTENTION[name]
    compiled = check(model_of(*text), tmp_path)
    nodes = [node for node in compiled.ranks[0].graph.node if node.op_type == "Attention"]
    assert len(nodes) == count
    for node in nodes:
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        assert (node.domain, len(node.output), attributes["TRT_decomposable"]) == ("trt", 1, 1)
        assert len(set(node.input)) == len(node.input) <= 4 - attributes["is_causal"]
        assert attributes.keys() <= {"TRT_decomposable", "is_causal", "scale"}


@pytest.mark.parametrize("name", OPS)
def test_other_ops(name, tmp_path):
    check(model_of(*OPS[name]), tmp_path)


@needs_tensorrt
@pytest.mark.parametrize("cases", [ATTENTION, OPS], ids=["attention", "other ops"])
def test_tensorrt_builds_them_all(cases, tmp_path):
    """As one model, since starting the builder takes longer than a case."""
    parts = [model_of(*case[:3]) for case in cases.values()]
    whole, feeds = onnx.ModelProto(), {}
    for index, part in enumerate(parts):
        feeds |= {f"c{index}_{name}": array for name, array in feeds_of(part).items()}
        whole.graph.MergeFrom(onnx.compose.add_prefix_graph(part.graph, f"c{index}_"))
    whole.ir_version = parts[0].ir_version
    whole.opset_import.extend(parts[0].opset_import)
    assert build(compile_model(whole, tmp_path, target="tensorrt").path, [feeds]) == []


def test_small_arguments_keep_their_precision(tmp_path):
    model = model_of("float[4] x", "float[4] l, float[4] e", "l = Log1p(x) e = Expm1(x)")
    x = np.float32([1e-20, -1e-7, -1, np.inf])
    found = compile_model(model, tmp_path, target="tensorrt").run({"x": x})
    np.testing.assert_allclose(found["l"], [1e-20, -1e-7, -np.inf, np.inf], rtol=1e-6)
    np.testing.assert_allclose(found["e"], np.expm1(x), rtol=1e-6)


def test_rms_normalization_with_a_wider_scale(tmp_path):
    model = model_of("float16[2] x, float[2] g", "float[2] y", "y = RMSNormalization(x, g)")
    feeds = {"x": np.float16([1, 7]), "g": np.float32([1, 1e6])}
    y = compile_model(model, tmp_path, target="tensorrt").run(feeds)["y"]
    np.testing.assert_allclose(y, [0.2, 1.4e6], rtol=1e-5)


def test_negative_scale(tmp_path):
    negative = model_of(QKV, Y, "y = Attention<scale = -0.5>(q, k, v)")
    flipped = model_of(QKV, Y, "n = Neg(q) y = Attention<scale = 0.5>(n, k, v)")
    compiled, feeds = compile_model(negative, tmp_path, target="tensorrt"), feeds_of(negative)
    assert compiled.count("Attention") == 0
    assert_close(compiled.run(feeds), {"y": ReferenceEvaluator(flipped).run(None, feeds)[0]})
