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


def errors(output, target):
    """Each row's error, and a mask that keeps other numbers of rows in each part."""
    return (output - target).square().sum(1), target[:, 0] > 0.3


def masked(output, target):
    each, mask = errors(output, target)
    return (each * mask).sum() / mask.sum()


def masked_with_floor(output, target):
    each, mask = errors(output, target)
    return each @ mask.float() / mask.float().sum().clamp(min=5)


def normalised_mask(output, target):
    each, mask = errors(output, target)
    return (each * (mask / mask.sum())).sum()


def selected(output, target):
    each, mask = errors(output, target)
    return each[mask].mean()


def dice(output, target):
    p, q = output.sigmoid(), (target > 0).float()
    return (1 - 2 * (p * q).sum(0) / (p.sum(0) + q.sum(0))).mean()


def picked(output, target):
    output.max()  # What the loss does not use cannot spoil it.
    return -output.log_softmax(1)[torch.arange(len(target)), target.clamp(min=0)].mean()


EXACT = {
    "ignored": (lambda *pair: 2 * cross_entropy(*pair, label_smoothing=0.1).float(), CLASSES),
    "class weights": (nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.5])), CLASSES),
    "sum": (partial(mse_loss, reduction="sum"), Y),
    "divided sum": (sum_divided_in_place, Y),
    "bare sum and mean": (lambda a, b: (a - b).abs().sum() / 9 + (a * b / len(b)).mean(), Y),
    "masked": (masked, Y),
    "masked with a floor": (masked_with_floor, Y),
    "selected": (selected, Y),
    "root": (lambda a, b: mse_loss(a.T, b.T).sqrt(), Y),
    "pairs": (lambda a, b: (a - b).view(-1, 2, 3).prod(1).mean(), Y),
    "picked": (picked, CLASSES),
}
ON_REPLICAS = {
    "two terms": (lambda a, b: cross_entropy(a, b) + a.square().mean() / 10, CLASSES),
    "normalised mask": (normalised_mask, Y),
    "dice": (dice, Y),
}
LOSSES = EXACT | ON_REPLICAS


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ignored", {"replicas": 2, "accumulation": 3, "defer_reduction": True}),
        *((name, {"replicas": 3, "accumulation": 2}) for name in [*EXACT][1:]),
        *((name, {"replicas": 6}) for name in ("ignored", "masked", *ON_REPLICAS)),
    ],
)
def test_the_parts_combine_as_the_loss_reduces(name, options, tmp_path):
    follow(mlp(), *LOSSES[name], tmp_path, **options)


def test_a_penalty_on_the_weights_counts_once(tmp_path):
    class Penalised(nn.Sequential):
        def forward(self, x):
            return super().forward(x), self[0].weight.square().sum()

    def loss(outputs, target):
        return mse_loss(outputs[0].squeeze(), target.squeeze(), reduction="sum") + outputs[1]

    follow(Penalised(*mlp()), loss, Y, tmp_path, replicas=4, accumulation=3)


def test_code_may_skip_a_broadcast_for_a_single_row(tmp_path):
    def loss(output, target):
        shift = torch.ones(1, 3)
        return masked(output + (shift.expand(len(output), 3) if len(output) > 1 else shift), target)

    follow(mlp(), loss, Y, tmp_path, replicas=2, accumulation=6)


def test_a_batch_in_which_no_target_counts_has_no_gradients(tmp_path):
    module, target = mlp(), torch.full([12], -100)
    optimizer = SGD(module.parameters(), 0.1)
    step = training_step(module, cross_entropy, optimizer, X, target, accumulation=2)
    with Trainer(step.save(tmp_path / "step.onnx")) as trainer:
        assert np.isnan(trainer.step(X, target)["loss"])
        np.testing.assert_array_equal(trainer.weights()["0.weight"], module[0].weight.detach())


class FusedSum(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.shape = x.shape
        return x.sum()

    @staticmethod
    def backward(context, gradient):
        return gradient.expand(context.shape)


def written_into_a_view(a, b):
    a[:, 0] *= b.max()
    return a.mean()


MIXING = {
    "max over the rows": lambda a, b: (a - b).abs().max(),
    "matmul relates the rows": lambda a, b: (a @ b.T).logsumexp(1).mean(),
    "softmax works along": lambda a, b: (a.T.softmax(1).T * b).mean(),
    "roll works along": lambda a, b: mse_loss(a.roll(1, 0), b),
    "getitem relates the rows": lambda a, b: mse_loss(a[1:], b[:-1]),
    "chunk divides the rows": lambda a, b: torch.sub(*a.chunk(2)).sigmoid().mean(),
    "layer_norm works along": lambda a, b: mse_loss(nn.functional.layer_norm(a, a.shape), b),
    "mul computes with the numbers": lambda a, b: (a * Y[: len(a)]).mean(),
    "numbers of the rows": lambda a, b: (a.sum(1) * torch.arange(len(a))).mean(),
    "a sum or mean that has gradients": lambda a, b: mse_loss(a - a.mean(0), b),
    "another path": lambda a, b: sum(row.sum() for row in a),
    "an autograd.Function": lambda a, b: FusedSum.apply(a * b),
    "is neither a sum nor a mean": written_into_a_view,
}


@pytest.mark.parametrize("reason", MIXING)
def test_a_loss_that_mixes_rows_is_refused(reason):
    module = mlp()
    with pytest.raises(MeshwrightError, match=f"^error: the parts of the batch .*{reason}"):
        training_step(module, MIXING[reason], SGD(module.parameters()), X, Y, replicas=2)


@pytest.mark.parametrize("name", ON_REPLICAS)
def test_gradients_that_need_later_micro_batches_are_refused(name):
    module, (loss, target) = mlp(), ON_REPLICAS[name]
    with pytest.raises(MeshwrightError, match="use replicas in place of accumulation"):
        training_step(module, loss, SGD(module.parameters()), X, target, accumulation=2)


def test_the_parts_own_losses_are_averaged_on_request(tmp_path):
    module, loss = mlp(), MIXING["max over the rows"]
    options = {"replicas": 2, "accumulation": 2, "average_parts": True}
    step = training_step(module, loss, SGD(module.parameters(), 1), X, Y, **options)
    (expected := sum(map(loss, module(X).chunk(4), Y.chunk(4))) / 4).backward()
    with Trainer(step.save(tmp_path / "step.onnx")) as trainer:
        assert trainer.step(X, Y)["loss"] == pytest.approx(expected.item(), rel=1e-5)
        moved = (module[0].weight - module[0].weight.grad).detach()
        np.testing.assert_allclose(trainer.weights()["0.weight"], moved, atol=1e-6)


def test_batch_norm_on_a_part_is_warned_of():
    module = mlp(nn.BatchNorm1d(7))
    step = training_step(module, cross_entropy, SGD(module.parameters()), X, CLASSES, replicas=2)
    assert "each part's own rows" in step.warnings[0].message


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
