"""Layers other than plain attention divide by head, and so do the states that they keep."""

import json

import numpy as np
import pytest
from meshwright.api import Generator, load
from support.checkpoints import greedy, save

PROMPT = [5, 9, 31, 8, 77]


def divided(kind, ranks, folder, **changes):
    """The report and the plan, once the ranks have given transformers' logits."""
    reference = save(kind, folder / "checkpoint", **changes)
    model = load(folder / "checkpoint")
    report = str(model.run("tp-shard", ranks=ranks))
    plan = model.save(folder / "out" / "m.onnx")
    with Generator(plan) as generator:
        [completion] = generator.generate(PROMPT, max_new_tokens=6, logits=True)
    _, logits = greedy(reference, PROMPT, 6)
    np.testing.assert_allclose(completion.logits, logits, atol=1e-4 * np.abs(logits).max())
    return report, json.loads(plan.read_text())


@pytest.mark.parametrize(
    ("kind", "changes", "ranks", "all_reduces"),
    [
        ("recurrent", {"n_groups": 2}, 2, 3),
        ("recurrent", {"n_groups": 1}, 3, 5),  # The norm spans the ranks, which share B and C.
        ("delta_net", {}, 2, 5),  # Three key heads, each with two value heads.
        ("convolution", {}, 3, 5),
    ],
)
def test_every_state_is_held_in_parts(tmp_path, kind, changes, ranks, all_reduces):
    report, plan = divided(kind, ranks, tmp_path, **changes)
    assert "stays replicated" not in report
    assert f"collectives: 1 all_gather, {all_reduces} all_reduce" in report
    assert len(plan["split"]) == 2 * len(plan["generation"]["states"])


def test_latent_attention_divides_by_head_after_its_narrow_projections(tmp_path):
    report, plan = divided("latent", 3, tmp_path, intermediate_size=480)
    assert "2 blocks of 2 column-parallel + 1 row-parallel matmuls, in parts of 16:" in report
    assert "collectives: 1 all_gather, 5 all_reduce" in report
    assert not plan.get("split")  # Every head reads all of the latent cache.


def test_many_experts_in_bf16_share_one_all_reduce_and_need_no_sort(tmp_path):
    sizes = {"n_routed_experts": 72, "moe_intermediate_size": 32, "first_k_dense_replace": 0}
    save("latent", tmp_path, num_hidden_layers=1, **sizes)
    model = load(tmp_path, dtype="bf16")
    model.run("tp-shard", ranks=2)
    assert model.text().count("collective.all_reduce") == 3  # Table, attention and experts.
    assert model.text().count("onnx.TopK") == 3  # The router's own.
