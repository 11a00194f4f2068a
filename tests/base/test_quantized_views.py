"""Quantizing and packing views give the same elements whichever box is read."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from meshwright.base import quant_reference as reference
from meshwright.base.dims import per_rank
from meshwright.base.dtypes import DType
from meshwright.base.errors import MeshwrightError
from meshwright.base.weights import Dense, Random, box_index, box_shape
from meshwright.base.weights import quantized as views
from meshwright.base.weights.packing import PackRows, Recentre, UnpackRows
from meshwright.base.weights.quantized import Extreme, Quantized, Scales
from meshwright.base.weights.views import Take, View
from meshwright.ir.per_rank import for_rank


@dataclass(frozen=True)
class Watched(View):
    reads: list = field(default_factory=list, compare=False)

    def read(self, box):
        self.reads.append(int(np.prod(box_shape(box))))
        return self.source.read(box)


def symmetric(weight, to, group, scale_type=DType.F32):
    scales = Scales("symmetric", (Extreme(weight, "amax", group),), to, scale_type)
    return Quantized(weight, to, group, (scales,), ()), scales


def assert_every_box(weight, expected):
    generator = np.random.default_rng(0)
    assert weight.array().tobytes() == expected.tobytes()
    for _ in range(20):
        box = tuple(tuple(sorted(generator.integers(0, n + 1, 2).tolist())) for n in weight.shape)
        assert weight.read(box).tobytes() == expected[box_index(box)].tobytes(), box


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("to", "scale_type"), [(DType.I4, DType.F32), (DType.F8E4M3FN, DType.F8E8M0)]
)
def test_blocks_read_in_pieces_match_the_reference(axis, to, scale_type, monkeypatch):
    monkeypatch.setattr(views, "_PIECE", 37)
    weight = Random(DType.F32, (21, 45), 1)
    data, scales = symmetric(weight, to, (8, 1) if axis == 0 else (1, 8), scale_type)
    q, s = reference.quantize_blocks(
        weight.array(), to=to, axis=axis, block=8, scale_type=scale_type
    )
    assert_every_box(data, q)
    assert_every_box(scales, s)


def test_reads_are_bounded_and_the_largest_magnitude_is_found_once(monkeypatch):
    monkeypatch.setattr(views, "_PIECE", 256)
    weight = Watched(Random(DType.F32, (64, 64), 1))
    data, _ = symmetric(weight, DType.I8, (0, 0))
    part = Take(data, 0, ((per_rank("tp", [0, 32]), per_rank("tp", [32, 64])),))
    for rank in range(2):
        list(for_rank(part, {"tp": rank}).chunks(100))
    assert max(weight.reads) <= 256
    assert sum(weight.reads) == 2 * 64 * 64


def test_a_weight_with_nan_is_refused():
    data, _ = symmetric(Dense.of([[1, np.nan]], DType.F32), DType.I8, (0, 1))
    with pytest.raises(MeshwrightError, match="NaN or infinity"):
        data.array()


@pytest.mark.parametrize("element", [DType.U2, DType.U4, DType.U8])
def test_rows_pack_low_bits_first_and_unpack_again(element):
    rows = Random(element, (5, 13), 2)
    packed, per_byte = PackRows(rows, 4), 8 // element.bits
    values = np.zeros((5, packed.shape[1] * per_byte), int)
    values[:, :13] = rows.array().astype(int)
    shifted = values.reshape(5, -1, per_byte) << np.arange(per_byte) * element.bits
    assert_every_box(packed, shifted.sum(-1).astype(np.uint8))
    assert_every_box(UnpackRows(packed, element, 13), rows.array())
    centred = Recentre(rows).array().astype(int)
    assert (centred == values[:, :13] - 2 ** (element.bits - 1)).all()
