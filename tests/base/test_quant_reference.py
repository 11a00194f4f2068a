"""The numpy references, bit for bit against ml_dtypes, ONNX's reference and onnxruntime."""

import numpy as np
import pytest
from meshwright.base import quant_reference as reference
from meshwright.base.dtypes import DType
from meshwright.base.quant_formats import LIMITS
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support.compiling import run
from support.onnx_models import onnx_model, saved

FP8, FP4, E8M0 = DType.F8E4M3FN, DType.F4E2M1, DType.F8E8M0
ONE = np.float32(1)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def numbers(array):
    return np.asarray(array).astype(np.float32).tolist()


def by_onnx(kind, *operands, **attributes):
    names = [f"x{i}" for i in range(len(operands))]
    node = helper.make_node(kind, names, ["y"], **attributes)
    return ReferenceEvaluator(node).run(None, dict(zip(names, operands, strict=True)))[0]


@pytest.mark.parametrize("to", [DType.I8, DType.U8, DType.I4, DType.U4, FP8, DType.F8E5M2, FP4])
@pytest.mark.parametrize(
    ("shape", "axis", "block"),
    [((), None, None), ((6,), 0, None), ((6, 3), 1, 16), ((6, 2), -1, 32), ((2, 40), 0, 4)],
)
def test_quantize_and_dequantize_match_onnx(to, shape, axis, block):
    x = noise(6, 40) * LIMITS[to][1]
    scale = np.asarray(np.abs(noise(*shape, seed=1)) + 0.1, np.float32)
    zero = np.full(shape, 3 if to.is_integer else 0, to.numpy)
    theirs = {"axis": 1 if axis is None else axis % 2, "block_size": block or 0}
    q = reference.quantize(x, scale, zero, to=to, axis=axis, block=block)
    expected = by_onnx("QuantizeLinear", x, scale, zero, **theirs)
    assert q.dtype == expected.dtype
    assert numbers(q) == numbers(expected)
    back = reference.dequantize(q, scale, zero, axis=axis, block=block)
    assert back.tobytes() == by_onnx("DequantizeLinear", q, scale, zero, **theirs).tobytes()


@pytest.mark.parametrize("to", [FP8, DType.F8E5M2, FP4])
def test_every_value_and_every_tie_rounds_as_in_ml_dtypes(to):
    values = np.arange(1 << to.bits, dtype=np.uint8).view(to.numpy).astype(np.float32)
    grid = np.unique(values[np.isfinite(values)])
    ties = (grid[1:] + grid[:-1]) / 2
    x = np.concatenate([grid, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
    assert reference.quantize(x, ONE, to=to).tobytes() == x.astype(to.numpy).tobytes()


def test_ties_go_to_even_and_overflow_saturates():
    x = np.float32([0.5, 1.5, 2.5, -2.5, 5, 1e9, -np.inf])
    assert numbers(reference.quantize(x, ONE, to=DType.I4)) == [0, 2, 2, -2, 5, 7, -8]
    assert numbers(reference.quantize(x, ONE, to=FP4)) == [0.5, 1.5, 2, -2, 4, 6, -6]
    assert numbers(reference.quantize(x, ONE, to=FP8))[-2:] == [448, -448]
    assert np.isnan(reference.quantize(x, ONE, to=FP8, saturate=False)[-1])


@pytest.mark.parametrize("x", [noise(50), np.abs(noise(50)), -np.abs(noise(50)), 0 * noise(50)])
def test_a_range_is_onnxruntimes(x, tmp_path):
    graph = (
        "(float[50] x) => (uint8[50] q, float s, uint8 z) { q, s, z = DynamicQuantizeLinear(x) }"
    )
    expected = run(saved(onnx_model(graph), tmp_path), {"x": x})
    scale = reference.range_scale(x.max(), x.min(), DType.U8)
    zero = reference.zero_point(x.max(), x.min(), DType.U8)
    assert (scale, zero) == (expected["s"], expected["z"])
    assert numbers(reference.quantize(x, scale, zero, to=DType.U8)) == numbers(expected["q"])


def test_mx_scales_round_up_to_a_power_of_two():
    amax = np.float32([448, np.nextafter(np.float32(448), np.inf), 224, 1, 0])
    scales = reference.symmetric_scale(amax, FP8, E8M0)
    assert scales.view(np.uint8).tolist() == [127, 128, 126, 119, 0]
    amax = np.exp(noise(500) * 10)
    expected = by_onnx("Cast", amax / np.float32(448), to=int(E8M0), round_mode="up")
    assert reference.symmetric_scale(amax, FP8, E8M0).tobytes() == expected.tobytes()


def test_nvfp4_divides_by_the_rounded_block_scale():
    x = noise(4, 32)
    x[0, :16] = 0
    upper = reference.tensor_scale(np.abs(x).max(), FP4)
    assert upper == np.abs(x).max() / np.float32(6 * 448)
    q, scales = reference.quantize_blocks(x, upper, to=FP4, axis=1, block=16, scale_type=FP8)
    expected = (np.abs(x).reshape(4, 2, 16).max(-1) / (6 * upper)).astype(FP8.numpy)
    expected[0, 0] = 1
    assert scales.tobytes() == expected.tobytes()
    steps = np.repeat(expected.astype(np.float32) * upper, 16, 1)
    assert q.tobytes() == np.clip(x / steps, -6, 6).astype(FP4.numpy).tobytes()


def test_a_scale_is_never_zero():
    assert reference.symmetric_scale(np.float32(0), DType.I8) == 1
    assert reference.symmetric_scale(np.float32(1e-7), FP8, DType.F16) == 2.0**-24
