"""What a model's text or a command asks for is done, or gets a message."""

import json

import numpy as np
import pytest
from meshwright.api import MeshwrightError, load, parse
from meshwright.api.run_tool import run_tool
from support.compiling import compile_model
from support.onnx_models import onnx_model, saved
from support.tool import opt_tool


def graph(body="onnx.return %x", inputs="%x: f32[B, S]", attributes=""):
    return f"onnx.graph @m({inputs}) attributes {{{attributes}}} {{\n{body}\n}}\n"


def split(name, axis):
    ranges = "[[[0, 1]], [[1, 2]]]"
    how = f'{{axis = {axis}, over = "tp", ranges = {ranges}}}'
    return f"mesh = {{tp = 2}}, split = {{{name} = {how}}}"


@pytest.mark.parametrize(
    ("op", "right"),
    [
        ("onnx.Transpose %x {perm = [1, 0]} : f32[B, S]", "S, B"),
        ("onnx.Concat %x, %x {axis = 0} : f32[B, S]", "2*B, S"),
        ("onnx.Relu %x : f32[4, S]", "B, S"),
        ("onnx.EyeLike %x : f32[S, B]", "B, S"),
    ],
)
def test_a_result_declared_with_other_input_sizes_is_an_error(op, right):
    with pytest.raises(MeshwrightError) as caught:
        parse(graph(f"%y = {op}\nonnx.return %y"))
    assert f"but its type is f32[{right}]" in str(caught.value)


@pytest.mark.parametrize("columns", ["S", "T", "N", "?"])
def test_sizes_that_must_be_equal_may_stand_for_each_other(columns):
    body = f"%y = onnx.Concat %x, %z {{axis = 0}} : f32[2*B, {columns}]\nonnx.return %y"
    parse(graph(body, "%x: f32[B, S], %z: f32[B, T]"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (graph(attributes="mseh = {tp = 4}"), 'no attribute "mseh".*mesh'),
        (graph("onnx.return %x {nmaes = 1}"), "unexpected text in"),
        (graph() * 2, "another graph is named @m"),
        (graph(attributes='divided = ["zz"]'), "no such axis"),
        (graph(attributes='seeded = "zz"'), "no such axis"),
        (graph(attributes="mesh = {tp = 2}, devices = [1, 1]"), "a different number"),
        (graph(attributes=split("x", 2)), "has no axis 2"),
        (graph(attributes=split("z", 0)), "no input or output"),
        (graph('%y = collective.shard %x {over = "a b"} : f32[B, S]\nonnx.return %y'), "a name"),
    ],
)
def test_a_graph_that_says_something_impossible_is_an_error(text, message):
    with pytest.raises(MeshwrightError, match=message):
        parse(text)


def test_an_attribute_with_a_prefix_is_kept():
    assert "my.note" in parse(graph(attributes='"my.note" = 1')).text()


ROWS = '%y = collective.shard %x {over = "dp", axis = 0} : f32[B, S]\nonnx.return %y'


@pytest.mark.parametrize("flag", ["--pass=tp-shard", "--lower"])
def test_an_annotation_that_no_pass_follows_gets_a_warning(flag):
    status, _, err = opt_tool(flag, stdin=graph(ROWS, attributes="mesh = {tp = 2, dp = 2}"))
    assert (status, "warning: no pass follows this annotation over dp" in err) == (0, True)


def test_ranks_that_no_pass_uses_get_a_warning():
    [line] = opt_tool("--ranks=4", stdin=graph()).err.splitlines()
    assert "warning: no pass used the 4 ranks" in line
    assert "no pass used the 4 ranks" in str(parse(graph()).run("canonicalize", ranks=4))


def test_a_target_that_nothing_uses_gets_a_warning():
    assert "--target has no effect" in opt_tool("--target=tensorrt", stdin=graph()).err
    assert not opt_tool("--target=tensorrt", "--lower", stdin=graph()).err


def test_an_empty_file_and_a_huge_block_are_plain_errors():
    assert "error: expected an onnx.graph" in opt_tool(stdin="// nothing\n").err
    pipeline = f"--pass=quantize{{format=int4 block={10**19}}}"
    assert "block must be at most" in opt_tool(pipeline, stdin=graph()).err


