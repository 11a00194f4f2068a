"""The shared cost analysis, against counts made by hand."""

from meshwright.api import parse
from meshwright.ir.graph import graphs
from meshwright.passes.analysis.cost import Cost, Costs
from meshwright.passes.analysis.graph_facts import GraphFacts
from meshwright.passes.analysis.sizes import Sizes


def cost(body, ports="%x: f32[B, 8]", mesh=""):
    [graph] = graphs(
        parse(f"onnx.graph @main({ports}) {mesh} {{\n{body}\nonnx.return %y\n}}").module
    )
    return Costs(GraphFacts(graph), Sizes({"B": 3, "S": 5})).of(graph.ops)


def test_a_weight_that_two_ops_read_is_stored_once():
    body = """
        %w = onnx.Constant random(1) : f32[8, 16]
        %h = onnx.MatMul %x, %w : f32[B, 16]
        %t = onnx.Transpose %w {perm = [1, 0]} : f32[16, 8]
        %y = onnx.MatMul %h, %t : f32[B, 8]"""
    assert cost(body) == Cost(stored=8 * 16 * 4, work=2 * 3 * 8 * 16)


def test_picked_experts_are_all_stored_but_only_those_picked_work():
    body = """
        %w = onnx.Constant random(1) : f32[10, 8, 16]
        %picked = onnx.Gather %w, %i : f32[B, 8, 16]
        %y = onnx.MatMul %x, %picked : f32[B, 1, 16]"""
    assert cost(body, "%x: f32[B, 1, 8], %i: i64[B]") == Cost(10 * 8 * 16 * 4, 3 * 8 * 16)


def test_a_convolution_works_for_each_weight_at_each_position():
    body = """
        %w = onnx.Constant random(1) : f32[6, 4, 3]
        %y = onnx.Conv %x, %w : f32[B, 6, 8]"""
    assert cost(body, "%x: f32[B, 4, 10]").work == 3 * 8 * (6 * 4 * 3)


def test_a_transposed_convolution_works_at_each_position_of_its_input():
    body = """
        %w = onnx.Constant random(1) : f32[4, 6, 3]
        %y = onnx.ConvTranspose %x, %w {strides = [2]} : f32[B, 6, 21]"""
    assert cost(body, "%x: f32[B, 4, 10]").work == 3 * 10 * (4 * 6 * 3)


def test_a_recurrence_works_at_each_step():
    body = """
        %w = onnx.Constant random(1) : f32[1, 24, 8]
        %r = onnx.Constant random(2) : f32[1, 24, 6]
        %y = onnx.LSTM %x, %w, %r {hidden_size = 6} : f32[S, 1, B, 6]"""
    assert cost(body, "%x: f32[S, B, 8]").work == 5 * 3 * 24 * (8 + 6)


def test_attention_works_for_each_key():
    body = "%y = onnx.Attention %q, %k, %k : f32[B, 2, S, 4]"
    assert cost(body, "%q: f32[B, 2, S, 4], %k: f32[B, 2, 7, 4]").work == 2 * (3 * 2 * 5 * 4) * 7


def test_an_all_reduce_sends_twice_what_a_gather_does():
    mesh = "attributes {mesh = {tp = 4}}"
    reduced = cost('%y = collective.all_reduce %x {over = "tp"} : f32[B, 8]', mesh=mesh)
    gather = '%y = collective.all_gather %x {over = "tp", axis = 1} : f32[B, 8]'
    gathered = cost(gather, "%x: f32[B, 2]", mesh)
    assert (gathered.traffic, gathered.calls) == (3 * 8 * 4 * 3 / 4, 1)
    assert (reduced.traffic, reduced.calls) == (2 * gathered.traffic, 1)
