"""Rewrites an op of an older opset as what it means in the newest.

Most new versions of an op only allow more types, or add attributes whose defaults keep the old
behaviour. The others are here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Final, TypeAlias, TypeVar, cast

from onnx import defs
from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from ...base.weights import Dense
from ...ir.query import array_of
from ...ir.types import dtype_of, shape_of, type_of
from .emitter import Emitter
from .source import Body, Reference, SourceFunction, SourceNode

T = TypeVar("T")

NEWEST_OPSET: Final = defs.onnx_opset_version()

_OLDEST_FORMS: Final = {
    "BatchNormalization": 7,
    "Cast": 6,
    "Concat": 4,
    "Dropout": 7,
    "PRelu": 7,
    "Pad": 2,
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
    further: list[SSAValue] = field(default_factory=list[SSAValue])
    """With `finish`: the results after the first."""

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
_before(5, "Reshape")(_to_operands(shape=1))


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
            call.set_operand(index, out.like(value, call.operand(0)))


@_before(12, "Dropout")
def _dropout(call: PendingOp, out: Emitter) -> None:
    """These versions have no training mode. They leave the mask open, and onnxruntime clears it."""
    call.attributes.pop("ratio", None)
    if any(call.wanted[1:]):
        cleared = out.constant(Dense.of(False, DType.BOOL))
        call.further = [out.op("Expand", cleared, out.op("Shape", call.operand(0)))]
        call.finish = lambda y: y


@_before(10, "Dropout")
def _dropout_with_float_mask(call: PendingOp, out: Emitter) -> None:
    call.further = [out.op("CastLike", mask, call.operand(0)) for mask in call.further]


@_before(28, "ReduceLogSumExp")
def _log_sum_exp_of_integers(call: PendingOp, out: Emitter) -> None:
    """onnxruntime rounds each exponential down, so only the elements that equal the peak count."""
    x, axes, given = call.operand(0), call.inputs[1:], call.attributes
    if (dtype := dtype_of(x)).is_integer:
        peak = out.op("ReduceMax", x, *axes, **(given | {"keepdims": 1}))
        ties = out.op("Cast", out.op("Equal", x, peak), to=DType.F64)
        excess = out.op("Cast", out.op("ReduceLogSum", ties, *axes, **given), to=dtype)
        call.kind, call.finish = "ReduceMax", lambda y: out.op("Add", y, excess)


@_before(28, "ReduceLogSum")
def _logarithm_of_integers(call: PendingOp, out: Emitter) -> None:
    if (dtype := dtype_of(call.operand(0))).is_integer:
        call.inputs[0] = out.op("Cast", call.operand(0), to=DType.F64)
        call.finish = lambda y: out.op("Cast", y, to=dtype)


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
def _batch_norm(call: PendingOp, out: Emitter) -> None:
    """Without `spatial`, each element of a sample is a channel of its own."""
    if any(call.wanted[1:]):
        raise _too_old("BatchNormalization for training, before opset 14,")
    if not call.take_int("spatial", 1):
        x, flat = call.operand(0), [out.op("Reshape", call.operand(i), [-1]) for i in range(1, 5)]
        call.inputs = [out.op("Flatten", x), *flat]
        call.finish = lambda y: out.op("Reshape", y, out.op("Shape", x), allowzero=1)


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


@_before(11, "Resize")
def _first_resize(call: PendingOp, out: Emitter) -> None:
    """ONNX left the rounding open. onnxruntime rounds up on an axis that shrinks, else down."""
    x, scales = call.operand(0), call.operand(1)
    how = {"coordinate_transformation_mode": "asymmetric"}
    known = array_of(scales)
    if call.attributes.get("mode", "nearest") == "nearest" and (known is None or (known < 1).any()):
        one = out.like(1.0, scales)
        x = out.op("Resize", x, None, out.op("Min", scales, one), nearest_mode="ceil", **how)
        scales = out.op("Max", scales, one)
    call.inputs = [x, None, scales]
    call.attributes.update(how, nearest_mode="floor")


@_before(NEWEST_OPSET + 1, "Resize")
def _resize(call: PendingOp, _: Emitter) -> None:
    """Opset 11 has no optional operands here, and exporters still write empty ones."""
    given = call.attributes
    if given.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        if (given.get("mode", "nearest"), given.get("nearest_mode")) != ("nearest", "floor"):
            raise _too_old("Resize with tf_half_pixel_for_nn that does not round down")
        # Its coordinates are those of half_pixel plus a half.
        given.update(coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")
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


def batched_scan(call: PendingOp) -> SourceFunction:
    """The Scan of opset 8, which has a batch axis, as one of opset 9 inside one over the batch."""
    if any(call.inputs[:1]):
        raise _too_old("Scan of opset 8 with sequence_lens")
    inputs = [f"operand{index}" for index in range(1, len(call.inputs))]
    outputs = [f"result{index}" for index in range(len(call.wanted))]

    def scanning(ports: list[str], **attributes: object) -> Body:
        node = SourceNode(("", "Scan", ""), "", inputs, outputs, attributes, inputs)
        return Body(dict.fromkeys(ports), [(name, None) for name in outputs], {}, [node])

    row = scanning(
        inputs,
        body=Reference("body"),
        num_scan_inputs=Reference("num_scan_inputs"),
        scan_input_directions=Reference("directions"),
    )
    batch = scanning(["sequence_lens", *inputs], body=row, num_scan_inputs=len(inputs))
    return SourceFunction(batch, {"": 9}, {})


def tidy_custom(call: PendingOp) -> None:
    """Drop an attribute that repeats what the weight's shape says, and would keep it whole."""
    if call.kind == "com.microsoft::Attention":
        match call.attributes.get("qkv_hidden_sizes"):
            case (q, k, v) if q == k == v:
                del call.attributes["qkv_hidden_sizes"]
            case _:
                pass
