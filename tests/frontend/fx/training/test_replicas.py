"""Sharded steps compute what whole ones do, in one process and under MPI."""

import json

import numpy as np
import pytest
import torch
from meshwright.api import MeshwrightError, Trainer, parse, training_step
from support.compiling import assert_close
from support.mpi import launch, needs_mpi
from support.training import Transformer, batches, token_loss, train_in_torch

STEP = """
onnx.graph @step(%g: f32[5, 3]) attributes {mesh = {dp = RANKS}, split = {g = {axis = 0, over = "dp", ranges = RANGES}}} {
  %w = memory.variable {role = "weight", value = random(f32, [5, 3], 1)} : f32[5, 3]
  %m = memory.variable {role = "optimizer"} : f32[5, 3]
  %row = onnx.Constant [1.0, -2.0, 3.0] : f32[3]
  %one = onnx.Constant 1.0 : f32[1, 1]
  %local = onnx.Mul %g, %w : f32[5, 3]
  %sum = collective.all_reduce %local {over = "dp", reduce = "REDUCE"} : f32[5, 3]
  %decayed = onnx.Mul %m, %row : f32[5, 3]
  %added = onnx.Add %decayed, %sum : f32[5, 3]
  %shifted = onnx.Add %added, %one : f32[5, 3]
  %m1 = memory.update %m, %shifted : f32[5, 3]
  %length = onnx.ReduceL2 %m1 : f32[1, 1]
  %mean = onnx.ReduceMean %m1 {keepdims = 0} : f32[]
  %sizes = onnx.Abs %w : f32[5, 3]
  %least = onnx.ReduceMin %sizes {keepdims = 0} : f32[]
  %unit = onnx.Div %m1, %length : f32[5, 3]
  %moved = onnx.Sub %w, %unit : f32[5, 3]
  %w1 = memory.update %w, %moved : f32[5, 3]
  onnx.return %mean, %least, %unit
}"""  # noqa: E501


def trained(folder, ranks, reduce, options):
    ranges = [[[5 * rank, 5 * rank + 5]] for rank in range(ranks)]
    text = STEP.replace("RANKS", str(ranks)).replace("RANGES", json.dumps(ranges))
    model = parse(text.replace("REDUCE", reduce))
    model.run(f"stream-memory{{{options}}}")
    gradients = np.random.default_rng(0).standard_normal((3, 5 * ranks, 3), np.float32)
    with Trainer(model.save(folder / "m.onnx"), threads=1) as trainer:
        return [trainer.step(g) for g in gradients][-1] | dict(sorted(trainer.state().items()))


@pytest.mark.parametrize(
    ("ranks", "reduce", "weights", "optimizer"),
    [
        (4, "sum", "on-chip", "sharded"),
        (4, "avg", "sharded", "on-chip"),
        (4, "max", "off-chip,consecutive:2", "consecutive:2"),
        (4, "avg", "consecutive:2", "off-chip,orthogonal:2"),
        (4, "sum", "none", "none"),
        (8, "avg", "orthogonal:2", "orthogonal:2"),
        (7, "sum", "sharded", "sharded"),  # The last two shards are all padding.
    ],
)
def test_sharding_changes_no_result(ranks, reduce, weights, optimizer, tmp_path):
    options = f"weights={weights},min-sharded:2 optimizer={optimizer},min-sharded:2"
    found = trained(tmp_path / "sharded", ranks, reduce, options)
    assert_close(found, trained(tmp_path / "whole", ranks, reduce, ""))


def test_a_plan_without_variables_cannot_train(tmp_path):
    model = parse("onnx.graph @m(%x: f32[2]) { %y = onnx.Neg %x : f32[2] onnx.return %y }")
    with pytest.raises(MeshwrightError, match="updates no variables"):
        Trainer(model.save(tmp_path / "m.onnx"))


SCRIPT = """
import numpy as np
from meshwright.api import Trainer
with Trainer("step.plan.json", threads=1) as trainer:
    losses = [trainer.step(ids, targets)["loss"] for ids, targets in np.load("data.npy")]
    [rank] = trainer.ranks
    np.savez(f"rank{rank}.npz", losses=losses, **trainer.weights())
"""


@needs_mpi
def test_four_processes_follow_torch_and_each_gets_the_whole_weights(tmp_path):
    module, data = Transformer(15, 3, 29), batches(3)  # Waiting processes spin.
    optimizer = torch.optim.Adam(module.parameters(), 1e-2)
    options = {"replicas": 4, "accumulation": 2, "max_grad_norm": 0.5}
    step = training_step(module, token_loss, optimizer, *data[0], **options)
    place = "off-chip,orthogonal:2,min-sharded:2"
    step.run(f"stream-memory{{optimizer={place} weights={place} accumulators={place}}}")
    step.save(tmp_path / "step.onnx")
    np.save(tmp_path / "data.npy", np.array(data))
    done = launch(tmp_path, 4, ["-c", SCRIPT])
    assert done.returncode == 0, done.stderr
    losses = np.float32(train_in_torch(module, token_loss, optimizer, data, 0.5))
    expected = {"losses": losses} | {n: p.detach().numpy() for n, p in module.named_parameters()}
    for rank in range(4):
        found = np.load(tmp_path / f"rank{rank}.npz")
        assert_close({name: found[name] for name in expected}, expected, 1e-4)
