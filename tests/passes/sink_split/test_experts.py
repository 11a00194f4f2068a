"""Mixture-of-experts blocks become two grouped matmuls and one activation."""

import numpy as np
import pytest
from meshwright.api import parse
from meshwright.base.dims import symbol
from meshwright.base.dtypes import DType
from meshwright.dialects.quant.build import dynamic_quantize
from support import compile_model
from support.blocks import Net
from support.ir import kinds, mixture_of_experts
from support.onnx_models import onnx_model

FUSED = {"tensor.grouped_matmul": 2, "Split": 1, "SwiGLU": 1}
SIZES = [[2, 2, 2, 2], [3, 1, 4, 2], [0, 2, 0, 5], [1, 1], [1, 0, 1], [3] * 64]


@pytest.mark.parametrize("sizes", SIZES, ids=lambda sizes: str(sizes[:5]))
def test_block_is_two_grouped_matmuls_and_one_activation(tmp_path, sizes):
    compiled = compile_model(mixture_of_experts(sizes), tmp_path, "sink-split")
    assert kinds(compiled.model) == FUSED
    busy = [size for size in sizes if size]
    assert compiled.count("MatMul") == (2 if len(set(busy)) == 1 else 2 * len(busy))
    assert compiled.ranks[0].opset_import[0].version == 24
    compiled.check()


@pytest.mark.parametrize(("hidden", "concats"), [(16, 2), (2048, 1)])
def test_large_unequal_groups_are_not_copied_between_the_matmuls(tmp_path, hidden, concats):
    compiled = compile_model(mixture_of_experts([3, 1, 4], hidden=hidden), tmp_path, "sink-split")
    assert compiled.count("Concat") == concats
    compiled.check()


def with_bias(g, x, k, n):
    return g.op("Add", g.weight(n), g.op("MatMul", x, g.weight(k, n)))


def gemm(g, x, k, n):
    return g.op("Gemm", x, g.weight(n, k), g.weight(n), transB=1)


@pytest.mark.parametrize("sizes", SIZES[:3], ids=str)
@pytest.mark.parametrize("linear", [with_bias, gemm])
def test_biases_are_grouped_too(tmp_path, sizes, linear):
    compiled = compile_model(mixture_of_experts(sizes, linear=linear), tmp_path, "sink-split")
    assert kinds(compiled.model) == {**FUSED, "tensor.grouped_bias": 2}
    compiled.check()


@pytest.mark.parametrize("pipeline", ["tp-shard,sink-split", "sink-split,tp-shard"])
@pytest.mark.parametrize(("sizes", "hidden"), [([2, 2, 2], 16), ([3, 1, 4], 15)])
@pytest.mark.parametrize("linear", [None, with_bias])
def test_composes_with_tensor_parallelism(tmp_path, pipeline, sizes, hidden, linear):
    text = mixture_of_experts(sizes, hidden=hidden, linear=linear)
    compiled = compile_model(text, tmp_path, pipeline, ranks=2)
    assert kinds(compiled.model)["tensor.grouped_matmul"] == 2
    assert compiled.count("DistCollective") == 1
    stored = sum(np.prod(w.dims) for w in compiled.ranks[0].graph.initializer if len(w.dims) > 1)
    assert stored < 0.62 * len(sizes) * (3 * 8 * hidden + (2 * hidden + 8) * bool(linear))
    compiled.check()


def test_separate_gate_and_up_projections(tmp_path):
    g = Net(x=[6, 8])
    results = []
    for rows in g.split(g.x, 0, [1, 2, 3]):
        gate, up = (g.op("MatMul", rows, g.weight(8, 16)) for _ in range(2))
        results.append(g.op("MatMul", g.op("Mul", g.op("Swish", gate), up), g.weight(16, 8)))
    compiled = compile_model(g.text(g.concat(results, 0)), tmp_path, "sink-split")
    assert kinds(compiled.model) == {"tensor.grouped_matmul": 3, "SwiGLU": 1}
    compiled.check()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("sizes", [[2, 2], [1, 3]], ids=str)
def test_groups_along_any_axis_but_the_last(tmp_path, axis, sizes):
    g = Net(x=[4, "B", 8] if axis == 0 else ["B", 4, 8])
    rows = [with_bias(g, piece, 8, 5) for piece in g.split(g.x, axis, sizes)]
    compiled = compile_model(g.text(g.concat(rows, axis)), tmp_path, "sink-split")
    assert kinds(compiled.model) == {"tensor.grouped_matmul": 1, "tensor.grouped_bias": 1}
    compiled.check(B=3)


