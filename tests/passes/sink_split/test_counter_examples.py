"""Graphs on which a careless split sinking changes results. Each states the right numbers."""

import numpy as np
import pytest
from meshwright.base.dtypes import DType
from meshwright.dialects.quant.build import dynamic_quantize
from support import compile_model
from support.blocks import Net
from support.ir import kinds
from support.onnx_models import onnx_model

X = [1, 2, 3, 4]


@pytest.fixture
def sunk(tmp_path):
    def run(source, expected=None, **feeds):
        compiled = compile_model(source, tmp_path, "sink-split")
        found = compiled.check({k: np.array(v, np.float32) for k, v in feeds.items()} or None)
        if expected is not None:
            assert [array.tolist() for array in found.values()] == expected
        compiled.kinds = kinds(compiled.model)
        return compiled

    return run


def halves(sizes=(2, 2)):
    g = Net(x=[sum(sizes)])
    return g, *g.split(g.x, 0, sizes)


def doubled(g, x):
    return g.op("Mul", x, g.number(2))


def test_pieces_in_another_order_do_not_cancel(sunk):
    g, a, b = halves()
    sunk(g.text(g.concat([b, a], 0)), [[3, 4, 1, 2]], x=X)


def test_three_pieces_joined_as_1_0_2(sunk):
    g, a, b, c = halves([3, 2, 3])
    sunk(g.text(g.concat([b, a, c], 0)), [[3, 4, 0, 1, 2, 5, 6, 7]], x=range(8))


def test_an_unused_last_piece_leaves_a_slice(sunk):
    g, a, b, _ = halves([1, 1, 2])
    assert sunk(g.text(g.concat([a, b], 0)), [[1, 2]], x=X).kinds == {"Slice": 1}


def test_differing_scalars_are_kept(sunk):
    g, a, b = halves()
    compiled = sunk(g.text(doubled(g, a), g.op("Mul", b, g.number(3))), [[2, 4], [9, 12]], x=X)
    assert "the other operands of Mul differ from piece to piece" in str(compiled.report)


def test_differing_quantize_scales_are_kept(sunk):
    g, a, b = halves()
    scaled = [g.op("quant.quantize", v, g.number(s), to=DType.I8) for v, s in ((a, 1), (b, 0.5))]
    sunk(g.text(*scaled), [[1, 2], [6, 8]], x=X)


def test_equal_static_scales_sink(sunk):
    g, *pieces = halves()
    scaled = [g.op("quant.quantize", v, g.number(0.5), to=DType.I8) for v in pieces]
    assert sunk(g.text(g.concat(scaled, 0)), [[2, 4, 6, 8]], x=X).kinds == {"quant.quantize": 1}


def test_a_common_operand_that_spans_the_axis(sunk):
    g, *pieces = halves()
    products = [g.op("Mul", piece, g.number([10, 20])) for piece in pieces]
    sunk(g.text(*products), [[10, 40], [30, 80]], x=X)


def test_a_common_operand_as_long_as_the_whole(sunk):
    g, *pieces = halves([1, 1])
    products = [g.op("Mul", piece, g.number([10, 20])) for piece in pieces]
    sunk(g.text(*products), [[10, 20], [20, 40]], x=[1, 2])


def test_per_axis_scales_that_span_the_axis(sunk):
    g, *pieces = halves()
    scaled = [g.op("quant.quantize", v, g.number([1, 0.5]), to=DType.I8, axis=0) for v in pieces]
    sunk(g.text(*scaled), [[1, 4], [3, 8]], x=X)


def test_broadcasting_moves_the_axis(sunk):
    g, *pieces = halves([1, 1])
    products = [g.op("Mul", piece, g.number([[10], [20]])) for piece in pieces]
    assert sunk(g.text(*products), [[[10], [20]], [[20], [40]]], x=[1, 2]).kinds["Mul"] == 1


def test_crossed_pieces_of_two_splits(sunk):
    g = Net(x=[4], y=[4])
    (a, b), (c, d) = g.split(g.x, 0, [2, 2]), g.split(g.y, 0, [2, 2])
    text = g.text(g.op("Mul", a, d), g.op("Mul", b, c))
    sunk(text, [[30, 80], [30, 80]], x=X, y=[10, 20, 30, 40])


