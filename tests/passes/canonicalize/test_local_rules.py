"""Each simplification gives the same bits, and look-alikes that would not are left alone."""

import numpy as np
import pytest
from meshwright.base.dims import symbol
from meshwright.base.dtypes import DType
from meshwright.ir.types import tensor
from support import compile_model
from support.blocks import Net
from support.ir import kinds
from support.onnx_models import onnx_model

S = symbol("S")
FAR = 2**63 - 1


def shaped(g, kind, x, shape):
    return g.create(kind, [x], results=[tensor(DType.F32, shape)]).results[0]


def via(g, *dtypes):
    x = g.x
    for dtype in dtypes:
        x = g.op("Cast", x, to=dtype)
    return x


def as_int(g):
    return g.cast(g.op("Mul", g.x, g.number(9)), DType.I32)


INT = {"Mul": 1, "Cast": 1}
CASES = {
    "same reshape": (lambda g: shaped(g, "Reshape", g.x, [S, 1, 4]), {}),
    "same expand": (lambda g: shaped(g, "Expand", g.x, [S, 1, 4]), {}),
    "tile once": (lambda g: g.op("Tile", g.x, [1, 1, 1]), {}),
    "whole slice": (lambda g: g.op("Slice", g.x, [0], [FAR], [0]), {}),
    "reversal": (lambda g: g.op("Slice", g.x, [-1], [-FAR], [2], [-1]), {"Slice": 1}),
    "empty pad": (lambda g: g.op("Pad", g.x, [0] * 6), {}),
    "shifting pad": (lambda g: g.op("Pad", g.x, [0, 0, 1, 0, 0, -1]), {"Pad": 1}),
    "identity transpose": (lambda g: g.op("Transpose", g.x, perm=[0, 1, 2]), {}),
    "default transposes": (lambda g: g.op("Transpose", g.op("Transpose", g.x)), {}),
    "transposes": (lambda g: g.transpose(g.transpose(g.x, [1, 2, 0]), [0, 2, 1]), {"Transpose": 1}),
    "single concat": (lambda g: g.op("Concat", g.x, axis=0), {}),
    "empty operand": (lambda g: g.concat([g.slice(g.x, 2, 0, 0), g.x], -1), {}),
    "single split": (lambda g: g.split(g.x, 2, [4])[0], {}),
    "dropout": (lambda g: g.op("Dropout", g.x, g.number(0.5), g.constant(False)), {}),
    "times one": (lambda g: g.op("Div", g.op("Mul", g.number([1] * 4), g.x), g.number(1)), {}),
    "one over": (lambda g: g.op("Div", g.number(1), g.x), {"Div": 1}),
    "ones that broadcast": (lambda g: g.op("Mul", g.x, g.number([[1], [1]])), {"Mul": 1}),
    "float plus zero": (lambda g: g.op("Add", g.x, g.number(0)), {"Add": 1}),
    "integer plus zero": (lambda g: g.op("Add", as_int(g), g.constant(0, DType.I32)), INT),
    "constant choice": (lambda g: g.op("Where", g.constant(False), g.number(3), g.x), {}),
    "negations": (lambda g: g.op("Neg", g.op("Neg", g.x)), {}),
    "squeezes": (lambda g: g.op("Unsqueeze", g.op("Squeeze", g.x, [1]), [1]), {}),
    "moved one": (
        lambda g: g.op("Unsqueeze", g.op("Squeeze", g.x, [1]), [2]),
        {"Squeeze": 1, "Unsqueeze": 1},
    ),
    "reshapes": (lambda g: g.reshape(g.op("Flatten", g.x), [2 * S, 2]), {"Reshape": 1}),
    "expands": (lambda g: g.expand(g.expand(g.x, [S, 3, 4]), [2, S, 3, 4]), {"Expand": 1}),
    "wider and back": (lambda g: via(g, DType.F64, DType.F32), {}),
    "narrower and back": (lambda g: via(g, DType.F16, DType.F32), {"Cast": 2}),
    "integer and back": (lambda g: via(g, DType.I64, DType.F32), {"Cast": 2}),
    "twins": (lambda g: g.op("Sub", g.op("Exp", g.x), g.op("Exp", g.x)), {"Exp": 1, "Sub": 1}),
    "weight transposed": (
        lambda g: g.op("MatMul", g.x, g.transpose(g.weight(300, 4), [1, 0])),
        {"MatMul": 1},
    ),
    "weight reshaped": (
        lambda g: g.op("MatMul", g.x, g.reshape(g.weight(2, 600), [4, 300])),
        {"MatMul": 1},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_simplification(tmp_path, case):
    build, left = CASES[case]
    g = Net(x=["S", 1, 4])
    compiled = compile_model(g.text(build(g)), tmp_path, "canonicalize")
    assert kinds(compiled.model) == left
    compiled.check(tolerance=0, S=3)


def test_a_tied_table_is_stored_once(tmp_path):
    nodes = "e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t)"
    model = onnx_model(f"(int64[S] ids) => (float[S, 96] y) {{ {nodes} }}", table=(96, 16))
    compiled = compile_model(model, tmp_path, "canonicalize")
    assert [list(w.dims) for w in compiled.ranks[0].graph.initializer] == [[96, 16]]
    compiled.check()


def test_a_constant_concat_that_feeds_two_reshapes(tmp_path):
    g = Net(x=[6], z=[3, 2])
    shape = g.concat([g.dims([2]), g.dims([3])], 0)
    reshaped = [
        g.create("Reshape", [v, shape], results=[tensor(DType.F32, [2, 3])]) for v in (g.x, g.z)
    ]
    compiled = compile_model(g.text(*(op.results[0] for op in reshaped)), tmp_path, "canonicalize")
    assert kinds(compiled.model) == {"Reshape": 2}
    feeds = {"x": np.arange(6, dtype=np.float32), "z": np.ones((3, 2), np.float32)}
    assert compiled.check(feeds)["y0"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_size_that_only_a_removable_op_names_is_kept(tmp_path):
    text = """onnx.graph @main(%x: f32[?], %one: f32[1]) {
      %named = onnx.Identity %x : f32[N]
      %y = onnx.Expand %one : f32[N]
      onnx.return %y
    }"""
    feeds = {"x": np.zeros(3, np.float32), "one": np.ones(1, np.float32)}
    assert compile_model(text, tmp_path, "canonicalize").run(feeds)["y"].tolist() == [1, 1, 1]
