"""In-place ops, through views and on state."""

import pytest
import torch
from meshwright.api import MeshwrightError, load
from support.torch_models import Function, assert_matches, check, randn, saved

VIEWS = {
    "slice": lambda y: y[1:, :, 2:5],
    "step": lambda y: y[..., ::2],
    "select": lambda y: y[-1, 2],
    "permute": lambda y: y.permute(2, 0, 1)[1:3],
    "view": lambda y: y.view(12, 6)[5],
    "chunk": lambda y: y.chunk(3, 2)[1],
    "unbind": lambda y: y.unbind(1)[2],
    "diagonal": lambda y: y.diagonal(0, 1, 2),
    "one_copy_of_a_broadcast": lambda y: y[0].expand(3, 4, 6)[0],
    "one_of_overlapping_windows": lambda y: y.unfold(2, 3, 1)[:, :, 1],
    "narrow": lambda y: y.narrow(1, 1, 2),
    "narrow_from_the_end": lambda y: y.narrow(-1, -4, 3),
    "reshape_that_is_a_view": lambda y: y[:, :2].reshape(3, 12),
    "reshape_that_copies": lambda y: y[:, :2].reshape(6, 6),
    "contiguous_already": lambda y: y[1].contiguous(),
    "contiguous_copies": lambda y: y.mT.contiguous(),
    "to_the_same_type": lambda y: y.float(),
    "to_another_type": lambda y: y.double(),
    "to_with_copy": lambda y: y.to(torch.float32, copy=True),
    "clone": lambda y: y.clone(),
    "times_one": lambda y: y * 1,
    "detach": lambda y: y.detach(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_writes_pass_between_a_view_and_its_base_as_in_torch(name, tmp_path):
    def function(x):
        y = x + 1
        sibling, before, view = y.transpose(0, 1), y * 2, VIEWS[name](y)
        view.mul_(3)
        between = sibling + 0.5
        y.add_(10)
        return y, view, sibling, before, between

    inputs = (randn(3, 4, 6),)
    assert_matches(load(saved(Function(function), inputs, tmp_path)), function, inputs, tmp_path)


@pytest.mark.parametrize("name", ["slice", "narrow", "contiguous_already", "detach"])
def test_a_write_through_a_plain_view_leaves_no_scatter_to_block_sharding(name, tmp_path):
    def function(x):
        y = x + 1
        VIEWS[name](y.detach())[:, 1] = 2
        return y

    inputs = (randn(3, 4, 6),)
    model = load(saved(Function(function), inputs, tmp_path))
    assert "Scatter" not in str(model)
    assert_matches(model, function, inputs, tmp_path)


def test_assignment_forms(tmp_path):
    def function(x, rows):
        y, mask = torch.zeros(3, 4), x > 0
        y[0] = 1
        y[:, 1] = x[:, 2]
        y[rows, 2:] += x[:2, :2]
        y[mask] = -1
        mask &= y < 0
        half = x.half().add_(y)
        return y.unsqueeze_(0).clamp_(max=0.5), mask, half, x.clone().lt_(0)

    check(function, randn(3, 4), torch.tensor([2, 0]), folder=tmp_path, tolerance=1e-3)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(4.0))

    def forward(self, x):
        self.total[1:].add_(x[1:])
        return x.mul_(2) + self.total


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("archived", [False, True])
def test_updated_buffers_and_inputs_become_outputs(functional, archived, tmp_path):
    source = torch.export.export(Counter(), (torch.ones(4),))
    source = source.run_decompositions({}) if functional else source
    if archived:
        torch.export.save(source, source := tmp_path / "m.pt2")
    model = load(source)
    found = assert_matches(model, Counter(), (torch.ones(4),), tmp_path)
    assert found["total.updated"].tolist() == [0, 2, 3, 4]
    assert found["x.updated"].tolist() == [2, 2, 2, 2]
    assert "updates total" in model.warnings[0].message
    assert model.verify().error == 0


def test_batch_norm_in_training_updates_its_statistics(tmp_path):
    norm, x = torch.nn.BatchNorm1d(3), randn(5, 3)
    found = assert_matches(load(norm, (x,)), torch.nn.BatchNorm1d(3), (x,), tmp_path)
    norm(x)
    for name, value in norm.named_buffers():
        torch.testing.assert_close(torch.tensor(found[f"{name}.updated"]), value)


def test_a_write_through_an_einsum_view_is_refused():
    class Net(torch.nn.Module):
        def forward(self, x):
            y = x * 2
            torch.einsum("ab->ba", y).add_(1)
            return y

    with pytest.raises(MeshwrightError, match="einsum may share; clone it"):
        load(Net(), (torch.ones(2, 3),))