def test_two_splits_with_different_sizes(sunk):
    g = Net(x=[3], y=[3])
    (a, b), (c, d) = g.split(g.x, 0, [1, 2]), g.split(g.y, 0, [2, 1])
    text = g.text(g.op("Mul", a, c), g.op("Mul", b, d))
    sunk(text, [[10, 20], [60, 90]], x=[1, 2, 3], y=[10, 20, 30])


def test_two_splits_on_different_axes(sunk):
    g = Net(x=[2, 2], y=[2, 2])
    (a, b), (c, d) = g.split(g.x, 0, [1, 1]), g.split(g.y, 1, [1, 1])
    assert sunk(g.text(g.op("Mul", a, c), g.op("Mul", b, d))).kinds["Mul"] == 2


def test_per_tensor_dynamic_scales_are_not_merged(sunk):
    g, *pieces = halves([1, 1])
    text = g.text(*(dynamic_quantize(g, piece, DType.I8)[0] for piece in pieces))
    sunk(text, [[127], [127]], x=[1, 1000])


def test_onnx_dynamic_quantize_is_not_merged(sunk):
    nodes = """a, b = Split<num_outputs = 2>(x)
        p, s, z = DynamicQuantizeLinear(a)  q, t, w = DynamicQuantizeLinear(b)"""
    model = onnx_model(f"(float[2] x) => (uint8[1] p, uint8[1] q) {{ {nodes} }}")
    sunk(model, [[255], [255]], x=[1, 1000])


@pytest.mark.parametrize(("reduced", "left"), [(0, 2), (1, 1)])
def test_dynamic_scales_sink_only_along_other_axes(sunk, reduced, left):
    g = Net(x=[2, 1])
    data = [dynamic_quantize(g, v, DType.I8, [reduced])[0] for v in g.split(g.x, 0, [1, 1])]
    compiled = sunk(g.text(*data), [[[127]], [[127]]], x=[[1], [1000]])
    assert compiled.kinds["ReduceMax"] == left


def quantize_blocks(g, x):
    form = {"to": DType.F4E2M1, "scale_type": DType.F8E8M0, "axis": 1, "block": 32}
    return g.create("quant.quantize_blocks", [x], form, 2).results


@pytest.mark.parametrize(
    ("axis", "sizes", "left"), [(0, [1, 1], 1), (1, [32, 64], 1), (1, [16, 80], 2)], ids=str
)
def test_block_scales_are_split_again_and_no_block_is_cut(sunk, axis, sizes, left):
    g = Net(x=[2, 96])
    pairs = [quantize_blocks(g, piece) for piece in g.split(g.x, axis, sizes)]
    restored = [g.op("quant.dequantize", *pair, axis=1, block=32) for pair in pairs]
    x = np.random.default_rng(0).standard_normal((2, 96)) * np.arange(1, 97) * [[1], [100]]
    found = sunk(g.text(*restored), x=x).kinds
    assert found["quant.quantize_blocks"] == found["quant.dequantize"] == left


def test_a_column_split_is_not_grouped(sunk):
    g = Net(x=[1, 2])
    a, b = g.split(g.x, 1, [1, 1])
    text = g.text(g.op("MatMul", a, g.number([[3, 4]])), g.op("MatMul", b, g.number([[5, 6]])))
    assert sunk(text, [[[3, 4]], [[10, 12]]], x=[[1, 2]]).kinds["MatMul"] == 2


@pytest.mark.parametrize(("unused", "expected"), [(2, [[[10]], [[200]]]), (1, [[[10]], [[300]]])])
def test_matmuls_beside_an_unused_piece(sunk, unused, expected):
    g = Net(x=[4, 1])
    pieces = g.split(g.x, 0, [1, 1, 2] if unused == 2 else [1, 1, 1, 1])
    a, b = pieces[0], pieces[3 - unused]
    text = g.text(g.op("MatMul", a, g.number([[10]])), g.op("MatMul", b, g.number([[100]])))
    assert sunk(text, expected, x=[[1], [2], [3], [4]]).kinds["tensor.grouped_matmul"] == 1


