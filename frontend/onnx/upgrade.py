"""Rewrites an op of an older opset as what it means in the newest.

Most new versions of an op only allow more types, or add attributes whose defaults keep the old
behaviour. The others are here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Final, TypeAlias, TypeVar, cast

from onnx import defs
from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from ...base.weights import Dense
from ...ir.types import shape_of, type_of
from .emitter import Emitter

T = TypeVar("T")

NEWEST_OPSET: Final = defs.onnx_opset_version()

_OLDEST_FORMS: Final = {
    "BatchNormalization": 7,
    "Cast": 6,
    "Concat": 4,
    "Dropout": 7,
    "PRelu": 7,
    "Pad": 2,
    "Reshape": 5,
    "Resize": 11,
    "Scan": 9,
    "Split": 2,
    "Tile": 6,
    "Upsample": 7,
}
"""Ops whose earlier versions differ in ways that are not converted."""


@dataclass
class PendingOp:
    """An op about to be made. An upgrade edits it, and may set `finish` to follow it with more."""

    kind: str
    inputs: list[SSAValue | None]
    attributes: dict[str, Any]
    wanted: list[bool]
    finish: Callable[[SSAValue], SSAValue] | None = None

    def operand(self, index: int) -> SSAValue:
        value = self.inputs[index] if index < len(self.inputs) else None
        if value is None:
            raise MeshwrightError(f"{self.kind}: operand {index} is required")
        return value

    def set_operand(self, index: int, value: SSAValue | None) -> None:
        self.inputs += [None] * (index + 1 - len(self.inputs))
        self.inputs[index] = value

    def listed(self, name: str, kind: type[T]) -> list[T]:
        """The elements of an attribute that is one `kind`, several, or absent."""
        value: object = self.attributes.get(name, ())
        items = cast("tuple[object, ...]", value) if isinstance(value, tuple) else (value,)
        if not all(isinstance(item, kind) for item in items):
            raise MeshwrightError(f'{self.kind}: attribute "{name}" must hold {kind.__name__}s')
        return cast("list[T]", list(items))

    def take(self, name: str, kind: type[T]) -> list[T]:
        """As `listed`, and the attribute is removed."""
        items = self.listed(name, kind)
        self.attributes.pop(name, None)
        return items

    def take_int(self, name: str, default: int) -> int:
        return next(iter(self.take(name, int)), default)


Upgrade: TypeAlias = Callable[[PendingOp, Emitter], None]
_UPGRADES: Final[dict[str, list[tuple[int, Upgrade]]]] = {}


def _before(opset: int, *kinds: str) -> Callable[[Upgrade], Upgrade]:
    def register(upgrade: Upgrade) -> Upgrade:
        for kind in kinds:
            _UPGRADES.setdefault(kind, []).append((opset, upgrade))
        return upgrade

    return register


@cache
def is_standard(kind: str, opset: int) -> bool:
    """Whether ONNX defines the op. Raises if the model's opset has no usable form of it."""
    if not kind.isascii() or not kind.isidentifier() or not defs.has(kind):
        return False
    # onnxruntime defined LayerNormalization, with the same meaning, before ONNX did.
    if not defs.has(kind, opset) and kind != "LayerNormalization":
        first = next(n for n in range(opset, NEWEST_OPSET + 1) if defs.has(kind, n))
        raise MeshwrightError(f"{kind} needs opset {first}, but the model declares opset {opset}")
    if opset < _OLDEST_FORMS.get(kind, 0):
        raise _too_old(f"{kind} of opset {opset}")
    return True


def _too_old(what: str) -> MeshwrightError:
    advice = "export the model again with a newer opset, or run onnx.version_converter on it"
    return MeshwrightError(f"{what} is not supported; {advice}")


def upgrade(call: PendingOp, opset: int, out: Emitter) -> None:
    if opset < 7:
        call.attributes.pop("consumed_inputs", None)
        if call.attributes.pop("broadcast", 0) and "axis" in call.attributes:
            raise _too_old(f"{call.kind} that broadcasts along an axis, as in opset {opset},")
    for changed, convert in _UPGRADES.get(call.kind, ()):
        if opset < changed:
            convert(call, out)


def _to_operands(**positions: int) -> Upgrade:
    def convert(call: PendingOp, out: Emitter) -> None:
        for name, index in positions.items():
            if values := call.take(name, int):
                call.set_operand(index, out.ints(values))

    return convert


_REDUCTIONS: Final = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare"
_before(18, *(f"Reduce{name}" for name in _REDUCTIONS.split()))(_to_operands(axes=1))
_before(13, "ReduceSum", "Squeeze", "Unsqueeze")(_to_operands(axes=1))
_before(13, "Split")(_to_operands(split=1))
_before(11, "Pad")(_to_operands(pads=1))
_before(10, "Slice")(_to_operands(starts=1, ends=2, axes=3))
_before(10, "TopK")(_to_operands(k=1))


