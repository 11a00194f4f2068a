"""A type that is written as an ONNX message reads back as itself."""

import pytest
from meshwright.base.dims import symbol
from meshwright.base.dtypes import DType
from meshwright.dialects.tensor.protos import type_from_proto, type_proto
from meshwright.ir.types import UNKNOWN, container, tensor

MATRIX = tensor(DType.F16, [symbol("B"), None, 0, 8])
TYPES = [
    MATRIX,
    UNKNOWN,
    tensor(DType.I4, []),
    tensor(DType.BOOL, None),
    container("sparse", MATRIX),
    container("optional", container("seq", MATRIX)),
    container("map", tensor(DType.STRING, []), MATRIX),
]


@pytest.mark.parametrize("kind", TYPES, ids=str)
def test_a_type_reads_back(kind):
    assert type_from_proto(type_proto(kind), {"B": symbol("B")}.get) == kind