def test_alpha_and_beta_are_kept(sunk):
    g = Net(x=[2, 1])
    pairs = zip(g.split(g.x, 0, [1, 1]), (3, 5), strict=True)
    rows = [g.op("Gemm", v, g.number([[w]]), g.number([1]), alpha=2.0, beta=0.0) for v, w in pairs]
    sunk(g.text(*rows), [[[6]], [[10]]], x=[[1], [1]])


def test_row_and_column_scales_are_not_swapped(sunk):
    g = Net(x=[4, 2])
    data = g.split(g.op("quant.quantize", g.x, g.number(1), to=DType.F8E4M3FN), 0, [2, 2])
    rows = []
    for q, scale, columns in zip(
        data, g.split(g.number([[1], [2], [1], [2]]), 0, [2, 2]), ([10, 100], [1, 3]), strict=True
    ):
        w = g.op(
            "quant.dequantize", g.constant(np.eye(2), DType.F8E4M3FN), g.number(columns), axis=1
        )
        rows.append(g.op("MatMul", g.op("quant.dequantize", q, scale), w))
    sunk(g.text(*rows), [[[10, 100], [20, 200]], [[1, 3], [2, 6]]], x=np.ones((4, 2)))


def test_results_are_paired_by_piece(sunk):
    g, a, b = halves()
    second, first = doubled(g, b), doubled(g, a)
    assert sunk(g.text(first, second), [[2, 4], [6, 8]], x=X).kinds["Mul"] == 1


def test_two_users_of_one_piece_are_not_a_group(sunk):
    g, a, b = halves()
    sunk(g.text(doubled(g, a), doubled(g, a), g.op("Neg", b)), [[2, 4], [2, 4], [-3, -4]], x=X)


def test_an_empty_piece_keeps_its_place(sunk):
    g, *pieces = halves([0, 2, 2])
    text = g.text(*(doubled(g, piece) for piece in pieces))
    assert sunk(text, [[], [2, 4], [6, 8]], x=X).kinds["Mul"] == 1


def test_axes_are_normalised(sunk):
    nodes = """a, b = Split<axis = 1, num_outputs = 2>(x)
        c, d = Split<axis = -1, num_outputs = 2>(a)  e, f = Split<axis = -1, num_outputs = 2>(b)
        y = Concat<axis = 1>(c, d, e, f)  z = Concat<axis = 0>(a, b)"""
    head = "(float[1, 4] x) => (float[1, 4] y"
    sunk(onnx_model(f"{head}, float[2, 2] z) {{ {nodes} }}"), [[X], [[1, 2], [3, 4]]], x=[X])
    assert not sunk(onnx_model(f"{head}) {{ {nodes} }}"), [[X]], x=[X]).kinds


def test_a_member_that_depends_on_another(sunk):
    g = Net(x=[2, 1])
    a, b = g.split(g.x, 0, [1, 1])
    p = g.op("MatMul", a, g.number([[5]]))
    compiled = sunk(g.text(p, g.op("MatMul", b, p)), [[[10]], [[30]]], x=[[2], [3]])
    assert "cycle" in str(compiled.report)


def test_a_member_that_depends_on_another_through_other_ops(sunk):
    g = Net(x=[2, 1])
    a, b = g.split(g.x, 0, [1, 1])
    p = g.op("MatMul", a, g.number([[5]]))
    q = g.op("MatMul", b, g.op("Abs", g.op("Neg", p)))
    assert "cycle" in str(sunk(g.text(q), [[[30]]], x=[[2], [3]]).report)


def test_an_unused_scale_result(sunk):
    g = Net(x=[2, 32])
    data = [quantize_blocks(g, piece)[0] for piece in g.split(g.x, 0, [1, 1])]
    restored = [g.op("quant.dequantize", q, g.number(1)) for q in data]
    assert sunk(g.text(*restored)).kinds["quant.quantize_blocks"] == 1