@pytest.mark.parametrize("name", ["NODE", "GRAPH", "SIZE", "NOTE", "KEY", "INPUT"])
def test_a_name_that_is_not_utf8(tmp_path, name):
    """Only an input or an output must keep its name exactly."""
    model = onnx_model("(float[SIZE] INPUT) => (float[SIZE] y) { y = Relu(INPUT) }")
    model.graph.node[0].name, model.graph.name, model.doc_string = "NODE", "GRAPH", "NOTE"
    model.metadata_props.add(key="KEY", value="NOTE")
    data = model.SerializeToString().replace(name.encode(), name[1:].encode() + b"\xff")
    (tmp_path / "m.onnx").write_bytes(data)
    for output in ("out.onnx", "out.mlir"):
        status, _, err = opt_tool(tmp_path / "m.onnx", "--verify", "-o", tmp_path / output)
        is_refused = 'error: graph: the name "NPUT\\FF" is not valid UTF-8' in err
        assert (status, is_refused) == ((1, True) if name == "INPUT" else (0, False)), err


@pytest.mark.parametrize("name", ["KIND", "DOMAIN", "ATTRIBUTE", "OUTPUT"])
def test_a_name_that_must_be_exact_and_is_not_utf8(tmp_path, name, capsys):
    model = onnx_model("(float[2] x) => (float[2] OUTPUT) { OUTPUT = DOMAIN.KIND<ATTRIBUTE=1>(x) }")
    model.opset_import.add(domain="DOMAIN", version=1)
    data = model.SerializeToString().replace(name.encode(), name[1:].encode() + b"\xff")
    (path := tmp_path / "m.onnx").write_bytes(data)
    assert "is not valid UTF-8, as ONNX" in opt_tool(path, "-o", tmp_path / "out.onnx").err
    np.savez(tmp_path / "feeds.npz", x=np.ones(2, np.float32))
    assert run_tool([str(path), f"--inputs={tmp_path / 'feeds.npz'}"]) == 1
    assert capsys.readouterr().err.startswith(f"{path}: error: ")


def test_a_divided_input_alone_counts_as_a_division(tmp_path):
    body = """%a = collective.shard %x {over = "tp", axis = 1} : f32[4, 6]
      %y = onnx.ReduceMax %a {keepdims = 0} : f32[]
      onnx.return %y"""
    compiled = compile_model(graph(body, "%x: f32[4, 6]"), tmp_path, "tp-shard")
    assert "held in parts: x" in str(compiled.report)
    assert not compiled.report.diagnostics
    compiled.check()


@pytest.mark.parametrize(
    "op",
    [
        "onnx.Concat %a, %a {axis = 1} : f32[6, 12]",
        "onnx.Concat %a, %b {axis = 1} : f32[6, 12]",
        "onnx.MatMul %a, %a : f32[6, 6]",
    ],
)
def test_annotations_that_agree_are_no_contradiction(tmp_path, op):
    body = f"%a = onnx.Relu %x : f32[6, 6]\n%b = onnx.Neg %x : f32[6, 6]\n%y = {op}\nonnx.return %y"
    compile_model(graph(body, "%x: f32[6, 6]"), tmp_path, "tp-shard{divide=a:1,b:1}").check()


@pytest.mark.parametrize("kind", ["Identity", "Relu"])
def test_an_annotated_weight_leaves_the_input_whole(tmp_path, kind):
    body = f"""%w = onnx.Constant random(1) : f32[8, 16]
      %rows = collective.shard %w {{over = "tp", axis = 0}} : f32[8, 16]
      %a = onnx.{kind} %x : f32[B, 8]
      %y = onnx.MatMul %a, %rows : f32[B, 16]
      onnx.return %y"""
    compiled = compile_model(graph(body, "%x: f32[B, 8]"), tmp_path, "tp-shard")
    assert not compiled.plan["split"]
    assert "(50% of" in str(compiled.report)
    compiled.check()


def test_a_weight_that_is_scaled_by_its_own_amax_is_divided(tmp_path):
    def rounded(n, shape):
        return f"""%w{n} = onnx.Constant random({n}) : f16{shape}
          %f{n} = onnx.Cast %w{n} {{to = f32}} : f32{shape}
          %a{n} = onnx.Abs %f{n} : f32{shape}
          %m{n} = onnx.ReduceMax %a{n} {{keepdims = 0}} : f32[]
          %s{n} = quant.scale %m{n} {{to = f8e4m3fn}} : f32[]
          %q{n} = quant.quantize %f{n}, %s{n} {{to = f8e4m3fn}} : f8e4m3fn{shape}
          %d{n} = quant.dequantize %q{n}, %s{n} : f32{shape}
          %h{n} = onnx.Cast %d{n} {{to = f16}} : f16{shape}"""

    body = f"""{rounded(1, [64, 128])}
      {rounded(2, [128, 64])}
      %u = onnx.MatMul %x, %h1 : f16[B, 128]
      %r = onnx.Relu %u : f16[B, 128]
      %y = onnx.MatMul %r, %h2 : f16[B, 64]
      onnx.return %y"""
    compiled = compile_model(graph(body, "%x: f16[B, 64]"), tmp_path, "tp-shard")
    assert "(50% of" in str(compiled.report)
    compiled.check(tolerance=2e-3)


