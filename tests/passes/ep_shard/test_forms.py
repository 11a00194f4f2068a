"""Each form of `ep-shard` gives the source's results, whatever the routing."""

import numpy as np
import pytest
from meshwright.api import MeshwrightError, load
from support import assert_close, compile_model, opt_tool
from support.blocks import collectives
from support.experts import HIDDEN, SPELLINGS, WIDTH, block, gathered, mixture, routings
from support.ir import mixture_of_experts
from support.onnx_models import saved

FORMS = {
    "all-reduce": "ep-shard",
    "gather": "cp-shard{over=ep},ep-shard",
    "all-to-all": "cp-shard{over=ep},ep-shard{exchange=all-to-all}",
}
COLLECTIVES = {
    "all-reduce": ["all_reduce"],
    "gather": ["reduce_scatter"],
    "all-to-all": ["all_to_all"] * 3,
}
"""Those of a block, apart from all-gathers."""


def checked(model, folder, pipeline, ranks=None, *sizes):
    compiled = compile_model(model, folder, pipeline, ranks=ranks)
    for feeds in routings(*sizes):
        compiled.check(feeds)
    return compiled


def experts_held(compiled):
    """How many experts' matrices each rank stores."""
    tensors = (rank.graph.initializer for rank in compiled.ranks)
    return [sum(list(t.dims) == [WIDTH, HIDDEN] for t in each) for each in tensors]


def with_shared_expert(experts=5):
    body = gathered(experts).replace("y = ", "routed = ")
    shared = "s1 = MatMul(x, wide)  s2 = Relu(s1)  s3 = MatMul(s2, narrow)  s4 = Add(s3, offset)"
    body += f" {shared}  skip = Add(x, routed)  y = Add(skip, s4)"
    return block(body, experts, wide=(WIDTH, 96), narrow=(96, WIDTH), offset=(WIDTH,))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("experts", "choices", "ranks"), [(4, 1, 2), (5, 2, 3), (4, 3, 4)])
def test_no_routing_loses_a_token(form, experts, choices, ranks, tmp_path):
    model = mixture("gathered", experts, choices)
    compiled = checked(model, tmp_path, FORMS[form], ranks, experts, choices)
    assert [each for each in collectives(compiled) if each != "all_gather"] == COLLECTIVES[form]
    assert not compiled.report.diagnostics
    assert sum(experts_held(compiled)) == experts


def test_every_spelling_in_every_form(sweep, tmp_path):
    cases = [(spelling, form) for spelling in SPELLINGS for form in FORMS]
    for spelling, form in sweep.sample(cases, 7):
        with sweep.trying(f"{spelling}, {form}"):
            compiled = checked(mixture(spelling), tmp_path, FORMS[form], 2)
            assert experts_held(compiled) == [3, 2]
            sweep.count("right")


@pytest.mark.parametrize("form", FORMS)
def test_a_shared_expert_and_its_bias_count_once(form, tmp_path):
    checked(with_shared_expert(), tmp_path, FORMS[form], 3)


def test_on_one_axis_the_shared_expert_joins_the_all_reduce(tmp_path):
    compiled = checked(with_shared_expert(), tmp_path, "ep-shard{over=tp},tp-shard", 2)
    assert collectives(compiled) == ["all_reduce"]
    assert experts_held(compiled) == [3, 2]
    assert [WIDTH, 48] in [list(t.dims) for t in compiled.ranks[0].graph.initializer]
    assert not compiled.report.diagnostics


def test_under_tp_shard_biases_do_not_hold_the_all_reduce_back(tmp_path):
    body = gathered(5).replace("n = Squeeze(m, axis2)  out = Add(n, b2)", "")
    body = body.replace(
        "s = Unsqueeze",
        """n = Reshape(m, rows)  keys = Reshape(chosen, flat)  b = Gather(down_bias, keys)
        biased = Add(n, b)  out = Reshape(biased, by_choice)  s = Unsqueeze""",
    )
    compiled = checked(block(body, rows=np.array([-1, WIDTH])), tmp_path, "tp-shard", 2)
    [line] = (line for line in str(compiled.model).splitlines() if "collective." in line)
    assert f"f32[T, {WIDTH}]" in line


