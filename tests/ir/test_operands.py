"""Operands by name, and the walk back from a value through first operands."""

import pytest
from meshwright.api import parse
from meshwright.ir.graph import graphs
from meshwright.ir.query import origin_of, path_to

TEXT = """
onnx.graph @main(%x: f32[2, 4, 8], %bias: f32[24], %w: f32[8, 24]) {
  %wide = onnx.Cast %w {to = f64} : f64[8, 24]
  %turned = onnx.Transpose %wide : f64[24, 8]
  %g = onnx.Gemm %turned, %wide : f64[24, 24]
  %y = onnx.custom "com.microsoft::Attention" %x, %w, %bias {num_heads = 2} : f32[2, 4, 8]
  onnx.return %g, %y
}
"""


@pytest.fixture
def graph():
    return graphs(parse(TEXT).module)[0]


def test_a_standard_op_names_its_operands_as_its_schema_does(graph):
    cast, _, gemm, *_ = graph.ops
    assert (gemm.input("B"), gemm.input("C")) == (cast.results[0], None)
    with pytest.raises(ValueError, match="bias"):
        gemm.input("bias")


def test_a_contrib_op_names_its_operands_by_a_trait(graph):
    attention = graph.ops[3]
    assert (attention.input("bias"), attention.input("past")) == (graph.block.args[1], None)


def test_a_path_ends_at_the_first_op_of_another_kind(graph):
    cast, transpose, *_ = graph.ops
    [turned] = transpose.results
    assert path_to(turned, "Cast", "Transpose") == [cast, transpose]
    assert origin_of(turned, "Cast", "Transpose") is graph.block.args[2]
    assert origin_of(turned, "Transpose") is cast.results[0]
    assert origin_of(turned, "Cast") is turned
