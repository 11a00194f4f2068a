"""Arguments mean what the overload's schema says."""

import pytest
import torch
import torch.nn.functional as F
from meshwright.api import MeshwrightError, load
from meshwright.frontend.fx.registry import find_converter
from support.torch_models import Function, assert_matches, check, randn, saved


@pytest.mark.parametrize("mode", ["linear", "nearest", "nearest-exact"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scaled_length_rounds_as_in_torch(mode, dynamic, tmp_path):
    module = Function(lambda x: F.interpolate(x, scale_factor=0.7, mode=mode))
    shapes = (({2: torch.export.Dim.DYNAMIC},),) if dynamic else None
    model = load(saved(module, (randn(1, 2, 90),), tmp_path, shapes))
    for length in (90, 10, 33, 170) if dynamic else (90,):
        assert_matches(model, module, (randn(1, 2, length),), tmp_path, 1e-4)


@pytest.mark.parametrize("dim", [-3, -2, -1, 1])
def test_weight_norm_along_any_axis(dim, tmp_path):
    v = randn(3, 4, 5)
    g = torch.norm_except_dim(v, 2, dim) + 1
    module = Function(lambda v, g: torch._weight_norm(v, g, dim))
    check(module, v, g, folder=tmp_path)
    assert_matches(load(saved(module, (v, g), tmp_path)), module, (v, g), tmp_path)


def test_negative_axes_of_operands_and_of_results(tmp_path):
    def function(x):
        grown = [x.unsqueeze(-2), torch.stack([x, x], -2), x.unflatten(-2, (2, 2))]
        return *grown, x.unfold(-2, 2, 1), F.cosine_similarity(x[0], x, -2), x.sum((-1, -3))

    check(function, randn(3, 4, 5), folder=tmp_path)


def test_the_result_type_of_addmm_is_not_its_beta(tmp_path):
    """torch has this overload's kernel for GPUs only."""
    inputs = [randn(*shape, dtype=torch.float16) for shape in ((2, 4), (2, 3), (3, 4))]
    graph = torch.fx.Graph()
    operands = [graph.placeholder(name) for name in "abc"]
    y = graph.call_function(torch.ops.aten.addmm.dtype, (*operands, torch.float32), {"alpha": 2})
    graph.output([y])
    for node, value in zip([*operands, y], [*inputs, randn(2, 4)], strict=True):
        node.meta["val"] = value
    model = load(torch.fx.GraphModule(torch.nn.Module(), graph))
    assert_matches(model, lambda a, b, c: a.float() + 2 * b.float() @ c.float(), inputs, tmp_path)


def test_an_unknown_overload_has_no_converter():
    assert find_converter("aten.add_.Scalar")
    assert not find_converter("aten.add.later")
    assert not find_converter("aten.add_.later")


def test_an_option_that_a_converter_lacks_is_refused():
    module = Function(lambda x, order: torch.searchsorted(x, x, sorter=order))
    with pytest.raises(MeshwrightError, match="sorter"):
        load(module, (randn(3), torch.arange(3)))
