"""Interpolation and grid sampling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from ....base.dtypes import DType
from ..call import Call, Value, shape
from ..registry import aten


def _factors(c: Call, scales: Sequence[Any]) -> list[float | None]:
    """The scale factor of each spatial axis. Overloads give them as one list, or one by one."""
    listed = cast("list[float | None]", scales[0]) if scales and type(scales[0]) is list else scales
    return [*listed, *[None] * len(c.shape)][: len(c.shape) - 2]


def _nearest(offset: float, c: Call, x: Value, output_size: Any, *scales: Any) -> Value:
    """A Gather on each axis, at positions that round in f32 exactly as torch's do."""
    for axis, factor in enumerate(_factors(c, scales), 2):
        size, length = shape(x)[axis], c.shape[axis]
        ratio = 1 / factor if factor else c.apply("Div", size, length, dtype=DType.F32)
        centres = c.add(c.cast(c.iota(length), DType.F32), offset)
        positions = c.cast(c.op("Floor", c.mul(centres, ratio)), DType.I64)
        x = c.op("Gather", x, c.apply("Min", positions, size - 1), axis=axis)
    return x


def _smooth(
    mode: str,
    antialias: int,
    c: Call,
    x: Value,
    output_size: Any,
    align_corners: bool,
    *scales: Any,
) -> Value:
    factors = _factors(c, scales)
    if all(factors) and not align_corners:
        inputs = [x, None, c.constant([1, 1, *cast("list[float]", factors)], DType.F32)]
    else:
        inputs = [x, None, None, c.shape]
    options = {
        "mode": mode,
        "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel",
        "antialias": antialias or None,
        "cubic_coeff_a": -0.5 if antialias else None,
        "exclude_outside": antialias or None,
    }
    return c.typed("Resize", inputs, c.dtype, c.shape, **options)


for _n in (1, 2, 3):
    aten(f"upsample_nearest{_n}d")(partial(_nearest, 0.0))
    aten(f"_upsample_nearest_exact{_n}d")(partial(_nearest, 0.5))
for _name in ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"):
    aten(_name)(partial(_smooth, "linear", 0))
aten("upsample_bicubic2d")(partial(_smooth, "cubic", 0))
aten("_upsample_bilinear2d_aa")(partial(_smooth, "linear", 1))
aten("_upsample_bicubic2d_aa")(partial(_smooth, "cubic", 1))


@aten("grid_sampler", "grid_sampler_2d")
def grid_sample(c: Call, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    options = {
        "mode": ("linear", "nearest", "cubic")[mode],
        "padding_mode": ("zeros", "border", "reflection")[padding],
        "align_corners": int(corners),
    }
    return c.typed("GridSample", [x, grid], c.dtype, c.shape, **options)
