"""Whole models."""

import pytest
import torch
import transformers
from meshwright.api import load
from meshwright.ir.graph import graphs
from support.torch_export import Positional, tiny_model
from support.torch_models import assert_matches, randn, saved
from torch import nn

DYNAMIC = torch.export.Dim.DYNAMIC


def kinds(model):
    return [op.kind for op in graphs(model.module)[0].ops]


@pytest.mark.skipif(
    torch.__version__ < "2.13", reason="2.10 traces for even halves of the size only"
)
def test_a_resnet_matches_at_another_size(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    resnet = transformers.ResNetForImageClassification(config)
    resnet(randn(4, 3, 32, 32) * 3 + 1)  # Gives the running statistics values that matter.
    shapes = ({0: DYNAMIC, 2: DYNAMIC, 3: DYNAMIC},)
    model = load(resnet.eval(), (randn(2, 3, 64, 64),), dynamic_shapes=shapes)
    assert_matches(model, resnet, (randn(3, 3, 45, 70),), tmp_path)


def test_a_decoder_keeps_its_attention_and_shards(tmp_path):
    decoder = Positional(tiny_model("llama", 96, {}, "sdpa"))
    ids, mask = torch.arange(30).reshape(3, 10), torch.ones(3, 10, dtype=torch.int64)
    mask[0, :4] = 0
    shapes = ({0: DYNAMIC, 1: DYNAMIC},) * 2
    model = load(saved(decoder, (ids[:2, :5].clone(), mask[:2, :5].clone()), tmp_path, shapes))
    assert kinds(model).count("Attention") == 2
    model.run("tp-shard", ranks=2)
    assert kinds(model).count("collective.all_reduce") >= 4
    assert_matches(model, decoder, (ids, mask), tmp_path)


class Experts(nn.Module):
    """Sorts tokens by expert, splits them, runs each expert and joins the results."""

    def __init__(self, routed):
        super().__init__()
        torch.manual_seed(0)
        self.routed, self.router = routed, nn.Linear(8, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 8)) for _ in range(4)
        )

    def forward(self, x):
        choice = self.router(x).argmax(-1)
        order = choice.argsort(stable=True)
        sizes = nn.functional.one_hot(choice, 4).sum(0).tolist() if self.routed else [2, 5, 1, 4]
        groups = zip(self.experts, x[order].split(sizes), strict=True)
        return torch.cat([expert(rows) for expert, rows in groups])[order.argsort()]


@pytest.mark.parametrize("routed", [False, True])
def test_experts_become_grouped_matmuls(routed, tmp_path):
    experts = Experts(routed)
    model = load(saved(experts, (randn(12, 8),), tmp_path))
    model.run("sink-split")
    assert kinds(model).count("tensor.grouped_matmul") == 2
    assert kinds(model).count("MatMul") == 1
    for x in (randn(12, 8, seed=3), torch.ones(12, 8)):
        assert_matches(model, experts, (x,), tmp_path)