def test_symbolic_group_sizes(tmp_path):
    g = Net(a=["S", 8], b=["P", 8])
    x = g.op("Relu", g.concat([g.a, g.b], 0))
    pieces = g.split(x, 0, [symbol("S"), symbol("P")])
    rows = [g.op("MatMul", piece, g.weight(8, 4)) for piece in pieces]
    compiled = compile_model(g.text(g.concat(rows, 0)), tmp_path, "sink-split")
    assert kinds(compiled.model)["tensor.grouped_matmul"] == 1
    compiled.check(S=3, P=2)


@pytest.mark.parametrize("sizes", [[2, 2], [1, 3]], ids=str)
@pytest.mark.parametrize("source", ["inputs", "one table"])
def test_weights_that_are_not_separate_constants(tmp_path, source, sizes):
    g = Net(x=[4, 8], u=[8, 3], v=[8, 3])
    table = g.weight(2, 8, 3)
    weights = (
        [g.u, g.v] if source == "inputs" else [g.op("Gather", table, g.dims(i)) for i in (0, 1)]
    )
    rows = [g.op("MatMul", *pair) for pair in zip(g.split(g.x, 0, sizes), weights, strict=True)]
    compiled = compile_model(g.text(g.concat(rows, 0)), tmp_path, "sink-split")
    assert kinds(compiled.model)["tensor.grouped_matmul"] == 1
    assert compiled.count("Gather") == 0
    compiled.check()


def test_an_onnx_block_written_with_slices(tmp_path):
    nodes, weights = [], {"zero": np.array([0])}
    for e, (start, stop) in enumerate([(0, 2), (2, 3), (3, 7)]):
        weights |= {f"s{e}": np.array([start]), f"t{e}": np.array([stop])}
        weights |= {f"up{e}": (8, 12), f"down{e}": (6, 8)}
        nodes.append(f"""
            x{e} = Slice(x, s{e}, t{e}, zero)  h{e} = MatMul(x{e}, up{e})
            g{e}, u{e} = Split<axis = -1, num_outputs = 2>(h{e})  z{e} = Sigmoid(g{e})
            a{e} = Mul(z{e}, g{e})  m{e} = Mul(u{e}, a{e})  y{e} = MatMul(m{e}, down{e})""")
    body = f"{''.join(nodes)} y = Concat<axis = -2>(y0, y1, y2)"
    model = onnx_model(f"(float[7, 8] x) => (float[7, 8] y) {{ {body} }}", **weights)
    compiled = compile_model(model, tmp_path, "sink-split")
    assert kinds(compiled.model) == FUSED
    compiled.check()


def test_stacked_weights_stay_lazy():
    model = parse(mixture_of_experts([1, 2], width=1 << 16, hidden=1 << 16))  # 103 GB
    model.run("sink-split")
    assert kinds(model) == FUSED
    assert len(model.text()) < 2000


def test_a_weight_with_other_users_is_not_stored_twice(tmp_path):
    g = Net(x=[4, 32])
    weights = [g.weight(32, 32), g.weight(32, 32)]
    rows = [g.op("MatMul", *pair) for pair in zip(g.split(g.x, 0, [2, 2]), weights, strict=True)]
    compiled = compile_model(g.text(*rows, g.op("MatMul", g.x, weights[0])), tmp_path, "sink-split")
    assert "w1 has other users" in str(compiled.report)
    assert sum(len(w.dims) > 1 for w in compiled.ranks[0].graph.initializer) == 2


def scales(g, *shape):
    g.seed += 1
    return g.number(np.random.default_rng(g.seed).uniform(0.002, 0.004, shape))


def per_token(g, x, to, symmetric=True):
    return g.op("quant.dequantize", *dynamic_quantize(g, x, to, [1], symmetric=symmetric))


def int8(g, x, k, n):
    w = g.op("quant.dequantize", g.weight(k, n, dtype=DType.I8), scales(g, n), axis=1)
    return g.op("MatMul", per_token(g, x, DType.I8), w)


def asymmetric_int8(g, x, k, n):
    zero = g.weight(n, dtype=DType.U8)
    w = g.op("quant.dequantize", g.weight(k, n, dtype=DType.U8), scales(g, n), zero, axis=1)
    return g.op("Add", g.op("MatMul", per_token(g, x, DType.U8, False), w), g.weight(n))


def static_int8(g, x, k, n):
    scale, zero = g.number(0.03 + g.seed / 1000), g.constant(g.seed % 5, DType.I8)
    x = g.op("quant.dequantize", g.op("quant.quantize", x, scale, zero, to=DType.I8), scale, zero)
    w = g.op("quant.dequantize", g.weight(n, k, dtype=DType.I8), scales(g))
    return g.op("Gemm", x, w, transB=1)


