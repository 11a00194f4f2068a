"""Loops that look up each expert's tokens, as torch writes them."""

import numpy as np
import pytest
import torch
from support import assert_close, compile_model
from support.ir import kinds
from torch import nn

EXPERTS, WIDTH = 3, 8


def with_index_add(experts, x, shares, chosen):
    y, masks = torch.zeros_like(x), nn.functional.one_hot(chosen, EXPERTS).permute(2, 1, 0)
    for number, expert in enumerate(experts):
        slots, tokens = torch.where(masks[number])
        y = y.index_add(0, tokens, expert(x[tokens]) * shares[tokens, slots, None])
    return y


def with_increments(experts, x, shares, chosen):
    y = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        tokens, slots = torch.where(chosen == number)
        y[tokens] += shares[tokens, slots, None] * expert(x[tokens])
    return y


def with_boolean_indices(experts, x, shares, chosen):
    rows, numbers = x.repeat_interleave(2, 0), chosen.reshape(-1)
    y = torch.zeros_like(rows)
    for number, expert in enumerate(experts):
        y[numbers == number] = expert(rows[numbers == number])
    return (y.view(-1, 2, WIDTH) * shares[..., None]).sum(1)


class Mixture(nn.Module):
    def __init__(self, loop, renumber=lambda chosen: chosen):
        super().__init__()
        torch.manual_seed(0)
        self.loop, self.renumber, self.router = loop, renumber, nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        return self.loop(self.experts, x, shares, self.renumber(chosen))


def exported(model, path):
    x = torch.randn(6, WIDTH)
    if path.suffix == ".onnx":
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "T"}}}
        torch.onnx.export(model, (x,), path, dynamo=False, opset_version=18, **names)
    else:
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        torch.export.save(torch.export.export(model, (x,), dynamic_shapes=shapes), path)
    return path


@pytest.mark.parametrize(
    ("loop", "name"),
    [
        (with_index_add, "m.onnx"),
        (with_index_add, "m.pt2"),
        (with_increments, "m.onnx"),
        (with_boolean_indices, "m.pt2"),
    ],
)
def test_the_loop_becomes_a_routed_matmul(loop, name, tmp_path):
    model = Mixture(loop).eval()
    compiled = compile_model(exported(model, tmp_path / name), tmp_path, "fuse-experts")
    assert (kinds(compiled.model)["tensor.routed_matmul"], compiled.count("NonZero")) == (1, 0)
    x = np.random.default_rng(0).standard_normal((9, WIDTH), np.float32)
    [found] = compiled.run({"x": x}).values()
    assert_close({"y": found}, {"y": model(torch.from_numpy(x)).detach().numpy()})


def test_increments_of_a_token_that_may_be_named_twice_stay(tmp_path):
    model = Mixture(with_increments, lambda chosen: chosen.clamp(max=1)).eval()
    compiled = compile_model(exported(model, tmp_path / "m.onnx"), tmp_path, "fuse-experts")
    assert compiled.count("NonZero") == EXPERTS