def test_inner_splits_that_use_different_pieces(sunk):
    g = Net(x=[2, 2])
    top, bottom = (g.split(row, 1, [1, 1]) for row in g.split(g.x, 0, [1, 1]))
    sunk(g.text(top[0], bottom[1]), [[[1]], [[4]]], x=[[1, 2], [3, 4]])


def test_inner_splits_with_different_sizes(sunk):
    g = Net(x=[2, 3])
    top, bottom = g.split(g.x, 0, [1, 1])
    text = g.text(*g.split(top, 1, [1, 2]), *g.split(bottom, 1, [2, 1]))
    sunk(text, [[[1]], [[2, 3]], [[4, 5]], [[6]]], x=[[1, 2, 3], [4, 5, 6]])


def test_concats_nested_three_deep(sunk):
    g, a, b, c, d = halves([1, 1, 1, 1])
    text = g.text(g.concat([g.concat([g.concat([a, b], 0), c], 0), d], 0))
    assert not sunk(text, [X], x=X).kinds


def test_a_split_right_operand(sunk):
    g = Net(x=[1, 2])
    products = [g.op("MatMul", g.number([[3], [5]]), v) for v in g.split(g.x, 1, [1, 1])]
    sunk(g.text(*products), [[[3], [5]], [[6], [10]]], x=[[1, 2]])


def test_a_single_used_piece_stays_small(sunk):
    g, a, _ = halves()
    compiled = sunk(g.text(doubled(g, a)), [[2, 4]], x=X)
    assert "onnx.Mul %x" not in compiled.model.text()


def test_an_unused_piece_is_not_computed(sunk):
    g, *pieces = halves([1, 1, 1])
    divisors = [g.cast(piece, DType.I32) for piece in pieces[:2]]
    quotients = [g.op("Div", g.constant(6, DType.I32), divisor) for divisor in divisors]
    sunk(g.text(*quotients), [[3], [2]], x=[2, 3, 0])


@pytest.mark.parametrize(("second", "left"), [({}, 1), ({"reduce": "max"}, 2), ({"over": "b"}, 2)])
def test_all_reduces_merge_only_with_one_group_and_reduction(sunk, second, left):
    g = Net(mesh={"a": 2, "b": 3}, x=[4])
    a, b = g.split(g.x, 0, [2, 2])
    first = g.op("collective.all_reduce", a, over="a")
    text = g.text(first, g.op("collective.all_reduce", b, **{"over": "a", **second}))
    times = 1 if "reduce" in second else 3 if second else 2
    compiled = sunk(text, [[2, 4], [3 * times, 4 * times]], x=X)
    assert compiled.kinds["collective.all_reduce"] == left


@pytest.mark.parametrize("length", [10, 9])
def test_chunks_of_four(sunk, length):
    outputs = f"float[4] p, float[4] q, float[{length - 8}] r"
    nodes = """parts = SplitToSequence(x, four)
        a = SequenceAt(parts, i0)  b = SequenceAt(parts, i1)  c = SequenceAt(parts, i2)
        p = Neg(a)  q = Neg(b)  r = Neg(c)"""
    numbers = {"four": np.int64(4), **{f"i{i}": np.int64(i) for i in range(3)}}
    model = onnx_model(f"(float[{length}] x) => ({outputs}) {{ {nodes} }}", **numbers)
    expected = [[0, -1, -2, -3], [-4, -5, -6, -7], [-8, -9][: length - 8]]
    assert sunk(model, expected, x=range(length)).kinds == {"Neg": 1, "Split": 1}


def test_sizes_known_only_at_run_time(tmp_path):
    nodes = """a, b = Split(x, sizes)  c = Relu(a)  d = Relu(b)  e = Mul(c, w)  f = Mul(d, w)
        y = Concat<axis = 0>(e, f)"""
    model = onnx_model(f"(float[N, 3] x, int64[2] sizes) => (float[N, 3] y) {{ {nodes} }}", w=(3,))
    compiled = compile_model(model, tmp_path, "sink-split")
    assert kinds(compiled.model)["Relu"] == kinds(compiled.model)["Mul"] == 1
    x = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    compiled.check({"x": x, "sizes": np.array([1, 4])})
