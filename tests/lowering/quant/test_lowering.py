"""On both targets, each quant op gives exactly what its reference does."""

import itertools

import numpy as np
import onnxruntime
import pytest
from meshwright.api import MeshwrightError
from meshwright.base import quant_reference as reference
from meshwright.base.dtypes import DType
from meshwright.base.quant_formats import FORMATS, LIMITS, Scheme
from meshwright.base.weights import Dense
from meshwright.dialects.quant.build import round_blocks
from meshwright.ir.literals import format_weight
from meshwright.verify import tensorrt
from support.blocks import Net
from support.compiling import assert_close, compile_model, run
from support.onnx_models import onnx_model

FP8, FP4, E8M0 = DType.F8E4M3FN, DType.F4E2M1, DType.F8E8M0
ELEMENTS = [DType.I8, DType.U8, DType.I4, DType.U4, DType.I16, FP8, DType.F8E5M2, FP4]
GROUPINGS = [
    ((), {}),
    ((4, 1), {}),
    ((64,), {"axis": 1}),
    ((4, 2), {"axis": -1, "block": 32}),
    ((2, 64), {"axis": 0, "block": 3}),
]

pytestmark = pytest.mark.parametrize("target", ["onnx", "tensorrt"])


class Graph:
    """IR text with many outputs, so that TensorRT builds once for all of them."""

    def __init__(self, x):
        self.x, self.lines, self.expected = x, [], {}

    def value(self, text, *likes):
        names = [f"%v{len(self.lines)}.{i}" for i in range(len(likes))]
        self.lines.append(f"{', '.join(names)} = {text} : {', '.join(map(type_text, likes))}")
        return names[0] if len(names) == 1 else names

    def constant(self, array):
        return self.value(f"onnx.Constant {format_weight(Dense.of(array), None)}", array)

    def op(self, kind, operands, *likes, **attributes):
        written = ", ".join(f"{name} = {value}" for name, value in attributes.items())
        return self.value(f"{kind} {', '.join(operands)} {{{written}}}", *likes)

    def expect(self, kind, operands, array, **attributes):
        self.expected[self.op(kind, operands, array, **attributes)] = array

    def check(self, folder, target):
        body = "\n".join([*self.lines, f"onnx.return {', '.join(self.expected)}"])
        text = f"onnx.graph @main(%x: {type_text(self.x)}) {{\n{body}\n}}"
        compiled = compile_model(text, folder, target=target)
        found = (on_onnxruntime if target == "onnx" else run)(compiled.path, {"x": self.x})
        for name, array in self.expected.items():
            line = next(line for line in self.lines if line.startswith(name))
            np.testing.assert_array_equal(found[name[1:]], array, line, strict=True)
        assert_builds(compiled, target, {"x": self.x})
        return compiled


