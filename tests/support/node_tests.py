"""The node tests that ship with onnx, and variants of their models."""

import pkgutil
import warnings
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module

import numpy as np
import onnx
import onnxruntime
from meshwright.api import load
from onnx.backend.test.case import node

FAMILIES = sorted(module.name for module in pkgutil.iter_modules(node.__path__))
"""onnx makes its cases when their module is imported, which takes long for all of them."""


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: list
    rtol: float = 1e-3
    atol: float = 1e-7

    def copy(self):
        return replace(self, model=onnx.load_from_string(self.model.SerializeToString()))

    def with_constants(self, names):
        """Those of the named inputs that are tensors become constants."""
        case, feeds = self.copy(), dict(self.feeds)
        graph = case.model.graph
        for info in [info for info in graph.input if info.name in names]:
            if info.type.HasField("tensor_type") and isinstance(feeds.get(info.name), np.ndarray):
                graph.initializer.append(onnx.numpy_helper.from_array(feeds[info.name], info.name))
                graph.input.remove(info)
                del feeds[info.name]
        case.model.ir_version = max(case.model.ir_version, 4)
        return replace(case, feeds=feeds)

    def check(self, found):
        """Assert that `found`, a list of results, is what the case expects."""
        _check(found, self.expected, self.rtol, self.atol)


def _check(found, expected, rtol, atol):
    if expected is None:
        assert found is None
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            _check(*pair, rtol, atol)
    elif isinstance(expected, dict):
        assert found == expected
    elif expected.dtype.kind in "OU":
        assert found.tolist() == expected.tolist()
    else:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), found.shape
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(found, expected)
        else:
            if expected.dtype.name == "bfloat16":
                rtol = max(rtol, 2**-6)  # As in onnx's own runner.
            np.testing.assert_allclose(found.astype(complex), expected.astype(complex), rtol, atol)


def _plain(value):
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | float | int) else value


@cache
def _family(name):
    known = len(node._NodeTestCases)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import_module(f"{node.__name__}.{name}")
    cases = []
    for case in node._NodeTestCases[known:]:
        inputs, outputs = (_plain(list(values)) for values in case.data_sets[0])
        feeds = dict(zip((info.name for info in case.model.graph.input), inputs, strict=False))
        cases.append(Case(case.name, case.model, feeds, outputs, case.rtol, case.atol))
    return cases


def node_cases(families=FAMILIES):
    return [case for name in families for case in _family(name)]


def on_onnxruntime(model, feeds):
    """The results of a ModelProto, from onnxruntime alone and with no optimisation."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=0)
    names = {info.name for info in model.graph.input}
    return session.run(None, {name: value for name, value in feeds.items() if name in names})


def written(model, folder, target="onnx"):
    """The path of a ModelProto that has gone through import and lowering."""
    (folder / "in.onnx").write_bytes(model.SerializeToString())
    return load(folder / "in.onnx").save(folder / "out.onnx", target=target, flush=False)
