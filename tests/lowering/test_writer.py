"""What the written models and plans hold."""

import numpy as np
import onnx
import pytest
from meshwright.api import MeshwrightError
from meshwright.base.marks import TRAILER_BYTES
from support import compile_model, export


def graph(arguments, *lines, attributes="{}"):
    return f"onnx.graph @main({arguments}) attributes {attributes} {{\n" + "\n".join(lines) + "\n}"


def test_a_real_export_keeps_its_interface_and_results(tmp_path):
    llama = export("llama", cache=True)
    compiled = compile_model(llama, tmp_path)
    source, [written] = onnx.load(llama.path), compiled.ranks
    for field in ("input", "output"):
        old, new = (getattr(model.graph, field) for model in (source, written))
        assert [(v.name, v.type) for v in new] == [(v.name, v.type) for v in old]
    assert written.producer_name == source.producer_name
    assert (written.ir_version, [(o.domain, o.version) for o in written.opset_import]) == (
        12,
        [("", 24)],
    )
    for sizes in ((2, 5, 3), (1, 4, 0), (3, 1, 7)):
        compiled.check(llama.feeds(*sizes))


def test_outputs_that_are_inputs_constants_or_repeated(tmp_path):
    text = graph(
        "%x: f32[?0]",
        "%c = onnx.Constant [1.0, 2.0] : f32[2]",
        "%b = onnx.Neg %x : f32[?0]",
        "%size = onnx.dims {values = [?0]} : i64[1]",
        'onnx.return %x, %x as "b", %c, %b as "one", %b as "two", %size',
    )
    compiled = compile_model(text, tmp_path)
    found = {name: a.tolist() for name, a in compiled.run({"x": np.ones(1, "f")}).items()}
    assert found == {"x": [1], "b": [1], "c": [1, 2], "one": [-1], "two": [-1], "size": [1]}
    assert not compiled.ranks[0].graph.input[0].type.tensor_type.shape.dim[0].HasField("dim_param")


def test_an_output_cannot_take_the_name_of_another_input(tmp_path):
    text = graph("%x: f32[1]", "%y = onnx.Neg %x : f32[1]", 'onnx.return %y as "x"')
    with pytest.raises(MeshwrightError, match='output "x" has the name of an input'):
        compile_model(text, tmp_path)


@pytest.mark.parametrize(
    ("line", "opset"),
    [
        ("onnx.Mod %x, %x {fmod = 1} : f32[1, 1, 2, 2]", 24),
        ("onnx.Mod %x, %x : f32[1, 1, 2, 2]", 28),
        ("onnx.CumProd %x, %axis : f32[1, 1, 2, 2]", 26),
        ("onnx.Cast %x {to = i2} : i2[1, 1, 2, 2]", 25),
        ('onnx.SpaceToDepth %x {blocksize = 2, mode = "DCR"} : f32[1, 4, 1, 1]', 24),
        ('onnx.SpaceToDepth %x {blocksize = 2, mode = "CRD"} : f32[1, 4, 1, 1]', 28),
    ],
)
def test_the_opset_rises_only_where_an_op_needs_it(tmp_path, line, opset):
    axis = "%axis = onnx.Constant 0 : i64[]"
    text = graph("%x: f32[1, 1, 2, 2]", axis, f"%y = {line}", "onnx.return %y")
    assert compile_model(text, tmp_path).ranks[0].opset_import[0].version == opset


def test_unknown_ops_and_metadata_are_written_back(tmp_path):
    text = graph(
        "%x: f32[N]",
        '%y = onnx.custom "acme::Op" %x, none, %x {i = [1], f = [1, 0.5], s = "é"} : f32[N]',
        "%z = onnx.Neg %y : f32[N]",
        "onnx.return %z",
        attributes='{opsets = {acme = 3}, metadata = {model_version = 7, props = {k = "v"}}}',
    )
    [model] = compile_model(text, tmp_path).ranks
    node = model.graph.node[0]
    assert (node.domain, node.op_type, node.input) == ("acme", "Op", ["x", "", "x"])
    values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    assert values == {"f": [1.0, 0.5], "i": [1], "s": "é".encode()}
    assert [value.name for value in model.graph.value_info] == ["y"]
    assert (model.opset_import[1].version, model.model_version) == (3, 7)
    assert [(entry.key, entry.value) for entry in model.metadata_props] == [("k", "v")]