def on_onnxruntime(path, feeds):
    """Without the runtime, whose references would stand in for an op that onnxruntime lacks."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds), strict=True))


def type_text(array):
    return f"{DType.of(array.dtype)}{list(array.shape)}"


def noise(*shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


def assert_builds(compiled, target, feeds):
    if target == "tensorrt" and tensorrt.is_installed():
        assert tensorrt.build(compiled.path, [feeds]) == []


@pytest.mark.parametrize("to", ELEMENTS, ids=str)
def test_static_scales(to, target, tmp_path):
    graph = Graph(noise(4, 64) * LIMITS[to][1] / 2)
    middle = sum(LIMITS[to]) // 2 + 1
    offsets = [None, middle, 3] if to.is_integer else [None, 0]
    for (shape, grouping), offset in itertools.product(GROUPINGS, offsets):
        scale = np.asarray(np.abs(noise(*shape, seed=1)) + np.float32(0.2))
        given = [scale] if offset is None else [scale, np.full(shape, offset, to.numpy)]
        q = reference.quantize(graph.x, *given, to=to, **grouping)
        y = reference.dequantize(q, *given, **grouping)
        parameters = [graph.constant(array) for array in given]
        computed = graph.op("quant.quantize", ["%x", *parameters], q, to=to, **grouping)
        for source in (computed, graph.constant(q)):
            graph.expect("quant.dequantize", [source, *parameters], y, **grouping)
    graph.check(tmp_path, target)


@pytest.mark.parametrize("to", [FP8, DType.F8E5M2, FP4], ids=str)
def test_every_tie_rounds_to_even_in_arithmetic(to, target, tmp_path):
    values = np.arange(1 << to.bits, dtype=np.uint8).view(to.numpy).astype(np.float32)
    grid = np.unique(values[np.isfinite(values)])
    ties = (grid[1:] + grid[:-1]) / 2
    row = np.concatenate([grid, ties, np.nextafter(ties, -1e9), np.nextafter(ties, 1e9), 4 * grid])
    graph, ones = Graph(np.stack([row, row])), np.ones((2, 1), np.float32)
    q, scale = reference.quantize(graph.x, ones, to=to), graph.constant(ones)
    computed = graph.op("quant.quantize", ["%x", scale], q, to=to)
    graph.expect("quant.dequantize", [computed, scale], q.astype(np.float32))
    graph.check(tmp_path, target)


@pytest.mark.parametrize("shape", [(4, 64), (2, 3, 64), (2, 1, 2, 64), (4, 40)], ids=str)
def test_dynamic_blocks(shape, target, tmp_path):
    graph = Graph(noise(*shape) * np.exp(3 * noise(*shape[:-1], 1, seed=1)))
    graph.x.reshape(-1)[:32] = 0
    upper = reference.tensor_scale(np.abs(graph.x).max(), FP4)
    for name in ("int4", "mxfp8", "mxfp4", "nvfp4"):
        form = FORMATS[name]
        grouping = {"axis": -1, "block": form.block}
        options = {"to": form.element, "scale_type": form.scale_type or DType.F32, **grouping}
        extra = [upper] if form.scheme is Scheme.TWO_LEVELS else []
        q, scales = reference.quantize_blocks(graph.x, *extra, **options)
        steps = reference.dequantize(scales, upper) if extra else scales
        y, operands = reference.dequantize(q, steps, **grouping), [*map(graph.constant, extra)]
        computed = graph.op("quant.quantize_blocks", ["%x", *operands], q, scales, **options)
        for data, scale in (computed, map(graph.constant, (q, scales))):
            if extra:
                scale = graph.op("quant.dequantize", [scale, *operands], steps)
            graph.expect("quant.dequantize", [data, scale], y, **grouping)
    compiled = graph.check(tmp_path, target)
    has_kernel = target == "tensorrt" and shape in ((4, 64), (2, 3, 64))
    assert compiled.count("TRT_MXFP8DynamicQuantize") == has_kernel
    assert compiled.count("TRT_FP4DynamicQuantize") == has_kernel


@pytest.mark.parametrize("dtype", [DType.F32, DType.F16], ids=str)
def test_dynamic_scales(dtype, target, tmp_path):
    graph = Graph(noise(4, 64).astype(dtype.numpy))
    x, high, low = graph.x, np.asarray(graph.x.max()), np.asarray(graph.x.min())
    ends = [graph.op(f"onnx.Reduce{name}", ["%x"], high, keepdims=0) for name in ("Max", "Min")]
    for to, count in ((DType.I8, 1), (FP8, 1), (DType.U8, 2), (DType.I4, 2)):
        given = [reference.symmetric_scale(high, to, dtype)]
        if count == 2:
            given = [f(high, low, to, dtype) for f in (reference.range_scale, reference.zero_point)]
        made = graph.op("quant.scale", ends[:count], *given, to=to)
        parameters = made if count == 2 else [made]
        q = reference.quantize(x, *given, to=to)
        computed = graph.op("quant.quantize", ["%x", *parameters], q, to=to)
        y = reference.dequantize(q, *given, to=dtype)
        graph.expect("quant.dequantize", [computed, *parameters], y)
    compiled = graph.check(tmp_path, target)
    assert compiled.count("DynamicQuantizeLinear") == (target == "onnx" and dtype is DType.F32)


def test_negative_scales_and_integer_biases(target, tmp_path):
    graph, scale = Graph(noise(4, 64)), noise(2, 8)
    q = reference.quantize(noise(64, 8) * 4, scale, to=DType.I4, axis=0, block=32)
    y = reference.dequantize(q, scale, axis=0, block=32)
    graph.expect("quant.dequantize", [*map(graph.constant, (q, scale))], y, axis=0, block=32)
    bias, step = np.int32([70000, -3]), np.asarray(np.float32(0.5))
    graph.expect(
        "quant.dequantize", [*map(graph.constant, (bias, step))], np.float32([35000, -1.5])
    )
    graph.check(tmp_path, target)


def test_zero_point_3_is_never_dropped(target, tmp_path):
    model = onnx_model(
        """(float[2, 2] x) => (float[2, 2] y) {
          w = DequantizeLinear(q, scale, zero)
          y = MatMul(x, w)
        }""",
        q=np.int8([[3, 4], [5, -128]]),
        scale=np.float32(0.5),
        zero=np.int8(3),
    )
    compiled, feeds = compile_model(model, tmp_path, target=target), {"x": np.eye(2, dtype="f")}
    assert compiled.run(feeds)["y"].tolist() == [[0, 0.5], [1, -65.5]]
    [node] = (n for n in compiled.ranks[0].graph.node if n.op_type == "DequantizeLinear")
    assert len(node.input) == (3 if target == "onnx" else 2)
    assert_builds(compiled, target, feeds)


def test_unsigned_data_that_is_moved_or_returned(target, tmp_path):
    model = onnx_model(
        """(float[2, 8] x, int64[3] i, uint8[4] u)
            => (float[8, 2] a, float[3, 8] b, float[4] c, uint8[2, 8] d) {
          q = QuantizeLinear(x, scale, zero)
          t = Transpose(q)
          a = DequantizeLinear(t, scale, zero)
          rows = Gather(table, i)
          b = DequantizeLinear(rows, scale, zero)
          c = DequantizeLinear(u, scale, zero)
          d = QuantizeLinear(x, scale)
        }""",
        table=np.arange(200, 240, dtype=np.uint8).reshape(5, 8),
        scale=np.float32(0.01),
        zero=np.uint8(100),
    )
    feeds = {"x": noise(2, 8), "i": np.int64([4, 0, 2]), "u": np.uint8([0, 100, 128, 255])}
    compiled = compile_model(model, tmp_path, target=target)
    compiled.check(feeds, tolerance=0)
    assert_builds(compiled, target, feeds)


def integer_matmul(inner, result):
    return onnx_model(
        f"""(float[3, {inner}] x) => ({result}[3, 4] y) {{
          q, scale, zero = DynamicQuantizeLinear(x)
          [product] sums = MatMulInteger(q, w, zero, offsets)
          y = {"Identity" if result == "int32" else "Cast<to = 1>"}(sums)
        }}""",
        w=np.random.default_rng(0).integers(-128, 128, (inner, 4), np.int8),
        offsets=np.int8([0, 1, -2, 3]),
    )


@pytest.mark.parametrize(("inner", "result"), [(64, "int32"), (512, "float")])
def test_integer_matmul(inner, result, target, tmp_path):
    compiled = compile_model(integer_matmul(inner, result), tmp_path, target=target)
    compiled.check(tolerance=0)
    assert compiled.count("MatMulInteger") == (target == "onnx")
    assert_builds(compiled, target, {"x": noise(3, inner)})


def test_integer_sums_that_f32_cannot_hold(target, tmp_path):
    if target == "onnx":
        compile_model(integer_matmul(512, "int32"), tmp_path).check(tolerance=0)
        return
    with pytest.raises(MeshwrightError, match=r"product: MatMulInteger: .* no integer matmul"):
        compile_model(integer_matmul(512, "int32"), tmp_path, target=target)


@pytest.mark.parametrize("shape", [(64,), (1, 32), (1, 1, 32)], ids=str)
def test_blocks_of_a_vector_and_a_single_block(shape, target, tmp_path):
    graph, grouping = Graph(noise(*shape)), {"axis": -1, "block": 32}
    for to in (FP8, FP4):
        options = {"to": to, "scale_type": E8M0, **grouping}
        q, scales = reference.quantize_blocks(graph.x, **options)
        y = reference.dequantize(q, scales, **grouping)
        computed = graph.op("quant.quantize_blocks", ["%x"], q, scales, **options)
        for operands in (computed, [*map(graph.constant, (q, scales))]):
            graph.expect("quant.dequantize", operands, y, **grouping)
    graph.check(tmp_path, target)


@pytest.mark.parametrize(("name", "width"), [("mxfp4", 32), ("int4", 64)])
def test_rounded_activations_that_are_split(name, width, target, tmp_path):
    g = Net(x=[4, width])
    pieces = g.split(round_blocks(g, g.x, FORMATS[name], 1), 0, [3, 1])
    text = g.text(*(g.op("MatMul", piece, g.weight(width, 64)) for piece in pieces))
    compiled = compile_model(text, tmp_path, f"quantize{{format={name}}}", target=target)
    compiled.check(tolerance=0.2)
    assert_builds(compiled, target, {"x": noise(4, width)})


@pytest.mark.parametrize(
    ("offset", "to"), [(0, DType.I8), (128, DType.U8), (0, FP8)], ids=["i8", "u8", "fp8"]
)
def test_zero_points_that_are_cast_keep_the_narrow_ops(offset, to, target, tmp_path):
    model = onnx_model(
        f"""(float[4, 96] x) => (float[4, 96] y) {{
          first = Cast<to = {int(to)}>(zero)
          q = QuantizeLinear(x, scale, first)
          second = Cast<to = {int(to)}>(zero)
          y = DequantizeLinear(q, scale, second)
        }}""",
        scale=np.full(96, 0.02, np.float32),
        zero=np.full(96, offset, np.int32),
    )
    compiled = compile_model(model, tmp_path, target=target)
    compiled.check(tolerance=0)
    kinds = [node.op_type for node in compiled.ranks[0].graph.node if node.op_type != "Cast"]
    assert [kind.removeprefix("TRT_FP8") for kind in kinds] == [
        "QuantizeLinear",
        "DequantizeLinear",
    ]
    assert_builds(compiled, target, {"x": noise(4, 96)})


def test_odd_sizes_leading_blocks_and_cast_negative_scales(target, tmp_path):
    graph = Graph(noise(4, 64))
    for to, shape, scale, grouping in [
        *((to, (5, 7), np.abs(noise(7)), {"axis": 1}) for to in (DType.I4, DType.U4, FP4)),
        (DType.I8, (4, 8, 8), np.abs(noise(2, 8, 8)), {"axis": 0, "block": 2}),
    ]:
        q = reference.quantize(noise(*shape) * 4, scale, to=to, **grouping)
        y = reference.dequantize(q, scale, **grouping)
        graph.expect("quant.dequantize", [*map(graph.constant, (q, scale))], y, **grouping)
    q, half = np.ones((2, 128), np.int8), noise(128).astype(np.float16)
    scale = graph.op("onnx.Cast", [graph.constant(half)], half.astype("f"), to="f32")
    graph.expect("quant.dequantize", [graph.constant(q), scale], q * half.astype("f"), axis=1)
    compiled = graph.check(tmp_path, target)
    last = [node for node in compiled.ranks[0].graph.node if node.op_type != "Identity"][-1]
    assert last.op_type == ("Mul" if target == "tensorrt" else "DequantizeLinear")


def test_an_op_that_needs_unsigned_data_is_named(target, tmp_path):
    model = onnx_model(
        """(float[4, 8] x) => (float[4, 8] y) {
          q = QuantizeLinear(x, s, z)
          [product] r = QLinearMatMul(q, s, z, w, s, z, s, z)
          y = Cast<to = 1>(r)
        }""",
        s=np.float32(0.1),
        z=np.uint8(128),
        w=np.full((8, 8), 130, np.uint8),
    )
    if target == "onnx":
        compile_model(model, tmp_path).check(tolerance=0)
        return
    with pytest.raises(MeshwrightError, match=r"product: QLinearMatMul: .* around float ops"):
        compile_model(model, tmp_path, target=target)


@pytest.mark.parametrize("options", ["int4", "nvfp4", "int8 activations=dynamic"])
def test_layers_that_share_their_weights(options, target, tmp_path):
    layers = "".join(
        f"""q{i} = MatMul(x{i}, wq)  k{i} = MatMul(x{i}, wk)  v{i} = MatMul(x{i}, wv)
            p{i} = Mul(q{i}, k{i})  x{i + 1} = Add(p{i}, v{i}) """
        for i in range(2)
    )
    weights = dict.fromkeys(("wq", "wk", "wv"), (64, 64))
    model = onnx_model(f"(float[B, 64] x0) => (float[B, 64] x2) {{ {layers} }}", **weights)
    pipeline, feeds = f"quantize{{format={options}}}", {"x0": noise(4, 64)}
    compiled = compile_model(model, tmp_path, pipeline, target=target)
    assert_close(compiled.run(feeds), compile_model(model, tmp_path, pipeline).run(feeds))
    stored = sum(w.dims in ([64, 64], [64, 2, 16]) for w in compiled.ranks[0].graph.initializer)
    assert stored == (6 if target == "tensorrt" else 3)
    assert_builds(compiled, target, feeds)
