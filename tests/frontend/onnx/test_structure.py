"""Opsets, functions, control flow, node order and what a model says about itself."""

import numpy as np
import onnx
import pytest
from meshwright.ir.graph import walk
from support import compile_model
from support.onnx_models import imported, onnx_model

X = "float[B, 4, 6] x"


def kinds(graph):
    return [op.kind for op in walk(graph.block) if op.kind not in ("Constant", "return")]


def results(graph):
    return [str(value.type) for value in graph.terminator.operands]


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=0>(x)"),
        (12, "y = Hardmax<axis=2>(x)"),
        (11, "s = ReduceSum<axes=[1], keepdims=0>(x) u = Unsqueeze<axes=[1]>(s) y = Add(x, u)"),
        (17, "m = ReduceMax<axes=[-1]>(x) a = ReduceMean(x) y = Sum(x, m, a)"),
        (11, "a, b = Split<axis=2, split=[2, 4]>(x) y = Concat<axis=2>(b, a)"),
        (13, "a, b, c = Split<axis=2>(x) y = Concat<axis=2>(c, a, b)"),
        (11, "y = Dropout<ratio=0.9>(x)"),
        (11, "y = LayerNormalization(x, six)"),
        (18, "y = GroupNormalization<num_groups=2>(x, two, other)"),
        (11, 'r = Resize<mode="linear">(x, empty, scales) y = Resize(r, empty, empty, shape)'),
        (9, "r = Upsample(x, scales) y = Slice<starts=[3], ends=[9], axes=[2]>(r)"),
        (9, "p = Pad<pads=[0, 0, 1, 0, 0, -1], value=2.0>(x) y = Clip<min=-0.5>(p)"),
        (9, "y, places = TopK<k=6>(x)"),
        (10, "y = Scatter<axis=2>(x, index, update)"),
        (17, "w = HammingWindow(size) y = Mul(x, w)"),
    ],
)  # fmt: skip
def test_an_older_opset_keeps_its_meaning(tmp_path, opset, nodes):
    weights = {
        "six": (6,),
        "two": (2,),
        "other": (2,),
        "update": (1, 1, 1),
        "empty": np.float32([]),
        "scales": np.float32([1, 1, 2]),
        "index": np.array([[[4]]]),
        "shape": np.array([2, 4, 6]),
        "size": np.array(6),
    }
    model = onnx_model(f"({X}) => (float[B, 4, 6] y) {{ {nodes} }}", opset, **weights)
    compiled = compile_model(model, tmp_path)
    assert compiled.ranks[0].opset_import[0].version == 24
    compiled.check()


@pytest.mark.parametrize(
    ("opset", "node", "shape"),
    [
        (16, 'y = GridSample<mode="bicubic">(x, grid)', "1, 4, 2, 2"),
        (17, "y = DFT(x)", "1, 4, 6, 2"),
    ],
)
def test_a_changed_default_is_written_out(tmp_path, opset, node, shape):
    text = f"(float[1, 4, 6, 2] x) => (float[{shape}] y) {{ {node} }}"
    compile_model(onnx_model(text, opset, grid=(1, 2, 2, 2)), tmp_path).check()


def test_an_old_roi_align_does_not_shift_pixels(tmp_path):
    text = "(float[1, 4, 6, 2] x) => (float[1, 4, 1, 1] y) { y = RoiAlign(x, boxes, batch) }"
    model = onnx_model(text, 11, boxes=np.float32([[0, 1, 1, 4]]), batch=np.array([0]))
    op = imported(model, tmp_path).ops[-2]
    assert op.attr("coordinate_transformation_mode") == "output_half_pixel"


def test_functions_are_inlined_with_their_attributes(tmp_path):
    model = onnx_model(
        f"""({X}) => (float[B, 4, 6] y) {{ a = local.Twice<slope=0.5>(x) y = local.Twice(a, x) }}
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <slope: float = 0.25> (x, unused) => (y) {{
          t = local.Once<alpha: float = @slope>(x) y = local.Once(t) }}
        <domain: "local", opset_import: ["": 21]>
        Once <alpha> (x) => (y) {{ y = LeakyRelu<alpha: float = @alpha>(x) }}"""
    )
    slopes = [op.attrs.get("alpha") for op in imported(model, tmp_path).ops[:-1]]
    assert slopes == [0.5, None, 0.25, None]
    compile_model(model, tmp_path).check()


