"""Masks built from positions, against their definition."""

import numpy as np
import pytest
from meshwright.api import parse
from meshwright.dialects.tensor.masks import position_tests
from meshwright.ir.builder import Builder
from meshwright.ir.graph import graphs
from support import run

TEXT = 'onnx.graph @main(%all: bool[3, 7]) { onnx.return %all as "y" }'


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize(
    ("causal", "left", "right", "is_open", "lowest", "highest"),
    [
        (True, -1, 2, False, -9, 0),
        (False, 2, 1, False, -2, 1),
        (False, 0, -1, False, 0, 9),
        (True, 2, -1, True, -1, 0),
    ],
)
def test_a_query_sees_its_window(relative, causal, left, right, is_open, lowest, highest, tmp_path):
    model = parse(TEXT)
    end = graphs(model.module)[0].terminator
    b, [mask] = Builder(end), end.operands
    keys, queries = b.range(0, 7), b.reshape(b.range(2, 5), [3, 1])
    positions = (b.op("Sub", keys, queries), 0) if relative else (keys, queries)
    for test in position_tests(b, *positions, causal, left, right, left_is_open=is_open):
        mask = b.op("And", mask, test)
    end.set_inputs([mask])
    [seen] = run(model.save(tmp_path / "m.onnx"), {"all": np.ones((3, 7), bool)}).values()
    ahead = np.arange(7) - np.arange(2, 5)[:, None]
    np.testing.assert_array_equal(seen, (lowest <= ahead) & (ahead <= highest))
