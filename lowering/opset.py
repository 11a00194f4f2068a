"""Chooses the opset: TensorRT's newest, or a later one where an op needs it.

The IR's ops have their newest schemas, so each is compared with the older schemas of its kind.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Final

from onnx import defs

from ..base.dims import differ
from ..base.dtypes import DType
from ..dialects.tensor.standard import OnnxOp, from_schema
from ..ir.op import Op
from ..ir.signature import Parameter, Signature, parameter_at
from ..ir.types import dtype_of, shape_of

BASE_OPSET: Final = 24
OLD_OPSET: Final = 21
"""For a graph with an op whose later forms the reader cannot run."""

_TYPE_OPSETS: Final = {
    DType.F4E2M1: 23,
    DType.F8E8M0: 24,
    DType.U2: 25,
    DType.I2: 25,
    DType.F6E2M3: 28,
    DType.F6E3M2: 28,
}


def _is_batched(op: Op) -> bool:
    return any((shape := shape_of(v)) is not None and len(shape) != 2 for v in op.operands[:2])


def _has_short_mask(op: Op) -> bool:
    """Opset 24 allows that, but onnxruntime runs it only from 25 on, where it has no kernel."""
    mask, keys = (value and shape_of(value) for value in map(op.input, ("attn_mask", "K")))
    return bool(mask and keys and op.input("past_key") is None and differ(mask[-1], keys[-2]))


_MEANINGS: Final[Mapping[str, tuple[int, Callable[[Op], bool]]]] = {
    "Attention": (25, _has_short_mask),
    "Gemm": (29, _is_batched),
    "HammingWindow": (29, lambda _: True),
    "MeanVarianceNormalization": (29, lambda op: op.attr("axes") == ()),
    "Mod": (28, lambda op: not op.attr("fmod") and dtype_of(op.operands[0]).is_float),
    "QuantizeLinear": (23, lambda op: dtype_of(op.operands[0]) != dtype_of(op.operands[1])),
    "ScatterElements": (29, lambda op: op.attr("reduction") == "mean"),
    "ScatterND": (29, lambda op: op.attr("reduction") == "mean"),
}
"""Uses that an opset added to an op without changing its signature."""


@cache
def signature_at(kind: str, opset: int) -> Signature | None:
    return from_schema(defs.get_schema(kind, opset)) if defs.has(kind, opset) else None


def needed_opset(op: Op, lowest: int = BASE_OPSET) -> int:
    """The first opset, from `lowest` on, that can express the op."""
    results = tuple(map(dtype_of, op.results))
    if not isinstance(op, OnnxOp):
        return opset_of_types(results, lowest)
    kind, specs = op.kind, op.signature().attributes
    changed = tuple(name for name, value in op.attrs.items() if value != specs[name].default)
    operands = tuple(DType.UNKNOWN if v is None else dtype_of(v) for v in op.inputs)
    opset = _first_fit(kind, operands, results, changed, lowest)
    if kind in _MEANINGS and _MEANINGS[kind][1](op):
        opset = max(opset, _MEANINGS[kind][0])
    if opset > defs.onnx_opset_version():
        raise op.error(f"this form needs opset {opset}; install a later version of onnx")
    return opset


def opset_of_types(dtypes: Iterable[DType], lowest: int = BASE_OPSET) -> int:
    return max([lowest, *(_TYPE_OPSETS.get(dtype, lowest) for dtype in dtypes)])


@cache
def _first_fit(
    kind: str,
    operands: tuple[DType, ...],
    results: tuple[DType, ...],
    changed: tuple[str, ...],
    lowest: int,
) -> int:
    newest = defs.onnx_opset_version()
    for opset in range(lowest, newest):
        old = signature_at(kind, opset)
        if old is None or not old.attributes.keys() >= set(changed):
            continue
        if _accepts(old.operands, operands) and _accepts(old.results, results):
            return opset
    return newest


def _accepts(parameters: Sequence[Parameter], dtypes: Sequence[DType]) -> bool:
    for index, dtype in enumerate(dtypes):
        parameter = parameter_at(parameters, index)
        if parameter is None or (dtype and parameter.dtypes and dtype not in parameter.dtypes):
            return False
    return True
