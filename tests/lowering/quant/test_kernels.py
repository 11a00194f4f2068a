"""Integer weights reach onnxruntime's kernels, and give the products that numpy does."""

import numpy as np
import pytest
from meshwright.api import Runner
from meshwright.base import quant_reference
from meshwright.base.dtypes import DType
from meshwright.base.weights import Random
from support import opt_tool
from support.compiling import assert_close, compile_model, run
from support.onnx_models import onnx_model

ROWS, LENGTH = 12, 192
X = np.random.default_rng(0).standard_normal((3, LENGTH)).astype(np.float32)
IDS = np.array([[3, -1], [0, 7]])


def tied_table(element, block, has_zero, dtype=DType.F32, scale_type=DType.F32):
    """A table that is looked up and multiplied by, and its values."""
    shape = (ROWS, -(-LENGTH // block)) if block else (ROWS,)
    weights = [Random(element, (ROWS, LENGTH), 1), Random(scale_type, shape, 2)]
    weights += [Random(element, shape, 3)] * has_zero
    constants = (
        f"%c{i} = onnx.Constant random({w.seed}) : {w.dtype}{list(w.dims)}"
        for i, w in enumerate(weights)
    )
    grouping = {"axis": 1, "block": block} if block else {"axis": 0}
    attributes = ", ".join(f"{name} = {value}" for name, value in grouping.items())
    operands = ", ".join(f"%c{i}" for i in range(len(weights)))
    text = f"""onnx.graph @main(%x: {dtype}[M, {LENGTH}], %ids: i64[B, S]) {{
      {" ".join(constants)}
      %w = quant.dequantize {operands} {{to = {dtype}, {attributes}}} : {dtype}[{ROWS}, {LENGTH}]
      %t = onnx.Transpose %w {{perm = [1, 0]}} : {dtype}[{LENGTH}, {ROWS}]
      %y = onnx.MatMul %x, %t : {dtype}[M, {ROWS}]
      %z = onnx.Gemm %x, %w {{transB = 1}} : {dtype}[M, {ROWS}]
      %rows = onnx.Gather %w, %ids : {dtype}[B, S, {LENGTH}]
      onnx.return %y, %z, %rows
    }}"""
    return text, quant_reference.dequantize(*(w.array() for w in weights), **grouping)


def assert_results(compiled, table, dtype=DType.F32, tolerance=1e-5):
    x = X.astype(dtype.numpy)
    product = (x.astype(np.float32) @ table.T).astype(dtype.numpy)
    expected = {"y": product, "z": product, "rows": table[IDS].astype(dtype.numpy)}
    for optimize in (False, None):
        with Runner(compiled.path, optimize=optimize, use_mpi=False) as runner:
            assert_close(runner.run({"x": x, "ids": IDS}), expected, tolerance)


@pytest.mark.parametrize("element", [DType.I4, DType.U4, DType.I8, DType.U8])
@pytest.mark.parametrize("block", [None, 32, 48, 128])
@pytest.mark.parametrize("has_zero", [False, True])
def test_a_tied_table_goes_through_kernels_and_is_stored_once(tmp_path, element, block, has_zero):
    text, table = tied_table(element, block, has_zero)
    compiled = compile_model(text, tmp_path)
    assert_results(compiled, table)
    assert compiled.count("DequantizeLinear") == 0
    codes = [t for t in compiled.ranks[0].graph.initializer if t.dims[2:] and t.dims[2] > 1]
    assert len(codes) == element.bits // 4


@pytest.mark.parametrize(
    ("dtype", "scale_type", "tolerance"),
    [(DType.F32, DType.F16, 1e-5), (DType.F16, DType.F16, 2e-3), (DType.BF16, DType.F16, 1e-2)],
)
def test_scales_and_activations_of_other_types(tmp_path, dtype, scale_type, tolerance):
    text, table = tied_table(DType.U4, 32, True, dtype, scale_type)
    assert_results(compile_model(text, tmp_path), table, dtype, tolerance)


@pytest.mark.parametrize("element", [DType.I4, DType.U8])
@pytest.mark.parametrize("block", [None, 32])
def test_int8_kernels_round_only_a_little(tmp_path, element, block):
    text, table = tied_table(element, block, element is DType.U8, scale_type=DType.F16)
    compiled = compile_model(text, tmp_path, "int8-kernels")
    assert compiled.count("MatMulNBits") == 2
    assert_results(compiled, table, tolerance=2e-2)


def test_onnxruntimes_own_fusion_does_not_round_activations(tmp_path):
    text = f"""onnx.graph @main(%x: f32[M, {LENGTH}]) {{
      %q = onnx.Constant random(1) : i4[{LENGTH}, 8]
      %s = onnx.Constant random(2) : f32[6, 8]
      %w = quant.dequantize %q, %s {{axis = 0, block = 32}} : f32[{LENGTH}, 8]
      %y = onnx.MatMul %x, %w : f32[M, 8]
      onnx.return %y
    }}"""
    flags = ["--disable-rule=fuse_matmul_nbits", "-o", path := tmp_path / "m.onnx"]
    assert opt_tool("-", *flags, stdin=text).status == 0
    with Runner(path, use_mpi=False) as runner:
        assert_close(runner.run({"x": X}), run(path, {"x": X}))


@pytest.mark.parametrize("activations", ["dynamic", "per-token"])
def test_int8_activations_and_weights_are_multiplied_as_integers(tmp_path, activations):
    text = f"""onnx.graph @main(%x: f32[M, {LENGTH}]) {{
      %w = onnx.Constant random(1) : f32[{LENGTH}, 8]
      %y = onnx.MatMul %x, %w : f32[M, 8]
      onnx.return %y
    }}"""
    pipeline = f"quantize{{format=int8 activations={activations}}}"
    compiled = compile_model(text, tmp_path, pipeline)
    assert compiled.count("MatMulInteger") == 1
    in_floats = compile_model(text, tmp_path, pipeline, target="tensorrt")
    assert_close(compiled.run({"x": X}), in_floats.run({"x": X}))


@pytest.mark.parametrize("budget", ["80KiB", "1MiB"])
def test_int8_kernels_under_a_memory_budget(tmp_path, budget):
    """The kernel would give zeros if its codes were constants and its scales were not."""
    layers = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(12))
    weights = {f"w{i}": (96, 96) for i in range(12)}
    model = onnx_model(f"(float[2, 96] x0) => (float[2, 96] x12) {{ {layers} }}", **weights)
    pipeline = f"quantize{{format=int8}},int8-kernels,stream-memory{{budget={budget}}}"
    compile_model(model, tmp_path, pipeline).check(tolerance=0.1)