def branches(condition):
    text = f"""({X}, bool flag) => (float[B, 4, N] y) {{
      width = Shape<start=2>(x) wide = Greater(width, one)
      y = If({condition}) <
        then_branch = a () => (float[B, 4, 6] r) {{ r = Mul(x, w) }},
        else_branch = b () => (float[B, 4, 12] r) {{ r = Concat<axis=2>(x, x) }}> }}"""
    return onnx_model(text, one=np.array([1]), w=(6,))


def test_a_branch_that_is_always_taken_is_inlined(tmp_path):
    assert kinds(imported(branches("wide"), tmp_path)) == ["Mul"]


def test_an_if_keeps_what_its_branches_share(tmp_path):
    assert results(imported(branches("flag"), tmp_path)) == ["f32[B, 4, ?0]"]
    compiled, x = compile_model(branches("flag"), tmp_path), np.ones((2, 4, 6), np.float32)
    for flag in (False, True):
        compiled.check({"x": x, "flag": np.array(flag)})


def test_a_growing_value_is_not_taken_to_have_its_first_size(tmp_path):
    text = f"""({X}) => (float[B, N, 6] y, int64[M] sizes) {{
      y, sizes = Loop(three, "", x) <body = b (int64 i, bool go, float[B, 4, 6] so_far)
        => (bool go_on, float[B, L, 6] longer, int64 size) {{
        go_on = Identity(go) shape = Shape(so_far) size = Gather(shape, one)
        longer = Concat<axis=1>(so_far, x) }}> }}"""
    model = onnx_model(text, three=np.array(3), one=np.array(1))
    model.graph.node[0].attribute[0].g.input[2].type.tensor_type.shape.dim[1].dim_param = "K"
    assert results(imported(model, tmp_path)) == ["f32[B, ?1, 6]", "i64[?2]"]
    assert compile_model(model, tmp_path).check()["sizes"].tolist() == [4, 8, 12]


def test_a_scan_keeps_the_length_of_its_input(tmp_path):
    text = f"""({X}) => (float[4, 6] total, float[4, B, 6] sums) {{
      total, sums = Scan(zero, x) <num_scan_inputs=1, scan_output_axes=[1], body =
        b (float[4, 6] state, float[4, 6] row) => (float[4, 6] next, float[4, 6] copy) {{
        next = Add(state, row) copy = Identity(next) }}> }}"""
    model = onnx_model(text, zero=(4, 6))
    assert results(imported(model, tmp_path)) == ["f32[4, 6]", "f32[4, B, 6]"]
    compile_model(model, tmp_path).check()


def test_unsorted_nodes_with_one_name_are_accepted(tmp_path):
    model = onnx_model(f"({X}) => (float[B, 4, 6] y) {{ y = Add(a, b) b = Exp(a) a = Neg(x) }}")
    for node in model.graph.node:
        node.name = "层/é"
    graph = imported(model, tmp_path)
    assert [(op.kind, op.node_name) for op in graph.ops[:-1]] == [
        (kind, "层/é") for kind in ("Neg", "Exp", "Add")
    ]


def test_unknown_ops_and_metadata_are_written_back(tmp_path):
    text = f'({X}) => (float[B, 4, 6] y) {{ y = local.Mystery<a=[1, 2], s="é">(x, "", x) }}'
    model = onnx_model(text)
    model.opset_import[-1].version, model.doc_string, model.model_version = 3, "about", 7
    model.graph.doc_string = "the graph"
    onnx.helper.set_model_props(model, {"licence": "MIT"})
    [written] = compile_model(model, tmp_path).ranks
    [node], [source] = written.graph.node, model.graph.node
    assert (node.domain, node.input, node.attribute) == ("local", source.input, source.attribute)
    assert {entry.domain: entry.version for entry in written.opset_import} == {"": 24, "local": 3}
    for field in ("doc_string", "model_version", "metadata_props"):
        assert getattr(written, field) == getattr(model, field)
    assert written.graph.doc_string == "the graph"


@pytest.mark.parametrize(("ir_version", "count"), [(3, 0), (10, 1)])
def test_an_input_with_an_initializer_is_a_constant(tmp_path, ir_version, count):
    model = onnx_model(f"({X}, float[6] w) => (float[B, 4, 6] y) {{ y = Mul(x, w) }}", w=(6,))
    model.ir_version, warnings = ir_version, []
    assert len(imported(model, tmp_path, diagnostics=warnings).block.args) == 1
    assert len(warnings) == count
