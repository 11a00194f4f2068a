"""Shape operands and `onnx.dims`, regenerated from types, at every size down to zero."""

import itertools

import numpy as np
import pytest
from meshwright.api import MeshwrightError
from support import compile_model

SIZES = list(itertools.product([0, 1, 3], repeat=2))


def zeros(*shape):
    return np.zeros(shape, np.float32)


def test_dims_follow_python_arithmetic(tmp_path):
    text = """onnx.graph @main(%x: f32[A, B]) {
      %v = onnx.dims {values = [7, A*B + 2*A - 5, floordiv(A - B, 2), ceildiv(A, 2),
                                floordiv(A - 2, B + 1), min(A, B), max(A - 2, B), broadcast(A, B)]}
           : i64[8]
      %s = onnx.dims {values = [A + B]} : i32[]
      onnx.return %v, %s
    }"""
    compiled = compile_model(text, tmp_path)
    for a, b in SIZES:
        found = compiled.run({"x": zeros(a, b)})
        floors = [(a - b) // 2, -(-a // 2), (a - 2) // (b + 1)]
        choices = [min(a, b), max(a - 2, b), b if a == 1 else a]
        assert found["v"].tolist() == [7, a * b + 2 * a - 5, *floors, *choices]
        assert (found["s"].dtype, found["s"].tolist()) == (np.int32, a + b)
    assert compiled.count("Shape") == 2


@pytest.mark.parametrize(
    ("dims", "shape", "reads_shapes"),
    [
        ("A, B, 2, 3", lambda a, b: (a, b, 2, 3), False),
        ("A*B, 6", lambda a, b: (a * b, 6), False),
        ("3, A*B, 2", lambda a, b: (3, a * b, 2), False),
        ("B, A, 6", lambda a, b: (b, a, 6), True),
        ("A, 6*B", lambda a, b: (a, 6 * b), True),
    ],
)
def test_reshape_suits_empty_tensors(tmp_path, dims, shape, reads_shapes):
    text = f"""onnx.graph @main(%x: f32[A, B, 6]) {{
      %y = onnx.Reshape %x : f32[{dims}]
      onnx.return %y
    }}"""
    compiled = compile_model(text, tmp_path)
    for a, b in SIZES:
        assert compiled.run({"x": zeros(a, b, 6)})["y"].shape == shape(a, b)
    assert bool(compiled.count("Shape")) == reads_shapes


def test_a_static_zero_is_not_read_as_copy(tmp_path):
    text = "onnx.graph @main(%x: f32[3, 0]) {\n%y = onnx.Reshape %x : f32[0, 5]\nonnx.return %y }"
    assert compile_model(text, tmp_path).run({"x": zeros(3, 0)})["y"].shape == (0, 5)


def test_expand_fill_and_split_with_a_symbol_known_only_from_a_sum(tmp_path):
    text = """onnx.graph @main(%new: f32[S, 1], %all: f32[2*P + S]) {
      %wide = onnx.Expand %new : f32[2, S, P]
      %fill = onnx.ConstantOfShape {value = dense(i32, [1], [4])} : i32[P + 1, S]
      %a, %b = onnx.Split %all : f32[P + S], f32[P]
      onnx.return %wide, %fill, %a, %b
    }"""
    compiled = compile_model(text, tmp_path)
    for s, p in SIZES:
        new, whole = np.arange(s, dtype="f")[:, None], np.arange(2 * p + s, dtype="f")
        found = compiled.run({"new": new, "all": whole})
        expected = [np.broadcast_to(new, (2, s, p)), np.full((p + 1, s), 4, "i")]
        for got, want in zip(found.values(), expected + np.split(whole, [p + s]), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_sizes_inside_regions_and_from_data(tmp_path):
    text = """onnx.graph @main(%x: f32[A], %c: bool[]) {
      %found = onnx.NonZero %x : i64[1, ?0]
      %y = onnx.If %c : i64[] region then_branch() {
        %n = onnx.dims {values = [A + ?0]} : i64[]
        onnx.return %n
      } region else_branch() {
        %m = onnx.dims {values = [2*A]} : i64[]
        onnx.return %m
      }
      %after = onnx.dims {values = [2*A]} : i64[]
      onnx.return %y, %after
    }"""
    compiled, x = compile_model(text, tmp_path), np.array([0, 1, 1], "f")
    assert [*compiled.run({"x": x, "c": np.array(True)}).values()] == [5, 6]
    assert [*compiled.run({"x": x, "c": np.array(False)}).values()] == [6, 6]


def test_a_size_that_cannot_be_solved_for_is_refused(tmp_path):
    text = """onnx.graph @main(%x: f32[1], %sum: f32[M + N]) {
      %y = onnx.Expand %x : f32[N]
      onnx.return %y
    }"""
    with pytest.raises(MeshwrightError, match=r"2:7: error: Expand: needs the size N"):
        compile_model(text, tmp_path)