def test_weights_are_stored_once_and_aligned(tmp_path):
    text = graph(
        "",
        "%small = onnx.Constant random(0) : f32[4]",
        "%odd = onnx.Constant random(1) : u8[1025]",
        "%large = onnx.Constant random(2) : f32[1500, 1500]",
        "%twin = onnx.Constant random(2) : f32[1500, 1500]",
        "onnx.return %small, %odd, %large, %twin",
    )
    compiled = compile_model(text, tmp_path)
    tensors = onnx.load(compiled.path, load_external_data=False).graph.initializer
    offsets = [[e.value for e in t.external_data if e.key == "offset"] for t in tensors]
    assert offsets == [[], ["0"], ["4096"]]
    assert (
        compiled.path.with_name("m.onnx.data").stat().st_size == 4096 + 4 * 1500**2 + TRAILER_BYTES
    )
    weights = [op.weight.array() for op in compiled.model.module.body.block.first_op.ops[:4]]
    for found, expected in zip(compiled.run({}).values(), weights, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_each_rank_gets_its_own_sizes_weights_and_ranges(tmp_path):
    split = '{axis = 1, over = "tp", ranges = [[[0, 5]], [[5, 8]]]}'
    text = graph(
        "%x: f32[B, 300]",
        "%w = onnx.Constant take(random(f32, [300, 8], 1), 1, [[tp[0, 5], tp[5, 8]]])"
        " : f32[300, tp[5, 3]]",
        "%y = onnx.MatMul %x, %w : f32[B, tp[5, 3]]",
        "onnx.return %y",
        attributes=f"{{mesh = {{tp = 2, dp = 2}}, split = {{y = {split}}}}}",
    )
    compiled = compile_model(text, tmp_path)
    assert compiled.plan["ranks"] == ["m_tp2_dp2_rank0.onnx", "m_tp2_dp2_rank1.onnx"] * 2
    assert compiled.plan["mesh"] == {"tp": 2, "dp": 2}
    assert compiled.plan["split"]["y"]["ranges"] == [[[0, 5]], [[5, 8]]] * 2
    assert len(list(compiled.path.parent.iterdir())) == 5
    whole = compiled.model.module.body.block.first_op.ops[0].weight.source.array()
    np.testing.assert_array_equal(compiled.run({"x": np.eye(300, dtype="f")})["y"], whole)


@pytest.mark.parametrize(
    "attribute",
    [
        "split = 3",
        "split = {x = 3}",
        'split = {x = {axis = 0, over = "cp", ranges = [[[0, 1]], [[1, 2]]]}}',
        'split = {x = {axis = 0, over = "tp", ranges = [[[0, 1]]]}}',
        'split = {y = {axis = 0, over = "tp", ranges = [[[0, 1]], [[1, 2]]]}}',
        "opsets = [1]",
        "metadata = {doc_string = 1}",
    ],
)
def test_malformed_graph_attributes_are_refused(tmp_path, attribute):
    text = graph("%x: f32[1]", "onnx.return %x", attributes=f"{{mesh = {{tp = 2}}, {attribute}}}")
    with pytest.raises(MeshwrightError, match=attribute.partition(" ")[0]):
        compile_model(text, tmp_path)


def test_names_that_are_not_utf8_are_mended_inside_and_refused_outside(tmp_path):
    lines = ('%"a\\FF" = onnx.Neg %x : f32[1] loc("\\FF")', '%y = onnx.Neg %"a\\FF" : f32[1]')
    compiled = compile_model(graph("%x: f32[1]", *lines, "onnx.return %y"), tmp_path)
    assert compiled.run({"x": np.ones(1, "f")})["y"] == 1
    with pytest.raises(MeshwrightError, match="not valid UTF-8"):
        compile_model(graph("%x: f32[1]", *lines, 'onnx.return %"a\\FF"'), tmp_path)
