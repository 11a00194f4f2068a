"""Whatever a loader does to quantized weights, the quant ops give the same floats."""

import numpy as np
import pytest
from meshwright.api import parse
from meshwright.base.dtypes import DType
from meshwright.base.weights import Random
from meshwright.base.weights.views import Cast, Concat, Reshape, Take, Transpose
from meshwright.frontend.checkpoint.quantized.dequantized import Dequantized, merged
from meshwright.frontend.checkpoint.quantized.expansion import set_weight
from meshwright.ir.graph import graphs
from support.compiling import assert_close, run


def matrix(seed, element=DType.I4, block=4, rows=6):
    scales = Random(DType.F32, (rows, 8 // (block or 8)), seed + 1)
    return Dequantized(Random(element, (6, 8), seed), DType.F32, 1, block, scales)


BY_TENSOR = [matrix(seed, DType.I8, None, 1) for seed in (1, 3)]
HALVES = Transpose(Reshape(matrix(1), (2, 3, 8)), (1, 0, 2))


@pytest.mark.parametrize(
    ("weight", "is_one_op"),
    [
        (Cast(Transpose(matrix(1), (1, 0)), DType.F16), True),
        (Take(matrix(1), 0, ((4, 6), (0, 1))), True),
        (Reshape(HALVES, (6, 8)), True),
        (Concat(tuple(BY_TENSOR), 0), True),
        (Reshape(BY_TENSOR[0], (2, 3, 8)), True),
        (Take(matrix(1), 1, ((1, 3), (5, 8))), False),
        (Transpose(Reshape(matrix(1), (16, 3)), (1, 0)), False),
        (Concat((matrix(1), matrix(3, DType.I8), Random(DType.F32, (2, 8), 5)), 0), False),
    ],
)
def test_a_view_of_quantized_weights(tmp_path, weight, is_one_op):
    assert (merged(weight) is not None) == is_one_op
    kind = f"{weight.dtype}{list(weight.shape)}"
    model = parse(f"onnx.graph @main() {{ %w = onnx.Constant random(0) : {kind} onnx.return %w }}")
    set_weight(graphs(model.module)[0].ops[0], weight)
    [found] = run(model.save(tmp_path / "m.onnx"), {}).values()
    assert_close({"w": found}, {"w": np.array(weight.array())}, 1e-6)
