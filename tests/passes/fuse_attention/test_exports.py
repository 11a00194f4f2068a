"""Fusion of real exports, alone and on either side of sharding."""

import pytest
import torch
from meshwright.api import load
from support.attention import kv_heads, ops
from support.compiling import compile_model
from support.exports import export
from support.torch_models import assert_matches, randn, saved


def left_padded(source, **sizes):
    feeds = source.feeds(batch=3, **sizes)
    feeds["attention_mask"][0, :-1] = 0
    feeds["attention_mask"][1] = 0
    return feeds


@pytest.mark.parametrize(
    ("family", "options", "heads"),
    [
        ("llama", {}, 4),
        ("llama", {"attention": "eager", "attention_bias": True}, 4),
        ("gpt2", {"exporter": "legacy"}, 8),
    ],
)
def test_left_padded_batches(family, options, heads, tmp_path):
    source = export(family, **options)
    compiled = compile_model(source, tmp_path, "fuse-attention,fuse-gqa")
    assert [kv_heads(op) for op in ops(compiled, "Attention")] == [heads, heads]
    assert not compiled.count("Softmax")
    assert not compiled.report.diagnostics
    compiled.check(left_padded(source))


def test_layers_share_one_mask(tmp_path):
    first, second = ops(compile_model(export("llama"), tmp_path, "fuse-attention"), "Attention")
    assert first.operands[3] is second.operands[3]


@pytest.mark.parametrize(
    ("pipeline", "ranks", "heads"),
    [
        ("fuse-gqa", None, 4),
        ("fuse-gqa,tp-shard", 2, 2),
        ("tp-shard,fuse-gqa", 2, 2),
        ("tp-shard,fuse-gqa", 3, "tp[2, 1, 1]"),
        ("fuse-gqa,tp-shard", 8, 1),
        ("tp-shard,fuse-gqa", 8, 1),
    ],
)
def test_cache_with_sharding(pipeline, ranks, heads, tmp_path):
    source = export("llama", cache=True)
    compiled = compile_model(source, tmp_path, pipeline, ranks=ranks)
    found = [(str(kv_heads(op)), op.input(4) is not None) for op in ops(compiled, "Attention")]
    assert found == [(str(heads), True)] * 2
    compiled.check(left_padded(source, length=4, past=0))
    compiled.check(left_padded(source, length=1, past=3))


def test_cache_with_a_divided_sequence(tmp_path):
    source = export("llama", cache=True)
    compiled = compile_model(source, tmp_path, "cp-shard,fuse-gqa", ranks=2)
    assert [op.input(4) is not None for op in ops(compiled, "Attention")] == [True, True]
    compiled.check(left_padded(source, length=5, past=0))
    compiled.check(left_padded(source, length=1, past=3))


def test_fusing_twice_changes_nothing(tmp_path):
    source = export("llama", cache=True)
    once = compile_model(source, tmp_path, "fuse-gqa,canonicalize")
    twice = compile_model(source, tmp_path, "fuse-gqa,fuse-gqa")
    assert str(once.model) == str(twice.model)


class SelfAttention(torch.nn.Module):
    """With `need_weights`, torch spells attention out at rank 3."""

    def __init__(self):
        super().__init__()
        self.inner = torch.nn.MultiheadAttention(16, 4, batch_first=True)

    def forward(self, x, padding):
        return self.inner(x, x, x, key_padding_mask=padding, need_weights=True)[0]


def test_torch_multihead_attention(tmp_path):
    torch.manual_seed(0)
    module = SelfAttention().eval()
    inputs = (randn(2, 5, 16), torch.tensor([[False] * 5, [True, True, False, False, False]]))
    model = load(saved(module, inputs, tmp_path))
    model.run("fuse-attention")
    kinds = [getattr(op, "kind", None) for op in model.module.walk()]
    assert (kinds.count("Attention"), kinds.count("Softmax")) == (1, 0)
    assert_matches(model, module, inputs, tmp_path)
