"""Shape arithmetic moves into types where it is proven, and only there."""

import numpy as np
import onnx
import pytest
from meshwright.ir.graph import walk
from support import compile_model, export
from support.onnx_models import imported, onnx_model

NUMBERS = {f"n{n}": np.array([n]) for n in range(9)}
CONSTANTS = NUMBERS | {"m1": np.array([-1]), "half": np.float32([0.5]), "third": np.float32([3])}


def model(nodes, inputs="float[B, S, 8] x", opset=21, **weights):
    sizes = "shape = Shape(x) b = Gather(shape, n0) s = Gather(shape, n1)"
    built = onnx_model(f"({inputs}) => (y) {{ {sizes} {nodes} }}", opset, **CONSTANTS, **weights)
    built.graph.output[0].type.Clear()
    return built


def result(graph):
    return str(graph.terminator.operands[0].type)


def kinds(graph):
    return [op.kind for op in walk(graph.block) if op.kind not in ("Constant", "return")]


def check_numbers(built, folder, **sizes):
    inferred = onnx.shape_inference.infer_shapes(built)
    inferred.graph.output[0].type.Clear()
    for length in (4, 12):
        compile_model(inferred, folder).check(**{"B": 3, "S": length} | sizes)


FLOAT_S = "f = Cast<to=1>(s)"
FILL = "y = ConstantOfShape(n)"


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("t = Concat<axis=0>(b, s, m1, n2) y = Reshape(x, t)", "f32[B, S, 4, 2]"),
        ("t = Concat<axis=0>(m1, n8) y = Reshape(x, t)", "f32[B*S, 8]"),
        ("t = Concat<axis=0>(n0, m1, n4, n8) y = Reshape(x, t)", "f32[B, floordiv(S, 4), 4, 8]"),
        ("c = Size(x) t = Unsqueeze(c, n0) y = Reshape(x, t)", "f32[8*B*S]"),
        ("t = ReduceProd(shape) y = Reshape(x, t)", "f32[8*B*S]"),
        (
            """t = Concat<axis=0>(n2, b, m1, m1) l = Shape(t)
            ones = ConstantOfShape<value=int64[1]{1}>(l)
            e = Equal(t, m1) u = Where(e, ones, t) y = Expand(x, u)""",
            "f32[2, B, S, 8]",
        ),
        (f"t = Sub(s, n1) n = Max(t, n0) {FILL}", "f32[max(0, S - 1)]"),
        ("t = Shape(x) u = ScatterElements(t, n0, n3) y = ConstantOfShape(u)", "f32[3, S, 8]"),
        (f"n = Mod(s, n3) {FILL}", "f32[S - 3*floordiv(S, 3)]"),
        (f"{FLOAT_S} q = Div(f, third) n = Cast<to=7>(q) {FILL}", "f32[floordiv(S, 3)]"),
        (
            f"{FLOAT_S} q = Mul(f, half) c = Ceil(q) n = Cast<to=7>(c) {FILL}",
            "f32[ceildiv(S, 2)]",
        ),
        (
            """t = Concat<axis=0>(b, s, n1, n2) sq = Concat<axis=0>(n2, n2) m = Reshape(t, sq)
            u = Transpose(m) n = Reshape(u, m1) """ + FILL,
            "f32[B, 1, S, 2]",
        ),
    ],
)  # fmt: skip
def test_a_proven_shape_leaves_only_its_op(tmp_path, nodes, expected):
    graph = imported(model(nodes), tmp_path)
    assert result(graph) == expected
    [op] = [op for op in graph.ops if op.kind not in ("Constant", "return")]
    assert len(op.operands) == (op.kind != "ConstantOfShape")
    check_numbers(model(nodes), tmp_path)


@pytest.mark.parametrize(
    "nodes",
    [
        f"e = Equal(s, n4) n = Where(e, n1, n2) {FILL}",
        f"t = Sub(n5, s) q = Div(t, n2) n = Add(q, n8) {FILL}",  # Division truncates.
        f"{FLOAT_S} q = Div(f, third) p = Mul(q, third) n = Cast<to=7>(p) {FILL}",  # It rounds.
        "t = Sub(s, n5) u = Concat<axis=0>(b, t, n8) v = Slice(x, n0, n7, n1) y = Reshape(v, u)",
    ],
)
def test_an_unproven_shape_keeps_its_operand(tmp_path, nodes):
    graph = imported(model(nodes), tmp_path)
    last = graph.terminator.operands[0].owner
    assert len(last.operands) == 1 + (last.kind == "Reshape")
    check_numbers(model(nodes), tmp_path)


def test_one_target_feeds_reshapes_of_two_widths(tmp_path):
    nodes = """t = Concat<axis=0>(b, s, m1, n2) narrow = Slice(x, n0, n4, n2)
      p = Reshape(x, t) q = Reshape(narrow, t) y = Concat<axis=2>(p, q)"""
    assert result(imported(model(nodes), tmp_path)) == "f32[B, S, 6, 2]"
    check_numbers(model(nodes), tmp_path)


