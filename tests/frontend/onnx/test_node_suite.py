"""The node tests that ship with onnx, through import and export, on onnxruntime."""

import onnx
from support.node_tests import node_cases, on_onnxruntime, written


def check(sweep, cases, folder, at_least):
    for case in cases:
        try:
            case.check(on_onnxruntime(case.model, case.feeds))
        except Exception:
            continue
        with sweep.trying(case.name):
            case.check(on_onnxruntime(onnx.load(written(case.model, folder)), case.feeds))
            sweep.count("right")
    assert sweep.counts["right"] >= at_least


def test_models_as_shipped(sweep, tmp_path):
    check(sweep, node_cases(), tmp_path, 1400)


def test_models_with_constant_inputs(sweep, tmp_path):
    """Constant operands exercise folding, and put shape operands into types."""
    # The expanded cases are long, and repeat the ops of the others.
    short = [case for case in node_cases() if len(case.model.graph.node) < 8]
    check(sweep, [case.with_constants(case.feeds) for case in short], tmp_path, 1000)
