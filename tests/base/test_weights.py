"""Lazy weights give the bytes that numpy does."""

import random

import numpy as np
import pytest
from meshwright.api import MeshwrightError
from meshwright.base.dtypes import DType, pack
from meshwright.base.weights import File, Random, views
from meshwright.ir.sharding import divisors
from onnx import numpy_helper


def view(generator, weight, array):
    axis, choice = generator.randrange(array.ndim), generator.randrange(4)
    if choice == 0:
        perm = tuple(generator.sample(range(array.ndim), array.ndim))
        return views.Transpose(weight, perm), array.transpose(perm)
    if choice == 1:
        ranges = tuple(
            tuple(sorted(generator.sample(range(array.shape[axis] + 1), 2))) for _ in "ab"
        )
        rows = [i for start, stop in ranges for i in range(start, stop)]
        return views.Take(weight, axis, ranges), array.take(rows, axis)
    if choice == 2:
        return views.Concat((weight, weight), axis), np.concatenate([array, array], axis)
    rows = generator.choice(divisors(array.size))
    shape = (rows, 1, array.size // rows)
    return views.Reshape(weight, shape), array.reshape(shape)


@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16, DType.BOOL, DType.I4, DType.U2])
def test_views_of_a_file_stream_in_any_piece_size(tmp_path, dtype):
    generator, source = random.Random(0), Random(dtype, (6, 5, 3), 1).array()
    (tmp_path / "w").write_bytes(b"odd" + numpy_helper.from_array(source).raw_data)
    for _ in range(25):
        weight, array = File(dtype, source.shape, tmp_path / "w", 3), source
        for _ in range(3):
            weight, array = view(generator, weight, array)
        chunks = weight.chunks(generator.choice([28, 100, 4096]))
        assert b"".join(map(bytes, chunks)) == pack(array).tobytes()


def test_a_short_file_is_an_error(tmp_path):
    (tmp_path / "w").write_bytes(bytes(10))
    with pytest.raises(MeshwrightError, match="but the file has 10"):
        File(DType.F32, (3,), tmp_path / "w", 0).array()