def test_the_scale_of_a_static_head_size_is_a_constant(tmp_path):
    nodes = "d = Gather(shape, n2) f = CastLike(d, x) r = Sqrt(f) y = Div(x, r)"
    assert kinds(imported(model(nodes), tmp_path)) == ["Div"]
    check_numbers(model(nodes), tmp_path)


def test_large_and_quantized_constants_are_not_folded(tmp_path):
    nodes = "t = Transpose(w) c = Cast<to=1>(q) p = MatMul(x, t) y = Mul(p, c)"
    graph = imported(model(nodes, w=(16, 8), q=np.int8([3])), tmp_path)
    assert kinds(graph) == ["Transpose", "Cast", "MatMul", "Mul"]


def test_pieces_of_a_split_sequence_become_slices(tmp_path):
    nodes = "pieces = SplitToSequence<axis=2>(x, size) y = SequenceAt(pieces, last)"
    built = model(nodes, size=np.array(3), last=np.array(-1))
    graph = imported(built, tmp_path)
    assert (kinds(graph), result(graph)) == (["Slice"], "f32[B, S, 2]")
    check_numbers(built, tmp_path)


def test_resampling_keeps_symbols(tmp_path):
    nodes = """r = Resize(x, "", scales) t = Transpose<perm=[0, 2, 1]>(r)
      y = ConvTranspose<strides=[2], pads=[1, 0]>(t, w)"""
    built = model(nodes, scales=np.float32([1, 2, 0.5]), w=(4, 5, 3))
    assert result(imported(built, tmp_path)) == "f32[B, 5, 4*S]"
    check_numbers(built, tmp_path)


def test_a_data_dependent_size_gets_a_symbol_that_shapes_can_use(tmp_path):
    nodes = "r = Relu(x) z = NonZero(r) t = Shape(z) y = ConstantOfShape(t)"
    graph = imported(model(nodes), tmp_path)
    assert (kinds(graph), result(graph)) == (["Relu", "NonZero", "ConstantOfShape"], "f32[3, ?0]")
    check_numbers(model(nodes), tmp_path)


def test_anonymous_dims_are_not_equal(tmp_path):
    built = model("y = Identity(x)", "float[a, b, c, d, e, f] x")
    dims = built.graph.input[0].type.tensor_type.shape.dim
    for dim, name in zip(dims, ["?", "?", "None", "-1"], strict=False):
        dim.dim_param = name
    dims[4].dim_value = -1
    dims[5].Clear()
    assert result(imported(built, tmp_path)) == "f32[?0, ?1, ?2, ?3, ?4, ?5]"


MASKED = "float[B, S, 8] x, float[B, T, 1] mask"


def test_a_later_op_settles_an_open_broadcast(tmp_path):
    nodes = "a = Add(x, mask) t = Concat<axis=0>(b, s, m1) r = Reshape(a, t) y = MatMul(r, w)"
    built = model(nodes, MASKED, w=(8, 8))
    types = [
        str(op.results[0].type)
        for op in imported(built, tmp_path).ops
        if op.operands[:1] and op.results
    ]
    assert types == ["f32[B, S, 8]"] * 3
    check_numbers(built, tmp_path, T=1)


def declare(built, **shapes):
    for name, shape in shapes.items():
        built.graph.value_info.append(onnx.helper.make_tensor_value_info(name, 1, shape))
    return built


def test_value_info_chooses_between_the_sizes_of_a_broadcast(tmp_path):
    built = model("a = Add(x, mask) y = Relu(a)", MASKED)
    assert result(imported(built, tmp_path)) == "f32[B, broadcast(S, T), 8]"
    assert result(imported(declare(built, a=["B", "S", 8]), tmp_path)) == "f32[B, S, 8]"


def test_value_info_types_an_unknown_op(tmp_path):
    built = declare(model("a = local.Mystery(x) y = Relu(a)"), a=["B", "2*S + B", "unk__7"])
    assert result(imported(built, tmp_path)) == "f32[B, B + 2*S, ?0]"


def test_stale_value_info_gives_only_types_and_ranks(tmp_path):
    built = model("a = local.Mystery(x) r = Relu(x) y = MatMul(a, r)")
    warnings = []
    graph = imported(declare(built, a=[1, 5, 5], r=[1, 5, 8]), tmp_path, diagnostics=warnings)
    assert str(graph.ops[0].results[0].type) == "f32[?0, ?1, S]"
    assert "value_info contradicts" in warnings[0].message


def test_a_real_export_has_no_shape_operands(tmp_path):
    llama = export("llama", cache=True)
    graph = imported(onnx.load(llama.path), tmp_path)
    for op in walk(graph.block):
        assert op.kind != "Shape"
        assert op.kind not in ("Reshape", "Expand", "Split") or len(op.operands) == 1
        assert "?" not in "".join(str(value.type) for value in op.results)
    compile_model(llama, tmp_path).check(llama.feeds(batch=1, length=3, past=0))
