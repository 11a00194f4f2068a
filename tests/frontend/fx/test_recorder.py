"""The recorder gives programs that compute what the recorded code does, at other sizes too."""

import math

import numpy as np
import pytest
import torch
from meshwright.api import MeshwrightError, Model, Runner
from meshwright.frontend.checkpoint.tracing import trace
from meshwright.frontend.fx.recorder import fake_mode
from meshwright.frontend.sources import Source
from xdsl.dialects.builtin import ModuleOp


def writes_to_one_of_two_equal_results(x):
    first, second = x * 2, x * 2
    first[:, 0] += 1
    second.unsqueeze_(0)
    return first + second + x * 2


def same_shapes_with_other_strides(x):
    copies = [x.t().contiguous().t() + 0, x + 0]
    for copy in copies:
        copy.reshape(-1).mul_(3)  # This is a view of only the second.
    return torch.cat(copies)


CASES = [
    writes_to_one_of_two_equal_results,
    same_shapes_with_other_strides,
    lambda x: torch.cat([x.long() * 1, (x.long() * 1.0 / 2).long(), x.long() * True]),
    lambda x: x * x.shape[0] ** -0.5 + math.floor(x.shape[0] / 2) + torch.tensor([1.0, 2, 3, 4]),
    lambda x: x[-1] + x[x.shape[0] - 2] + x[: max(x.shape[0] - 1, 1)].sum(0),
    lambda x: (kept := x[x > 0]).sum() + torch.arange(kept.shape[0] + 1).sum(),
    lambda x: x + (x > 0).sum().item() * 2,
]


def traced(function):
    with fake_mode():
        owner = torch.nn.Linear(1, 1)

    def body(ports):
        return {"y": function(ports.add("x", torch.float32, ports.sizes["n"], 4))}

    return trace(owner, body, {"n": 5}, {})


@pytest.mark.parametrize("function", CASES)
def test_agrees_with_eager_torch(tmp_path, function):
    model = Model(Source("<test>", built=ModuleOp([traced(function).graph("main")])))
    with Runner(model.save(tmp_path / "m.onnx")) as runner:
        for rows in (3, 8):
            x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows)) * 3
            np.testing.assert_allclose(runner.run({"x": x.numpy()})["y"], function(x), rtol=1e-5)


def test_a_branch_on_a_size_bounds_it():
    assert traced(lambda x: x if x.shape[0] < 1000 else -x).conditions.largest("n") == 999
    assert traced(lambda x: x if x.shape[0] > 1 else -x).conditions.largest("n") is None


@pytest.mark.parametrize("function", [sum, lambda x: x if x.shape[0] > 4 else -x])
def test_a_trace_that_needs_a_particular_size_is_refused(function):
    with pytest.raises(MeshwrightError, match="branches on n"):
        traced(function).graph("main")
