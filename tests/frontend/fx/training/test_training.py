"""Training follows single-process torch."""

from functools import partial

import numpy as np
import pytest
import torch
from meshwright.api import MeshwrightError, Trainer, VerificationError, training_step
from support.torch_models import randn
from support.training import Transformer, batches, token_loss, train_in_torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD, Adam, AdamW

LOSS_TOLERANCE, WEIGHT_TOLERANCE = 1e-5, 1e-4
"""Relative to the loss, and to each weight's largest element."""

ODD = {"width": 15, "heads": 3, "hidden": 29}


def sharded(*roles, domain="sharded"):
    return " ".join(f"{role}=off-chip,{domain},min-sharded:2" for role in roles)


def follow(module, loss, optimizer, data, folder, options, **step_options):
    """Train both ways and compare. Gives the step and the first replica's bytes of state."""
    step = training_step(module, loss, optimizer, *data[0], **step_options)
    if options is not None:
        step.run(f"stream-memory{{{options}}}")
    with Trainer(step.save(folder / "step.onnx"), threads=1) as trainer:
        losses = [trainer.step(*batch)["loss"] for batch in data]
        weights, held = trainer.weights(), trainer.state_bytes()[0]
        assert all(r.usage.peak <= (r.usage.budget or np.inf) for r in trainer.ranks.values())
    expected = train_in_torch(module, loss, optimizer, data, step_options.get("max_grad_norm"))
    np.testing.assert_allclose(losses, expected, rtol=LOSS_TOLERANCE)
    assert weights.keys() >= {name for name, p in module.named_parameters() if p.grad is not None}
    for name, found in weights.items():
        want = module.state_dict()[name].numpy()
        limit = WEIGHT_TOLERANCE * np.abs(want).max()
        np.testing.assert_allclose(found, want, rtol=0, atol=limit, err_msg=name)
    return step, held


SETUPS = {
    "plain": ({}, sharded("optimizer"), {}, 4),
    "accumulation": ({}, sharded("optimizer", "accumulators"), {"accumulation": 2}, 4),
    "deferred": ({}, sharded("optimizer"), {"accumulation": 2, "defer_reduction": True}, 4),
    "clipping": ({}, sharded("optimizer") + " phases=3", {"max_grad_norm": 0.5}, 4),
    "consecutive": ({}, sharded("optimizer", "weights", domain="consecutive:2"), {}, 2),
    "orthogonal": (ODD, sharded("optimizer", domain="orthogonal:2"), {"max_grad_norm": 0.5}, 2),
    "padding": (ODD, sharded("optimizer", "weights") + " phases=3 recompute=true", {}, 4),
    "budget": (
        ODD,
        sharded("optimizer", "weights", "accumulators") + " budget=24KiB",
        {"accumulation": 2, "max_grad_norm": 0.5},
        4,
    ),
}


