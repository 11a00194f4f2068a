"""The views that unpack a checkpoint's words give the same elements in any box."""

import numpy as np
import pytest
from meshwright.base.dtypes import DType
from meshwright.base.weights import Dense, box_index, boxes
from meshwright.base.weights.packing import Bytes, Offset, UnpackFields
from meshwright.base.weights.views import Reciprocal, Repeat

NUMBERS = np.random.default_rng(0).integers(0, 8, (3, 32))
STREAMS = [
    sum(int(n) << 3 * i for i, n in enumerate(row)).to_bytes(12, "little") for row in NUMBERS
]
WORDS = Dense(DType.I32, (3, 3), b"".join(STREAMS))
FIELDS = UnpackFields(Bytes(WORDS), DType.U4, 31, 3)


@pytest.mark.parametrize(
    ("weight", "expected"),
    [
        (Bytes(WORDS), [list(stream) for stream in STREAMS]),
        (FIELDS, NUMBERS[:, :31]),
        (Offset(FIELDS, 1, 3), (NUMBERS[:, :31] + 1) % 8),
        (Offset(Dense.of([-1, 2**31 - 1], DType.I32), 2, 32), [1, 1 - 2**31]),
        (Repeat(Dense.of(NUMBERS), 1, 3, 94), NUMBERS.repeat(3, 1)[:, :94]),
        (Reciprocal(Dense.of([2, 0], DType.F32)), [0.5, np.inf]),
    ],
)
@pytest.mark.parametrize("limit", [1, 5, 1000])
def test_any_box(weight, expected, limit):
    for box in boxes(weight.static_shape, limit):
        assert weight.read(box).tolist() == np.array(expected)[box_index(box)].tolist()
