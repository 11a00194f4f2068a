"""Large tensors stay in their files, however they are stored."""

import numpy as np
import onnx
import pytest
from meshwright.api import load, parse
from meshwright.base.dtypes import DType
from meshwright.base.weights import Dense, File, Random
from meshwright.base.weights.varints import Varints
from meshwright.frontend.onnx import import_onnx
from meshwright.ir.graph import graphs, walk
from onnx import helper, numpy_helper
from support.onnx_models import imported, onnx_model, saved

FIXED_WIDTH = (DType.F32, DType.F64)
VARINTS = "F16 BF16 I8 U8 I16 I32 I64 U32 U64 BOOL I4 U4 U2 F4E2M1 F8E4M3FN F6E2M3".split()  # noqa: SIM905


def holding(tensor):
    model = onnx_model("() => (w) { }")
    model.graph.output[0].type.Clear()
    model.graph.initializer.append(tensor)
    return model


def weights(graph):
    return [op.weight for op in walk(graph.block) if op.kind == "Constant"]


@pytest.mark.parametrize("dtype", [*FIXED_WIDTH, *(DType[name] for name in VARINTS)], ids=str)
@pytest.mark.parametrize("shape", [(3, 5), (301, 7, 51)])
@pytest.mark.parametrize("raw", [True, False])
def test_inline_data_is_read_in_place(tmp_path, dtype, shape, raw):
    array = Random(dtype, shape, 1).array()
    tensor = numpy_helper.from_array(array, "w")
    if not raw:
        tensor = helper.make_tensor("w", dtype, shape, array)
    [weight] = weights(imported(holding(tensor), tmp_path))
    lazy = File if raw or dtype in FIXED_WIDTH else Varints
    assert type(weight) is (Dense if len(shape) == 2 else lazy)
    assert weight.array().tobytes() == array.tobytes()
    box = tuple((size // 2, size - 1) for size in shape)
    assert weight.read(box).tobytes() == array[tuple(slice(*span) for span in box)].tobytes()


def test_varints_survive_the_text_form(tmp_path):
    array = np.arange(-300_000, 300_000).reshape(600, 1000) ** 3
    path = saved(holding(helper.make_tensor("w", DType.I64, array.shape, array)), tmp_path)
    text = load(path).text()
    assert len(text) < 1000
    written = onnx.load(parse(text, weights_dirs=[tmp_path]).save(tmp_path / "out.onnx"))
    np.testing.assert_array_equal(numpy_helper.to_array(written.graph.initializer[0]), array)


def test_constant_nodes_in_subgraphs_and_functions_are_not_loaded(tmp_path):
    model = onnx_model(
        """(bool flag) => (float[1000] y) {
          y = If(flag) <then_branch = a () => (float[1000] r) { r = Constant<value=float[1]{0}>() },
            else_branch = b () => (float[1000] r) { r = local.Table() }> }
        <domain: "local", opset_import: ["": 21]>
        Table () => (r) { r = Constant<value=float[1]{0}>() }"""
    )
    arrays = np.arange(2000, dtype=np.float32).reshape(2, 1000)
    holders = (model.graph.node[0].attribute[0].g, model.functions[0])
    for holder, array in zip(holders, arrays, strict=True):
        holder.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(array))
    found = weights(imported(model, tmp_path))
    assert [type(weight) for weight in found] == [File, File]
    np.testing.assert_array_equal([weight.array() for weight in found], arrays)


def test_small_external_tensors_are_read_so_that_they_fold(tmp_path):
    text = "(float[B, 600] x) => (float[B, 2, 300] y) { m = Mul(x, w) y = Reshape(m, target) }"
    model = onnx_model(text, w=(600,), target=np.array([0, 2, -1]))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    [graph] = graphs(import_onnx(tmp_path / "m.onnx"))
    assert [type(weight) for weight in weights(graph)] == [File]


def test_a_sparse_initializer_is_expanded(tmp_path):
    model = holding(numpy_helper.from_array(np.float32([0]), "unused"))
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    indices = numpy_helper.from_array(np.array([[0, 1], [1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert weights(imported(model, tmp_path))[0].array().tolist() == [[0, 5], [7, 0]]
