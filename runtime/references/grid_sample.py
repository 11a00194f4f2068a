"""GridSample in TensorRT's domain, where its modes have their names of opset 16."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import helper

from ...base.dtypes import Array
from .registry import reference


@reference("GridSample", when=lambda node, _: node.domain == "trt")
def grid_sample(attributes: Mapping[str, Any], x: Array, grid: Array) -> Array:
    from onnx.reference import ReferenceEvaluator

    mode = attributes.get("mode", "linear").removeprefix("bi")
    node = helper.make_node("GridSample", ["x", "grid"], ["y"], **{**attributes, "mode": mode})
    evaluator: Any = ReferenceEvaluator(node)
    [y] = evaluator.run(None, {"x": x.astype(np.float32), "grid": grid.astype(np.float32)})
    return y.astype(x.dtype)