@pytest.mark.parametrize("name", SETUPS)
def test_a_transformer_on_four_replicas_with_sharded_offloaded_adam(name, tmp_path):
    sizes, options, step_options, group = SETUPS[name]
    module = Transformer(**sizes)
    optimizer = Adam(module.parameters(), 1e-2)
    step, held = follow(
        module, token_loss, optimizer, batches(20), tmp_path, options, replicas=4, **step_options
    )
    shards = sum(-(-p.numel() // group) for p in module.parameters())
    assert held["optimizer"] == 2 * 4 * shards + 8  # Two moments, and the f64 step counter.
    assert step.text().count("reduce_scatter") == len(list(module.parameters()))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


DATA = [(randn(4, 5, seed=seed), randn(4, 3, seed=seed)) for seed in range(6)]
OPTIMIZERS = {
    "sgd": partial(SGD, lr=0.1, weight_decay=0.1, maximize=True),
    "momentum": partial(SGD, lr=0.1, momentum=0.9, dampening=0.3),
    "nesterov": partial(SGD, lr=0.1, momentum=0.9, nesterov=True),
    "adam": partial(Adam, lr=0.05, betas=(0.8, 0.5), weight_decay=0.1, amsgrad=True),
    "adamw": partial(AdamW, lr=0.05, weight_decay=0.3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_starts_and_resumes(name, tmp_path):
    module = mlp()
    groups = [{"params": module[0].parameters()}, {"params": [module[2].weight], "lr": 0.02}]
    module[2].bias.requires_grad_(False)
    optimizer = OPTIMIZERS[name](groups)
    follow(module, mse_loss, optimizer, DATA[:3], tmp_path, None)
    options = sharded("optimizer", "weights")
    follow(module, mse_loss, optimizer, DATA[3:], tmp_path, options, replicas=2)


def test_running_statistics_are_updated(tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv1d(5, 4, 1, bias=False), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(4, 3)
    module = nn.Sequential(nn.Unflatten(1, (5, 1)), *layers)
    step, _ = follow(module, mse_loss, SGD(module.parameters(), 0.1), DATA, tmp_path, "phases=2")
    assert '"2.running_var"' in step.text()


def test_dropout_draws_a_new_mask_that_the_gradient_shares(tmp_path):
    module, x = nn.Sequential(nn.Linear(1, 4000, bias=False), nn.Dropout(0.25)), torch.ones(1, 1)
    nn.init.zeros_(module[0].weight)
    step = training_step(module, torch.sum, SGD(module.parameters(), 0.75), x)
    with Trainer(step.save(tmp_path / "step.onnx")) as trainer:
        trainer.step(x)
        first, loss = trainer.weights()["0.weight"], trainer.step(x)["loss"]
        second = trainer.weights()["0.weight"] - first
    assert first.mean() == pytest.approx(-0.75, abs=0.06)
    assert not np.array_equal(first, second)
    assert loss == pytest.approx(-(first * second).sum() / 0.75, rel=1e-3)


def test_verification_sees_a_wrong_update(tmp_path):
    def step(rate):
        options = {"replicas": 2, "accumulation": 2, "max_grad_norm": 1}
        return training_step(module, mse_loss, SGD(module.parameters(), rate), *DATA[0], **options)

    module = mlp()
    right = step(0.1)
    right.run(f"stream-memory{{{sharded('weights')}}}")
    assert right.verify().errors.keys() == {"loss", "grad_norm"}
    with pytest.raises(VerificationError, match="step 2"):
        right.verify(step(0.2).save(tmp_path / "wrong.onnx"))


def test_the_learning_rate_can_follow_a_schedule(tmp_path):
    module = mlp()
    optimizer = AdamW(module.parameters(), 0.05)
    with Trainer(
        training_step(module, mse_loss, optimizer, *DATA[0]).save(tmp_path / "s.onnx")
    ) as t:
        for scale, (x, target) in zip((0.1, 2), DATA, strict=False):
            t.step(input=x, target=target, lr_scale=scale)
            optimizer.param_groups[0]["lr"] = 0.05 * scale
            train_in_torch(module, mse_loss, optimizer, [(x, target)])
        state = t.state()
    np.testing.assert_allclose(state["0.weight"], module[0].weight.detach(), atol=1e-6)
    moment = optimizer.state[module[0].weight]["exp_avg"]
    np.testing.assert_allclose(state["0.weight.exp_avg"], moment, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"replicas": 3}, "use a multiple of 3"),
        ({"max_grad_norm": 0}, "must be positive"),
        ({"loss": torch.sub}, "must be one number"),
        ({"optimizer": torch.optim.RMSprop(mlp().parameters())}, "RMSprop is not supported"),
        ({"optimizer": SGD(mlp().parameters())}, "holds none of the parameters"),
    ],
)
def test_refusals_say_why(change, message):
    module, (x, target) = mlp(), DATA[0]
    given = {"loss": mse_loss, "optimizer": SGD(module.parameters())} | change
    with pytest.raises(MeshwrightError, match=message):
        training_step(module, inputs=x, targets=target, **given)


def test_a_module_that_changes_before_saving_is_noticed(tmp_path):
    module, data = Transformer(), batches(1)
    optimizer = SGD(module.parameters(), 0.1)
    step = training_step(module, token_loss, optimizer, *data[0])
    train_in_torch(module, token_loss, optimizer, data)
    with pytest.raises(MeshwrightError, match="has changed since it was loaded"):
        step.save(tmp_path / "step.onnx")