@pytest.mark.parametrize(
    "pipeline", ["cp-shard", "cp-shard{strategy=ulysses}", "tp-shard,cp-shard"]
)
@pytest.mark.parametrize("has_past", [False, True])
def test_attention_with_packed_heads_loads_after_cp_shard(tmp_path, pipeline, has_past):
    inputs, cache = "%x: f32[B, S, 16]", "f32[B, 4, P + S, 4]"
    results, past, types = "%a", "", ""
    if has_past:
        inputs += ", %pk: f32[B, 4, P, 4], %pv: f32[B, 4, P, 4]"
        results, past, types = "%a, %nk, %nv", ", none, %pk, %pv", f", {cache}, {cache}"
    body = "".join(
        f"%w{name} = onnx.Constant random({seed}) : f32[16, 16]\n"
        f"%{name} = onnx.MatMul %x, %w{name} : f32[B, S, 16]\n"
        for seed, name in enumerate("qkv")
    )
    body += f"""{results} = onnx.Attention %q, %k, %v{past}
        {{q_num_heads = 4, kv_num_heads = 4}} : f32[B, S, 16]{types}
      %wo = onnx.Constant random(4) : f32[16, 16]
      %y = onnx.MatMul %a, %wo : f32[B, S, 16]
      onnx.return {results.replace("%a", "%y")}"""
    compile_model(graph(body, inputs), tmp_path, pipeline).check(B=2, S=7, P=3)


UNRANKED = """%s = onnx.MatMul %q, %k : f32[*]
  %p = onnx.Softmax %s : f32[?, ?]
  %y = onnx.MatMul %p, %v : f32[*]
  onnx.return %y"""


def test_types_that_the_text_leaves_out_are_inferred(tmp_path):
    text = graph(UNRANKED, "%q: f32[S, 8], %k: f32[8, S], %v: f32[S, 8]")
    compiled = compile_model(text, tmp_path, "cp-shard")
    assert "1 attention" in str(compiled.report)
    assert "*]" not in compiled.model.text()
    compiled.check(S=5)


@pytest.fixture(params=["onnx", "mlir"])
def unranked(request, tmp_path):
    if request.param == "mlir":
        (tmp_path / "m.mlir").write_text(graph(UNRANKED, "%q: f32[*], %k: f32[*], %v: f32[*]"))
        return tmp_path / "m.mlir"
    nodes = "{ s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }"
    return saved(onnx_model(f"(float[] q, float[] k, float[] v) => (float[] y) {nodes}"), tmp_path)


def test_missing_input_shapes_are_named_and_can_be_given(unranked, tmp_path):
    hints = {
        "parallelism": "CP",
        "attention_layers": [{"q": "q", "gather_kv": True, "gather_q": False}],
        "dist_collectives": {"nb_rank": 2},
        "inputs": [{"name": "q", "seq_len_idx": 0, "rank": 2}],
        "outputs": [],
    }
    (tmp_path / "h.json").write_text(json.dumps(hints))
    for how in (f"--hints={tmp_path / 'h.json'}", "--pass=cp-shard"):
        assert "gives no shape for q, k, v" in opt_tool(unranked, how).err
        shapes = "--input-shapes=q:[S,8],k:[8, S] v:[S,8]"
        status, _, err = opt_tool(unranked, how, shapes, "--verify")
        assert (status, "all_gather" in err) == (0, True), err


def test_input_shapes_are_checked(unranked, tmp_path):
    assert "%q: f32[S, 8]" in load(unranked, input_shapes={"q": ["S", 8]}).text()
    for shapes, message in (("z:[1]", "no tensor input"), ("q:[-1]", "no size"), ("q", "as in")):
        assert message in opt_tool(unranked, f"--input-shapes={shapes}").err
    assert "only fill in" in opt_tool("--input-shapes=x:[B]", stdin=graph()).err