def int4(g, x, k, n):
    data = g.weight(k, n, dtype=DType.I4)
    return g.op(
        "MatMul", x, g.op("quant.dequantize", data, scales(g, k // 32, n), axis=0, block=32)
    )


def fp8(g, x, k, n):
    w = g.op("quant.dequantize", g.weight(k, n, dtype=DType.F8E4M3FN), scales(g, n), axis=1)
    return g.op("MatMul", per_token(g, x, DType.F8E4M3FN), w)


def mxfp4(g, x, k, n):
    blocks = {"axis": 1, "block": 32}
    form = {"to": DType.F4E2M1, "scale_type": DType.F8E8M0, **blocks}
    x = g.op("quant.dequantize", *g.create("quant.quantize_blocks", [x], form, 2).results, **blocks)
    generator = np.random.default_rng(g.seed)
    g.seed += 1
    data = g.constant(generator.uniform(-6, 6, (n, k)), DType.F4E2M1)
    powers = g.constant(2.0 ** generator.integers(-6, -3, (n, k // 32)), DType.F8E8M0)
    return g.op("MatMul", x, g.transpose(g.op("quant.dequantize", data, powers, **blocks), [1, 0]))


QUANTIZED = [int8, asymmetric_int8, static_int8, int4, fp8, mxfp4]


@pytest.mark.parametrize("sizes", [[2, 2, 2], [3, 0, 1, 2]], ids=str)
@pytest.mark.parametrize("linear", QUANTIZED)
@pytest.mark.usefixtures("standard_ops")
def test_quantized_experts_are_grouped_and_stay_quantized(tmp_path, linear, sizes):
    text = mixture_of_experts(sizes, width=64, hidden=32, linear=linear)
    compiled = compile_model(text, tmp_path, "sink-split")
    found = kinds(compiled.model)
    assert {kind: found[kind] for kind in FUSED} == FUSED
    assert found["quant.dequantize"] == (2 if linear is int4 else 4)
    assert not found["MatMul"] + found["Gemm"] + found["Concat"]
    large = [w for w in compiled.ranks[0].graph.initializer if np.prod(w.dims) >= 1024]
    assert large
    assert compiled.count("MatMul") == (2 if len(set(sizes)) == 1 else 6)
    assert DType.F32 not in {w.data_type for w in large}
    compiled.check()


@pytest.mark.parametrize("pipeline", ["tp-shard,sink-split", "sink-split,tp-shard"])
def test_quantized_experts_are_sharded_between_blocks(tmp_path, pipeline):
    text = mixture_of_experts([3, 1], width=32, hidden=96, linear=int4)
    compiled = compile_model(text, tmp_path, pipeline, ranks=2)
    assert kinds(compiled.model)["tensor.grouped_matmul"] == 2
    assert compiled.count("DistCollective") == 1
    compiled.check()


@pytest.mark.parametrize(
    "pipeline", ["quantize{format=int8},sink-split", "sink-split,quantize{format=int8}"]
)
def test_composes_with_quantize(tmp_path, pipeline):
    text = mixture_of_experts([3, 1], width=64, hidden=64)
    compiled = compile_model(text, tmp_path, pipeline)
    assert kinds(compiled.model) == {**FUSED, "quant.dequantize": 2}
    compiled.check(tolerance=0.03)


def test_tensorrt_gets_one_quantized_matrix_for_each_group(tmp_path):
    text = mixture_of_experts([2, 2, 2], width=64, hidden=32, linear=int4)
    compiled = compile_model(text, tmp_path, "sink-split", target="tensorrt")
    assert compiled.count("MatMul") == 6
    compiled.check()


def test_matmul_nbits_comes_back_as_matmul_nbits(tmp_path):
    generator, weights = np.random.default_rng(0), {}
    nodes = "x0, x1 = Split<num_outputs = 2>(x)"
    for e in range(2):
        weights[f"q{e}"] = generator.integers(0, 256, (8, 2, 16), np.uint8)
        weights[f"s{e}"], weights[f"z{e}"] = (16,), generator.integers(0, 256, 8, np.uint8)
        form = "<K = 64, N = 8, bits = 4, block_size = 32>"
        nodes += f" y{e} = com.microsoft.MatMulNBits{form}(x{e}, q{e}, s{e}, z{e})"
    body = f"{nodes} y = Concat<axis = 0>(y0, y1)"
    model = onnx_model(f"(float[4, 64] x) => (float[4, 8] y) {{ {body} }}", **weights)
    compiled = compile_model(model, tmp_path, "sink-split")
    assert kinds(compiled.model)["tensor.grouped_matmul"] == 1
    assert compiled.count("MatMulNBits") == 2
    compiled.check()


@pytest.mark.parametrize("sizes", [[2, 2], [1, 3]], ids=str)
@pytest.mark.parametrize("zeros", [None, (), (5,)], ids=str)
def test_integer_matmuls_are_grouped(tmp_path, sizes, zeros):
    g = Net(x=[4, 8])
    zero = g.constant(128, DType.U8)
    q = g.op("quant.quantize", g.x, g.number(0.02), zero, to=DType.U8)
    rows = []
    for piece in g.split(q, 0, sizes):
        w_zero = None if zeros is None else g.weight(*zeros, dtype=DType.U8)
        rows.append(g.op("MatMulInteger", piece, g.weight(8, 5, dtype=DType.U8), zero, w_zero))
    compiled = compile_model(g.text(g.concat(rows, 0)), tmp_path, "sink-split")
    assert kinds(compiled.model) == {"quant.quantize": 1, "tensor.grouped_matmul_integer": 1}
    assert compiled.count("MatMulInteger") == (1 if (sizes, zeros) == ([2, 2], None) else 2)
    compiled.check()


def stacked_experts(take, order="012", rows="C"):
    """Three experts, each on one item of `[3, rows, 8]`, with their results stacked."""
    experts = " ".join(f"h{e} = MatMul(x{e}, w{e}) u{e} = Unsqueeze(h{e}, first)" for e in "012")
    return onnx_model(
        f"""(float[3, {rows}, 8] x) => (float[3, {rows}, 4] y) {{
            {take} {experts} y = Concat<axis=0>({", ".join(f"u{e}" for e in order)}) }}""",
        first=np.array([0]),
        **{f"i{e}": np.array(e) for e in range(3)},
        **{f"w{e}": (8, 4) for e in range(3)},
    )


UNBIND = "p0, p1, p2 = Split<num_outputs=3>(x) " + " ".join(
    f"x{e} = Squeeze(p{e}, first)" for e in range(3)
)
INDEX = " ".join(f"x{e} = Gather(x, i{e})" for e in range(3))


@pytest.mark.parametrize("take", [UNBIND, INDEX], ids=["unbind", "index"])
@pytest.mark.parametrize("rows", ["C", 1, 5])
def test_stacked_experts_are_one_batch(tmp_path, take, rows):
    compiled = compile_model(stacked_experts(take, rows=rows), tmp_path, "sink-split")
    assert kinds(compiled.model) == {"Reshape": 2, "tensor.grouped_matmul": 1}
    assert compiled.count("MatMul") == 1
    compiled.check()


def test_stacked_experts_keep_their_order(tmp_path):
    compile_model(stacked_experts(INDEX, order="102"), tmp_path, "sink-split").check()


def test_sizes_known_at_run_time_route_the_rows(tmp_path):
    source = onnx_model(
        """(float[N, 8] x, int64[2] counts) => (float[N, 4] y) {
            a, b = Split(x, counts)
            c = MatMul(a, w0) d = MatMul(b, w1) y = Concat<axis=0>(c, d) }""",
        w0=(8, 4),
        w1=(8, 4),
    )
    compiled = compile_model(source, tmp_path, "sink-split")
    assert kinds(compiled.model)["tensor.routed_matmul"] == 1
    assert not {"Split", "Concat", "MatMul"} & kinds(compiled.model).keys()
    x = np.random.default_rng(0).standard_normal((5, 8), np.float32)
    for counts in ([2, 3], [0, 5], [5, 0]):
        compiled.check({"x": x, "counts": np.array(counts)})


def test_a_gated_block_with_run_time_sizes_loses_its_split(tmp_path):
    expert = """h{0} = MatMul(x{0}, up{0})  gate{0}, lin{0} = Split<axis=2, num_outputs=2>(h{0})
        s{0} = Sigmoid(gate{0})  a{0} = Mul(gate{0}, s{0})  m{0} = Mul(a{0}, lin{0})
        y{0} = MatMul(m{0}, down{0})"""
    source = onnx_model(
        f"""(float[2, N, 8] x, int64[3] counts) => (float[2, N, 8] y) {{
            x0, x1, x2 = Split<axis=1>(x, counts)  {" ".join(map(expert.format, "012"))}
            y = Concat<axis=1>(y0, y1, y2) }}""",
        **{f"up{e}": (8, 12) for e in "012"},
        **{f"down{e}": (6, 8) for e in "012"},
    )
    compiled = compile_model(source, tmp_path, "sink-split")
    found = kinds(compiled.model)
    assert (found["tensor.routed_matmul"], found["Split"], found["Concat"]) == (2, 1, 0)
    x = np.random.default_rng(0).standard_normal((2, 5, 8), np.float32)
    compiled.check({"x": x, "counts": np.array([2, 0, 3])})
