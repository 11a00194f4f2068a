"""Both kinds of parallelism on models as torch exports them."""

import pytest
from support import compile_model, export
from support.blocks import collectives

MODELS = {
    "llama": {"family": "llama", "cache": True},
    "llama-attention-op": {"family": "llama", "cache": True, "opset": 23},
    "gpt2-legacy": {"family": "gpt2", "exporter": "legacy"},
    "phi3-legacy": {"family": "phi3", "exporter": "legacy"},
    "neox-legacy": {"family": "gpt_neox", "exporter": "legacy"},
    "bert-legacy": {"family": "bert", "exporter": "legacy"},
}
SIZES = [(2, 8, 3), (1, 13, 0), (3, 1, 5)]


@pytest.fixture(params=MODELS)
def model(request):
    return export(**MODELS[request.param])


def check_sizes(compiled, model):
    # The exporter gives RotaryEmbedding tables for one sequence, so the source takes no more.
    single = compiled.count("RotaryEmbedding")
    for batch, length, past in SIZES:
        compiled.check(model.feeds(1 if single else batch, length, past))


@pytest.mark.parametrize("ranks", [2, 8])
def test_tensor_parallel(tmp_path, model, ranks):
    compiled = compile_model(model, tmp_path, "tp-shard{vocabulary=false}", ranks=ranks)
    assert collectives(compiled) in (["all_reduce"] * 2, ["all_reduce"] * 4)
    assert all("vocabulary is off" in remark.message for remark in compiled.report.diagnostics)
    check_sizes(compiled, model)


@pytest.mark.parametrize(("strategy", "ranks"), [("gather", 3), ("ulysses", 2)])
def test_context_parallel(tmp_path, model, strategy, ranks):
    compiled = compile_model(model, tmp_path, f"cp-shard{{strategy={strategy}}}", ranks=ranks)
    # Keys and values that join a cache are gathered, so only queries and results are exchanged.
    exchanges = 4 if "past_key_0" in model.feeds() else 8
    assert collectives(compiled).count("all_to_all") == exchanges * (strategy == "ulysses")
    divided, _, total = compiled.report.summaries[-1].splitlines()[1].split()[:3]
    assert divided == total
    check_sizes(compiled, model)


def test_a_mesh_with_unequal_parts(tmp_path, model):
    compiled = compile_model(model, tmp_path, "tp-shard{ranks=3},cp-shard{ranks=2}")
    assert len(compiled.files) == 6
    check_sizes(compiled, model)
