"""A program that torch traced for some sizes only is run on no others."""

import json
import re

import pytest
import torch
from meshwright.api import MeshwrightError, Runner, load, parse
from support import opt_tool, run
from support.torch_models import Function, assert_matches, outputs_of, randn, saved
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

DYNAMIC = Dim.DYNAMIC


def branch(test):
    return lambda x: x * 2 if test(x.shape[0]) else x + 1


# The function, its Dim, lengths that it takes (the first is traced), and lengths that it does not.
LIMITED = {
    "at most": (branch(lambda n: n > 6), DYNAMIC, (4, 1, 6), (7,)),
    "at least": (branch(lambda n: n > 300), DYNAMIC, (400, 301), (300, 1)),
    "a multiple": (branch(lambda n: n % 3 == 0), DYNAMIC, (6, 9), (7, 8)),
    "all but one": (branch(lambda n: n == 5), DYNAMIC, (8, 4, 6), (5,)),
    "either": (branch(lambda n: (n < 4) | (n > 7)), DYNAMIC, (9, 3, 8), (4, 7)),
    "declared": (torch.neg, Dim("n", min=4, max=9), (5, 4, 9), (3, 10)),
    "derived": (lambda x: x[1::2], 2 * Dim("n", max=5) + 1, (7, 11), (8, 13)),
}


@pytest.mark.parametrize("name", LIMITED)
def test_the_runner_refuses_sizes_outside_the_guards(name, tmp_path):
    function, dim, inside, outside = LIMITED[name]
    model = load(saved(Function(function), (randn(inside[0]),), tmp_path, (({0: dim},),)))
    for length in inside:
        assert_matches(model, function, (randn(length),), tmp_path)
    for length in outside:
        with pytest.raises(
            MeshwrightError, match=rf"shape\[0\] = {length}, but the model is right"
        ):
            outputs_of(model, (randn(length),), tmp_path)
    model.verify()


def test_the_bounds_are_in_the_summary_the_text_and_the_plan(tmp_path):
    path = saved(Function(branch(lambda n: n > 6)), (randn(4),), tmp_path, (({0: DYNAMIC},),))
    outcome = opt_tool(path, "-o", tmp_path / "m.mlir")
    assert re.search(r"sizes with s\d+ <= 6; the plan says so", outcome.err)
    assert "the inputs must satisfy:\n  inputs_0.shape[0] <= 6\n" in outcome.err
    plan = load(tmp_path / "m.mlir").save(tmp_path / "m.onnx")
    assert json.loads(plan.read_text())["conditions"] == ["inputs_0.shape[0] <= 6"]


@pytest.mark.parametrize("pipeline", ["tp-shard", "pp-shard"])
def test_a_divided_model_keeps_its_bounds(pipeline, tmp_path):
    module = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    model = load(module, (randn(3, 8),), dynamic_shapes=({0: Dim("n", max=4)},))
    model.run(pipeline, ranks=2)
    plan = parse(model.text()).save(tmp_path / "m.onnx")
    model.verify(plan)
    with pytest.raises(MeshwrightError, match=r"right only where input.shape\[0\] <= 4"):
        run(plan, {"input": randn(5, 8).numpy()})


def test_a_size_that_is_the_sum_of_others_is_checked(tmp_path):
    module = Function(lambda a, b, c: torch.cat([a, b]) + c)
    model = load(module, (randn(2), randn(3), randn(5)), dynamic_shapes=(({0: DYNAMIC},) * 3,))
    assert_matches(model, module, (randn(4), randn(2), randn(6)), tmp_path)
    with pytest.raises(MeshwrightError, match="the model is right only where"):
        outputs_of(model, (randn(4), randn(2), randn(1)), tmp_path)
    model.verify()


def test_a_symbolic_graph_module_keeps_its_guards(tmp_path):
    function = branch(lambda n: n % 2 == 0 and n < 9)
    model = load(make_fx(function, tracing_mode="symbolic")(randn(4)))
    assert_matches(model, function, (randn(8),), tmp_path)
    for length in (5, 10):
        with pytest.raises(MeshwrightError, match="the model is right only where"):
            outputs_of(model, (randn(length),), tmp_path)


def test_a_guard_that_cannot_be_checked_is_remarked_on():
    module = Function(branch(lambda n: n**0.5 > 2.5))
    [remark] = load(module, (randn(4),), dynamic_shapes=(({0: DYNAMIC},),)).warnings
    assert remark.message.endswith("the output does not check that")


def test_a_program_for_all_sizes_needs_no_plan(tmp_path):
    model = load(Function(torch.neg), (randn(4),), dynamic_shapes=(({0: DYNAMIC},),))
    assert model.save(tmp_path / "m.onnx").suffix == ".onnx"


@pytest.mark.parametrize(
    ("condition", "message"),
    [("x.size < 3", "is not a condition"), ("x.shape[1] < 3", "reads axis 1 of x")],
)
def test_a_malformed_condition_is_an_error(condition, message, tmp_path):
    text = 'onnx.graph @m(%x: f32[N]) attributes {conditions = ["TEST"]} { onnx.return %x as "y" }'
    with pytest.raises(MeshwrightError, match=message):
        parse(text.replace("TEST", condition))
    plan = parse(text.replace("TEST", "x.shape[0] < 3")).save(tmp_path / "m.onnx")
    plan.write_text(plan.read_text().replace("x.shape[0] < 3", condition))
    with pytest.raises(MeshwrightError, match=message):
        Runner(plan)