@_before(NEWEST_OPSET + 1, "Split")
def _equal_split(call: PendingOp, _: Emitter) -> None:
    sizes = call.inputs[1] if len(call.inputs) > 1 else None
    if sizes is None or type_of(sizes).size == 0:
        call.inputs = call.inputs[:1]
        call.attributes.setdefault("num_outputs", len(call.wanted))
    # Unused pieces still take their share of the axis.
    call.wanted = [True] * len(call.wanted)


@_before(11, "Clip", "Pad")
def _float_operands(call: PendingOp, out: Emitter) -> None:
    for name, index in {"min": 1, "max": 2, "value": 2}.items():
        for value in call.take(name, float):
            bound = out.constant(Dense.of(value, DType.F32))
            call.set_operand(index, out.op("CastLike", bound, call.operand(0)))


@_before(12, "Dropout")
def _dropout(call: PendingOp, _: Emitter) -> None:
    call.attributes.pop("ratio", None)  # These versions have no training mode to use it in.


@_before(13, "Softmax", "LogSoftmax", "Hardmax")
def _softmax(call: PendingOp, out: Emitter) -> None:
    """The op used to work on all the axes from `axis` on, taken as one."""
    x, axis = call.operand(0), call.take_int("axis", 1)
    shape = shape_of(x)
    call.attributes["axis"] = -1
    if axis != -1 and (shape is None or axis != len(shape) - 1):
        call.inputs[0] = out.op("Flatten", x, axis=axis)
        call.finish = lambda y: out.op("Reshape", y, out.op("Shape", x), allowzero=1)


@_before(14, "BatchNormalization")
def _batch_norm(call: PendingOp, _: Emitter) -> None:
    if any(call.wanted[1:]) or not call.attributes.pop("spatial", 1):
        raise _too_old("BatchNormalization for training or without `spatial`, before opset 14,")


@_before(21, "GroupNormalization")
def _group_norm(call: PendingOp, out: Emitter) -> None:
    """Scale and bias used to have one element for each group, not for each channel."""
    channels = out.op("Shape", call.operand(0), start=1, end=2)
    groups = call.attributes["num_groups"] = call.take_int("num_groups", 0)
    each = out.op("Div", channels, out.ints(groups))
    shape = out.op("Concat", out.ints([1]), each, axis=0)
    for index in (1, 2):
        column = out.op("Unsqueeze", call.operand(index), [1])
        call.inputs[index] = out.op("Reshape", out.op("Expand", column, shape), channels)


@_before(20, "GridSample")
def _grid_sample(call: PendingOp, _: Emitter) -> None:
    if (mode := call.attributes.get("mode")) in ("bilinear", "bicubic"):
        call.attributes["mode"] = mode.removeprefix("bi")


@_before(20, "DFT")
def _dft(call: PendingOp, out: Emitter) -> None:
    call.set_operand(2, out.ints(call.take_int("axis", 1)))


@_before(16, "RoiAlign")
def _roi_align(call: PendingOp, _: Emitter) -> None:
    call.attributes["coordinate_transformation_mode"] = "output_half_pixel"


@_before(NEWEST_OPSET + 1, "Resize")
def _resize(call: PendingOp, _: Emitter) -> None:
    """Opset 11 has no optional operands here, and exporters still write empty ones."""
    if call.attributes.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise _too_old("Resize with tf_half_pixel_for_nn, which opset 13 removed,")
    call.inputs[1:] = [None if v is None or type_of(v).size == 0 else v for v in call.inputs[1:]]


@_before(NEWEST_OPSET + 1, "Upsample")
def _upsample(call: PendingOp, out: Emitter) -> None:
    written = call.take("scales", float)
    scales = out.constant(Dense.of(written, DType.F32)) if written else call.operand(1)
    call.kind, call.inputs = "Resize", [call.operand(0), None, scales]
    call.attributes.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@_before(NEWEST_OPSET + 1, "Scatter")
def _scatter(call: PendingOp, _: Emitter) -> None:
    call.kind = "ScatterElements"


@_before(29, "HammingWindow")
def _hamming_window(call: PendingOp, out: Emitter) -> None:
    """The coefficients used to be 25/46 and 21/46. Scaling a Hann window needs no new opset."""
    to = call.take_int("output_datatype", int(DType.F32))
    wide = DType.F64 if to == DType.F64 else DType.F32
    call.kind, call.attributes["output_datatype"] = "HannWindow", int(wide)
    scale, offset = (out.constant(Dense.of(n / 46, wide)) for n in (42, 4))
    call.finish = lambda y: out.op("Cast", out.op("Add", out.op("Mul", y, scale), offset), to=to)


def tidy_custom(call: PendingOp) -> None:
    """Drop an attribute that repeats what the weight's shape says, and would keep it whole."""
    if call.kind == "com.microsoft::Attention":
        match call.attributes.get("qkv_hidden_sizes"):
            case (q, k, v) if q == k == v:
                del call.attributes["qkv_hidden_sizes"]
            case _:
                pass
