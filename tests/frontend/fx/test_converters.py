"""Every converter against eager torch."""

from functools import cache

import pytest
import torch
from meshwright.api import load
from meshwright.frontend.fx import read_program
from meshwright.frontend.fx.registry import CONVERTERS, find_converter
from support.torch_cases import CASES, GRADIENT_CASES
from support.torch_models import Function, assert_matches, randn
from torch.fx.experimental.proxy_tensor import make_fx

TOLERANCES = {"promotion": 1e-3, "grouped_products": 1e-2}  # One rounding in f16 and in bf16.


def with_gradients(function):
    def both(*inputs):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        floats, results = [x for x in inputs if x.requires_grad], []
        for y in function(*inputs):
            upstream = torch.arange(y.numel()).sin().reshape(y.shape) + 0.5
            grads = torch.autograd.grad(y, floats, upstream, allow_unused=True, retain_graph=True)
            results += [y, *(grad for grad in grads if grad is not None)]
        return results

    return both


@cache
def traced(name):
    """A case's function, its inputs and its graph."""
    if name in GRADIENT_CASES:
        generator, inputs = GRADIENT_CASES[name]
        return with_gradients(generator), inputs, make_fx(with_gradients(generator))(*inputs)
    generator, inputs = CASES[name]
    module = Function(lambda *values: list(generator(*values)))
    return module, inputs, torch.export.export(module, inputs)


@pytest.mark.parametrize("name", [*CASES, *GRADIENT_CASES])
def test_matches_eager_torch(name, tmp_path):
    if name == "recurrent_layers" and torch.__version__ < "2.13":
        pytest.skip("torch 2.10 records a wrong shape for an LSTM's state")
    function, inputs, graph = traced(name)
    assert_matches(load(graph), function, inputs, tmp_path, TOLERANCES.get(name, 1e-5))


# Infinities, types, lists, optional tensors, several results and graphs, as an archive spells them.
@pytest.mark.parametrize(
    "name", ["arithmetic", "creation", "slicing", "indexing", "resampling", "control"]
)
def test_an_archive_gives_the_same_results(name, tmp_path):
    function, inputs, program = traced(name)
    torch.export.save(program, tmp_path / "m.pt2")
    assert_matches(load(tmp_path / "m.pt2"), function, inputs, tmp_path, TOLERANCES.get(name, 1e-5))


def test_the_cases_reach_every_converter():
    def underlying(converter):
        return getattr(converter.function, "func", converter.function)

    graphs = [read_program(traced(name)[2]).graph for name in (*CASES, *GRADIENT_CASES)]
    converters = (find_converter(g.target_of(node)) for graph in graphs for g, node in graph.walk())
    reached = {underlying(converter) for converter in converters if converter}
    tested_apart = ("tex.", "_c10d_functional.", "demo.", "aten.bernoulli")
    missed = [
        target
        for target, converter in CONVERTERS.items()
        if underlying(converter) not in reached and not target.startswith(tested_apart)
    ]
    assert missed == []


def test_bf16_keeps_its_type(tmp_path):
    def block(x, w):
        y = torch.nn.functional.layer_norm(x, (16,)) @ w * 0.1 + 1
        return torch.nn.functional.silu(y).softmax(-1), y.float().sum(1)

    inputs = (randn(3, 16, dtype=torch.bfloat16), randn(16, 8, dtype=torch.bfloat16))
    assert_matches(load(Function(block), inputs), block, inputs, tmp_path, 1e-2)
