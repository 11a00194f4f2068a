"""ONNX's node tests through `--target tensorrt`, and then through TensorRT's parser.

Each is refused by us, or it builds and the parser's network gives the expected results. Drawn
models add combinations of attributes, for which onnxruntime gives the results.
"""

import re
from dataclasses import replace

import numpy as np
import pytest
from meshwright.api import MeshwrightError
from support.draws import STANDARD, compare, drawn_cases
from support.network import Refusal, Unjudged, built_results
from support.node_tests import FAMILIES, node_cases, written
from support.tensorrt import needs_tensorrt

FINER_THAN_ROUNDING = re.compile("causal_fp16_expanded|small_log_probability|stft")
"""These ask for less error than the rounding of their largest result, as their own type does it."""
NEEDS_F64 = re.compile("(near_negative_one|edge_cases_fmod_0)_float64")
"""TensorRT computes f64 in f32, which a remark says."""
BUILDER_BUGS = re.compile("linear_attention_(decode_step|gated_delta_mqa)_expanded|loop11")
"""With constants in these loops the builder fails one of its own assertions, as `--verify` says."""
VARIED = ("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool", "Pad", "Resize")


def as_shipped(case):
    return case


def with_weights(case):
    """The parser has other code for operands that are constants."""
    return case.with_constants(list(case.feeds)[1:])


def ends_in_half_a_byte(x):
    return isinstance(x, np.ndarray) and x.dtype.name in ("int4", "float4_e2m1fn") and x.size % 2


def with_dynamic_sizes(case):
    """Vectors and scalars after the first input are constants, and all other sizes symbols."""
    if any(map(ends_in_half_a_byte, (*case.feeds.values(), *case.expected))):
        return case  # Only the feeds would show that, so it is for TensorRT to refuse.
    later = list(case.feeds.items())[1:]
    case = case.with_constants([name for name, x in later if getattr(x, "ndim", 2) < 2])
    for info in case.model.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_value > 1:
                dim.dim_param = f"n{dim.dim_value}"
    for info in case.model.graph.output:
        for dim in info.type.tensor_type.shape.dim:
            dim.Clear()
    return case


def outcome(case, folder, check):
    try:
        path = written(case.model, folder, "tensorrt")
    except MeshwrightError:
        return "refused"
    try:
        found = built_results(path, case.feeds)
    except Unjudged:
        return "not judged"
    except Refusal as error:
        if BUILDER_BUGS.search(case.name) and re.search("CHECK|Internal Error", str(error)):
            return "stopped by a bug of the builder"
        raise
    return check(found, case) or "right"


def check_node_test(found, case):
    found = [found[info.name] for info in case.model.graph.output]
    expected = [x.astype(np.float32) if x.dtype == np.float64 else x for x in case.expected]
    if NEEDS_F64.search(case.name):
        return "not judged"
    if not FINER_THAN_ROUNDING.search(case.name):
        return replace(case, expected=expected).check(found)
    for got, want in zip(found, expected, strict=True):
        limit = 2 * np.finfo(want.dtype).eps * abs(want).max()
        replace(case, expected=want, atol=limit).check(got)
    return "right but for rounding"


@needs_tensorrt
@pytest.mark.parametrize("variant", [as_shipped, with_weights, with_dynamic_sizes])
def test_node_tests(sweep, variant, tmp_path):
    for case in sweep.sample(node_cases(sweep.sample(FAMILIES, 30)), 25):
        with sweep.trying(case.name):
            sweep.count(outcome(variant(case), tmp_path, check_node_test))
    assert sweep.counts["right"] > sweep.counts["refused"] + sweep.counts["not judged"]


@needs_tensorrt
@pytest.mark.parametrize("kind", STANDARD)
def test_drawn_attributes(sweep, kind, tmp_path):
    for case in drawn_cases(sweep, kind, sweep.sample(range(100 if kind in VARIED else 30), 1)):
        with sweep.trying(case.name):
            sweep.count(outcome(case, tmp_path, compare))
    assert sweep.counts["right"] or not sweep.is_long
