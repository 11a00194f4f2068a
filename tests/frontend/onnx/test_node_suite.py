"""The node tests that ship with onnx, through import and export, on onnxruntime."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import onnxruntime
import pytest
from meshwright.api import MeshwrightError, load


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases()


def plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def agree(found, expected, case):
    if expected is None or isinstance(expected, list):
        if expected is None or found is None or len(found) != len(expected):
            return found is expected
        return all(agree(a, plain(b), case) for a, b in zip(found, expected, strict=True))
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        return False
    if expected.dtype.kind in "OU":
        return found.tolist() == expected.tolist()
    close = np.allclose(found, expected, case.rtol, case.atol, equal_nan=True)
    return close and found.dtype == expected.dtype


def outcome(source, case):
    """How a model, as bytes or a path, does on the case's data."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    inputs, outputs = case.data_sets[0]
    given = {v.name: plain(x) for v, x in zip(case.model.graph.input, inputs, strict=False)}
    feeds = {k: np.asarray(x) if isinstance(x, np.generic) else x for k, x in given.items()}
    try:
        session = onnxruntime.InferenceSession(source, options)
        names = {v.name for v in onnx.load_from_string(source).graph.input}
        found = session.run(None, {k: x for k, x in feeds.items() if k in names})
    except Exception:
        return "does not run"
    return "right" if agree(found, list(outputs), case) else "wrong"


def with_constant_inputs(case):
    """Constant operands exercise folding, and put shape operands into types."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    values = [plain(x) for x in case.data_sets[0][0]]
    for info, value in zip(list(model.graph.input), values, strict=False):
        if info.type.HasField("tensor_type") and isinstance(value, np.ndarray | np.generic):
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, info.name))
            model.graph.input.remove(info)
    return model


def tally(cases, folder, variant):
    found = defaultdict(list)
    for case in cases:
        source = variant(case).SerializeToString()
        if outcome(source, case) != "right":
            continue
        (folder / "in.onnx").write_bytes(source)
        try:
            written = onnx.load(load(folder / "in.onnx").save(folder / "out.onnx"))
        except MeshwrightError as error:
            found["refused"].append(f"{case.name}: {error.message}")
        else:
            found[outcome(written.SerializeToString(), case)].append(case.name)
    print({kind: len(names) for kind, names in found.items()})  # Shown by pytest -s.
    return found


def check(found, at_least):
    assert not found["wrong"]
    assert not found["does not run"]
    assert all("Scan of opset 8 is not supported" in message for message in found["refused"])
    assert len(found["right"]) >= at_least


def test_models_as_shipped(cases, tmp_path):
    check(tally(cases, tmp_path, lambda case: case.model), 1400)


def test_models_with_constant_inputs(cases, tmp_path):
    # The expanded cases are long, and repeat the ops of the others.
    short = [case for case in cases if len(case.model.graph.node) < 8]
    check(tally(short, tmp_path, with_constant_inputs), 1000)