def test_uneven_experts_are_named_in_the_warning_of_tp_shard(tmp_path):
    compiled = compile_model(with_shared_expert(4), tmp_path, "ep-shard{over=tp},tp-shard", ranks=3)
    [warning] = compiled.report.diagnostics
    assert "the experts (16.8 KiB), of which a rank holds 50%" in warning.message


@pytest.mark.parametrize("pipeline", ["ep-shard,tp-shard", "tp-shard,ep-shard"])
def test_on_two_axes_each_expert_is_divided_too(pipeline, tmp_path):
    compiled = checked(with_shared_expert(), tmp_path, pipeline, 2)
    tensors = (rank.graph.initializer for rank in compiled.ranks)
    halves = [sum(list(t.dims) == [WIDTH, HIDDEN // 2] for t in each) for each in tensors]
    assert sorted(halves) == [4, 4, 6, 6]  # Two matrices for each expert.


def test_a_nan_in_the_rows_of_other_ranks_does_not_spread(tmp_path):
    """A rank gives foreign rows zeros, of which the logarithm times 0 is NaN."""
    body = gathered(5).replace("out = Add(n, b2)", "size = Abs(n)  l = Log(size)  out = Mul(n, l)")
    checked(block(body), tmp_path, "ep-shard", 2)


def test_groups_of_fixed_sizes_are_placed_too(tmp_path):
    compiled = compile_model(mixture_of_experts([3, 0, 4, 1]), tmp_path, "ep-shard")
    assert collectives(compiled) == ["all_reduce"]
    compiled.check()


@pytest.mark.parametrize(
    "pipeline", ["quantize{format=int4},ep-shard", "ep-shard,quantize{format=int4}"]
)
def test_quantized_experts_are_the_same_in_either_order(pipeline, tmp_path):
    whole = compile_model(mixture("gathered"), tmp_path, "quantize{format=int4}")
    compiled = compile_model(mixture("gathered"), tmp_path, pipeline)
    for feeds in routings():
        np.testing.assert_allclose(compiled.run(feeds)["y"], whole.run(feeds)["y"], atol=1e-5)


def test_every_spelling_is_sparse_when_quantized_first(sweep, tmp_path):
    """`quantize` leaves the weight of an Einsum that sums over two of its axes."""
    for spelling in sweep.sample(sorted(SPELLINGS.keys() - {"one_einsum"}), 2):
        with sweep.trying(spelling):
            model, feeds = mixture(spelling), next(routings())
            late = compile_model(model, tmp_path, "fuse-experts,quantize{format=int4}")
            early = compile_model(model, tmp_path, "quantize{format=int4},ep-shard")
            assert (early.count("DistCollective"), early.count("If")) == (1, 6)
            assert_close(early.run(feeds), late.run(feeds))
            sweep.count("right")


def test_fewer_experts_than_ranks_stay_with_the_reason(tmp_path):
    compiled = checked(mixture("gathered", 2, 1), tmp_path, "ep-shard", 3, 2, 1)
    remark, warning = (each.message for each in compiled.report.diagnostics)
    assert "2 experts cannot be shared out among 3 ranks" in remark
    assert "divided nothing" in warning


def test_the_same_axis_needs_ep_shard_first(tmp_path):
    compiled = checked(mixture("gathered"), tmp_path, "tp-shard,ep-shard{over=tp}", 2)
    assert any("put ep-shard first" in each.message for each in compiled.report.diagnostics)


def test_the_same_axis_has_one_size(tmp_path):
    model = load(saved(mixture("gathered"), tmp_path))
    with pytest.raises(MeshwrightError, match="already divided over 2 ranks"):
        model.run("ep-shard{over=tp ranks=2},tp-shard{ranks=4}")


def test_the_summary_and_the_report_show_the_experts(tmp_path):
    source, page = saved(mixture("gathered"), tmp_path), tmp_path / "report.html"
    outcome = opt_tool(source, "--pass=ep-shard", "--ranks=3", "--report", page)
    assert "1 block of 5 experts, 1 or 2 on each rank, with an all-reduce" in outcome.err
    assert "0 to 1, 2 to 3, 4" in page.read_text()


def test_unequal_counts_keep_to_a_memory_schedule(tmp_path):
    checked(mixture("gathered"), tmp_path, "ep-shard,stream-memory{budget=1MiB}", 2)
