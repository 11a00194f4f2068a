"""A step gives torch's gradients on the whole batch, or is refused."""

from functools import partial

import numpy as np
import pytest
import torch
from meshwright.api import MeshwrightError, Trainer, training_step
from support.torch_models import randn
from support.training import train_in_torch
from torch import nn
from torch.nn.functional import cross_entropy, huber_loss, mse_loss
from torch.optim import SGD

X, Y = randn(12, 5), randn(12, 3, seed=1)
CLASSES = torch.tensor([-100, -100, 0, -100, 1, 2, 2, 2, -100, 1, 0, 0])
"""In parts of two rows, the first has no target that counts."""


def mlp(activation=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), activation or nn.Tanh(), nn.Linear(7, 3))


def follow(module, loss, target, folder, **options):
    optimizer = SGD(module.parameters(), 0.02, momentum=0.9)
    step = training_step(module, loss, optimizer, X, target, **options)
    step.run("stream-memory{optimizer=off-chip,sharded,min-sharded:2}")
    with Trainer(step.save(folder / "step.onnx"), threads=1) as trainer:
        losses, weights = [trainer.step(X, target)["loss"] for _ in range(3)], trainer.weights()
    expected = train_in_torch(module, loss, optimizer, [(X, target)] * 3)
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    for name, parameter in module.named_parameters():
        np.testing.assert_allclose(weights[name], parameter.detach(), atol=1e-6, err_msg=name)


def sum_divided_in_place(output, target):
    loss = mse_loss(output, target, reduction="sum")
    loss /= len(target)
    return loss


LOSSES = {
    "ignored": (lambda *pair: 2 * cross_entropy(*pair, label_smoothing=0.1).float(), CLASSES),
    "class weights": (nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.5])), CLASSES),
    "sum": (partial(mse_loss, reduction="sum"), Y),
    "divided sum": (sum_divided_in_place, Y),
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ignored", {"replicas": 6}),
        ("ignored", {"replicas": 2, "accumulation": 3, "defer_reduction": True}),
        *((name, {"replicas": 3, "accumulation": 2}) for name in [*LOSSES][1:]),
    ],
)
def test_the_parts_combine_as_the_loss_reduces(name, options, tmp_path):
    follow(mlp(), *LOSSES[name], tmp_path, **options)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Reversal(nn.Module):
    def forward(self, x):
        return Reverse.apply(x)


def test_a_function_keeps_its_own_backward(tmp_path):
    follow(mlp(Reversal()), cross_entropy, CLASSES, tmp_path, replicas=2)


def test_ops_without_a_converter_are_decomposed(tmp_path):
    follow(mlp(nn.Mish()), huber_loss, Y, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, o: m[0].weight.register_hook(torch.neg), "0.weight has a gradient hook"),
        (lambda m, o: o.add_param_group({"params": nn.Parameter(Y)}), "not among the parameters"),
        (lambda m, o: torch.optim.lr_scheduler.LambdaLR(o, lambda n: n / 10), "rate to 0"),
    ],
)
def test_what_the_step_would_miss_is_refused(change, message):
    module = mlp()
    change(module, optimizer := SGD(module.parameters(), 0.1))
    with pytest.raises(MeshwrightError, match=message):
        training_step(module, mse_loss, optimizer, X, Y)


def test_a_failed_step_never_leaks_into_the_next(tmp_path):
    module, ids = nn.Embedding(5, 3), torch.arange(12) % 5
    step = training_step(module, mse_loss, SGD(module.parameters(), 0.1), ids, Y, accumulation=2)
    with Trainer(step.save(tmp_path / "step.onnx")) as trainer:
        with pytest.raises(MeshwrightError, match="has 6 rows, but a step takes 12"):
            trainer.step(ids[:6], Y[:6])
        with pytest.raises(MeshwrightError, match="convert it to float32"):
            trainer.step(ids, Y.double())
        with pytest.raises(MeshwrightError, match="out of data bounds"):
            trainer.step(torch.cat([ids[:6], ids[6:] + 5]), Y)
        with pytest.raises(MeshwrightError, match="an earlier step failed"):
            trainer.step(ids, Y)
        np.testing.assert_array_equal(trainer.weights()["weight"], module.weight.detach())


def test_a_batch_may_be_bf16_and_require_gradients(tmp_path):
    module, x, y = mlp().bfloat16(), X.bfloat16().requires_grad_(), Y.bfloat16()
    step = training_step(module, mse_loss, SGD(module.parameters(), 0.1), x, y)
    with Trainer(step.save(tmp_path / "step.onnx")) as trainer:
        assert trainer.step(x, y)["loss"] == pytest.approx(mse_loss(module(x), y).item(), rel=2**-6)
