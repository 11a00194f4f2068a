"""tp-shard on single blocks: the numbers, and what each rank stores."""

import numpy as np
import pytest
from meshwright.api import MeshwrightError, parse
from meshwright.base.dims import symbol
from meshwright.base.dtypes import DType
from meshwright.dialects.tensor.factors.indexing import FAR
from meshwright.ir.types import tensor
from support import compile_model
from support.blocks import B, Net, P, S, collectives, stored


def shard(text, folder, ranks=2, options=""):
    compiled = compile_model(text, folder, f"tp-shard{{{options}}}", ranks=ranks)
    compiled.check(B=2, S=5, P=3)
    return compiled


def shapes(compiled, name):
    return [array.shape for array in stored(compiled, name)]


def mlp(width=16):
    net = Net(x=[B, 8])
    return net.text(y=net.mlp(net.inputs[0], width))


def test_each_rank_holds_half_of_an_mlp(tmp_path):
    compiled = shard(mlp(), tmp_path)
    assert shapes(compiled, "up") == shapes(compiled, "down") == [(8, 8), (8, 8)]
    assert collectives(compiled) == ["all_reduce"]


def test_a_width_that_does_not_divide_gives_unequal_parts(tmp_path):
    assert shapes(shard(mlp(17), tmp_path, 3), "down") == [(6, 8), (6, 8), (5, 8)]


@pytest.mark.parametrize(("beta", "expected"), [(1.0, [100, 200]), (0.5, [50, 100])])
def test_a_gemm_adds_its_bias_once(tmp_path, beta, expected):
    net = Net(x=[1, 4])
    bias = net.constant([100, 200], DType.F32)
    text = net.text(y=net.op("Gemm", net.inputs[0], net.weight(4, 2, name="w"), bias, beta=beta))
    compiled = compile_model(text, tmp_path, "tp-shard{divide=w:0}")
    assert shapes(compiled, "w") == [(2, 2), (2, 2)]
    assert compiled.run({"x": np.zeros((1, 4), np.float32)})["y"].tolist() == [expected]


def cached_attention(heads, kv_heads, fused):
    past = [B, kv_heads, P, 4]
    net = Net(x=[B, S, 24], past_k=past, past_v=past)
    x, past_k, past_v = net.inputs
    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    q, k, v = (net.heads(net.linear(x, 4 * n, name, bias=True), n) for name, n in counts.items())
    if fused:
        y, k, v = net.create("Attention", [q, k, v, None, past_k, past_v], results=3).results
    else:
        k, v = net.concat([past_k, k], 2), net.concat([past_v, v], 2)
        y = net.attend(q, k, v, net.weight(heads, 1, 1, name="per_head"))
    return net.text(y=net.linear(net.merge(y), 24, "o", bias=True), k=k, v=v)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "queries", "keys"),
    [
        (8, 4, 2, [4, 4], [(0, 2), (2, 4)]),
        (8, 2, 4, [2, 2, 2, 2], [(0, 1), (0, 1), (1, 2), (1, 2)]),
        (9, 3, 2, [6, 3], [(0, 2), (2, 3)]),
        (9, 3, 4, [2, 1, 3, 3], [(0, 1), (0, 1), (1, 2), (2, 3)]),
        (7, 7, 3, [3, 2, 2], [(0, 3), (3, 5), (5, 7)]),
    ],
)
def test_heads_are_never_cut(tmp_path, fused, heads, kv_heads, ranks, queries, keys):
    compiled = shard(cached_attention(heads, kv_heads, fused), tmp_path, ranks)
    assert shapes(compiled, "q") == [(24, 4 * n) for n in queries]
    for name in ("past_k", "past_v", "k", "v"):
        assert compiled.plan["split"][name]["ranges"] == [[list(span)] for span in keys]
    assert collectives(compiled) == ["all_reduce"]
    compiled.check(B=1, S=1, P=0)


def test_one_kv_head_is_on_every_rank(tmp_path):
    compiled = shard(cached_attention(8, 1, fused=True), tmp_path)
    assert shapes(compiled, "q") == [(24, 16)] * 2
    assert compiled.plan["split"] == {}


def by_slices(net, qkv):
    edges = [(0, 32, 8), (32, 40, 2), (40, FAR, 2)]
    return [net.heads(net.op("Slice", qkv, [a], [b], [-1]), n) for a, b, n in edges]


def by_split(net, qkv):
    return [net.heads(piece, 4) for piece in net.split(qkv, 2, [16] * 3)]


def per_head(net, qkv):
    return net.split(net.heads(qkv, 4), 3, [4] * 3)


def heads_then_split(net, qkv):
    return net.split(net.heads(qkv, 12), 1, [8, 2, 2])


def per_group(net, qkv):
    groups = net.reshape(qkv, [B, S, 2, 6, 4])
    rows = [net.slice(groups, 3, 0, 4), *(net.op("Gather", groups, [i], axis=3) for i in (-2, -1))]
    flat = zip(rows, (8, 2, 2), strict=True)
    return [net.transpose(net.reshape(x, [B, S, n, 4]), [0, 2, 1, 3]) for x, n in flat]


@pytest.mark.parametrize(
    ("unpack", "ranks", "columns"),
    [
        *[(form, 2, 24) for form in (by_slices, by_split, per_head, heads_then_split, per_group)],
        *[(form, 4, 16) for form in (by_slices, heads_then_split, per_group)],
    ],
)
def test_fused_qkv(tmp_path, unpack, ranks, columns):
    net = Net(x=[B, S, 24])
    q, k, v = unpack(net, net.linear(net.inputs[0], 48, "qkv", bias=True))
    compiled = shard(net.text(y=net.linear(net.merge(net.attend(q, k, v)), 24)), tmp_path, ranks)
    assert shapes(compiled, "qkv") == [(24, columns)] * ranks
    assert collectives(compiled) == ["all_reduce"]


@pytest.mark.parametrize("interleaved", [False, True])
def test_fused_gate_and_up(tmp_path, interleaved):
    net = Net(x=[B, 8])
    both = net.linear(net.inputs[0], 32, "gate_up")
    if interleaved:
        gate, up = (net.op("Slice", both, [start], [FAR], [1], [2]) for start in (0, 1))
    else:
        gate, up = net.split(both, 1, [16, 16])
    compiled = shard(net.text(y=net.linear(net.op("Mul", net.op("Erf", gate), up), 8)), tmp_path)
    assert shapes(compiled, "gate_up") == [(8, 16)] * 2


def test_packed_heads_have_their_counts_divided(tmp_path):
    net = Net(x=[B, S, 16], positions=(DType.I64, [B, S]))
    x, positions = net.inputs
    tables = net.weight(8, 2), net.weight(8, 2)
    q, k = (
        net.op("RotaryEmbedding", net.linear(x, 4 * n, f"w{n}"), *tables, positions, num_heads=n)
        for n in (6, 3)
    )
    y = net.op("Attention", q, k, net.linear(x, 12), q_num_heads=6, kv_num_heads=3, is_causal=1)
    assert shapes(shard(net.text(y=net.linear(y, 16)), tmp_path), "w6") == [(16, 16), (16, 8)]


def spelled_norm(net, x):
    mean = net.op("ReduceMean", net.op("Mul", x, x), [-1])
    return net.op("Div", x, net.op("Sqrt", mean))


@pytest.mark.parametrize(
    ("norm", "reductions"),
    [
        (spelled_norm, 2),
        (lambda net, x: net.op("Div", x, net.op("ReduceL2", x, [-1])), 2),
        (lambda net, x: net.op("Div", x, net.op("ReduceMax", net.op("Abs", x))), 2),
        (lambda net, x: net.op("RMSNormalization", x, net.weight(17)), 2),
        (lambda net, x: net.op("LayerNormalization", x, net.weight(17), net.weight(17)), 3),
    ],
)
def test_a_norm_across_the_parts_reduces_its_statistic(tmp_path, norm, reductions):
    net = Net(x=[B, 8])
    hidden = norm(net, net.linear(net.inputs[0], 17, "up"))
    compiled = shard(net.text(y=net.linear(hidden, 8)), tmp_path)
    assert shapes(compiled, "up") == [(8, 9), (8, 8)]
    assert collectives(compiled) == ["all_reduce"] * reductions


def test_parallel_branches_share_one_all_reduce(tmp_path):
    net = Net(x=[B, 8])
    total = net.inputs[0]
    for _ in range(3):
        branch = net.linear(net.op("Tanh", net.linear(net.inputs[0], 16)), 8, bias=True)
        total = net.op("Add", total, branch)
    assert collectives(shard(net.text(y=total), tmp_path)) == ["all_reduce"]


def test_experts_are_mixed_before_they_are_reduced(tmp_path):
    net = Net(x=[S, 8], chosen=(DType.I64, [S, 2]), scores=[S, 2, 1, 1])
    x, chosen, scores = net.inputs
    up, down = (
        net.op("Gather", net.weight(*s, name=f"w{s[1]}"), chosen) for s in ((2, 8, 16), (2, 16, 8))
    )
    hidden = net.op("Relu", net.op("MatMul", net.reshape(x, [S, 1, 1, 8]), up))
    shares = net.op("Softmax", scores, axis=1)
    mixed = net.op("ReduceSum", net.op("Mul", net.op("MatMul", hidden, down), shares), [1])
    compiled = shard(net.text(y=mixed), tmp_path)
    assert shapes(compiled, "w8.1") == shapes(compiled, "w16.1") == [(8, 8)] * 2
    assert compiled.ranks[0].graph.node[-1].op_type == "DistCollective"


def test_a_low_rank_adapter_joins_its_block(tmp_path):
    net = Net(x=[B, 16])

    def adapted(x, width, name):
        detour = net.linear(net.linear(x, 2, f"{name}.a"), width, f"{name}.b")
        return net.op("Add", net.linear(x, width, name), detour)

    y = adapted(net.op("Relu", adapted(net.inputs[0], 32, "up")), 16, "down")
    compiled = shard(net.text(y=y), tmp_path)
    found = {name: shapes(compiled, name)[0] for name in ("up", "up.b", "down", "down.a")}
    assert found == {"up": (16, 16), "up.b": (2, 16), "down": (16, 16), "down.a": (16, 2)}


def test_a_projection_of_concatenated_branches_divides_each(tmp_path):
    net = Net(x=[B, 8])
    both = net.concat([net.linear(net.inputs[0], n, f"w{n}") for n in (8, 24)], 1)
    compiled = shard(net.text(y=net.linear(net.op("Relu", both), 8)), tmp_path)
    assert (shapes(compiled, "w8"), shapes(compiled, "w24")) == ([(8, 4)] * 2, [(8, 12)] * 2)


def tied_model():
    net = Net(ids=(DType.I64, [B, S]))
    table = net.weight(301, 8, name="table")
    hidden = net.op("Tanh", net.op("Gather", table, net.inputs[0]))
    return net.text(logits=net.op("MatMul", hidden, net.transpose(table, [1, 0])))


def test_a_tied_table_is_divided_and_stored_once(tmp_path):
    compiled = shard(tied_model(), tmp_path)
    assert shapes(compiled, "table") == [(151, 8), (150, 8)]
    assert [sum(len(t.dims) == 2 for t in r.graph.initializer) for r in compiled.ranks] == [1, 1]
    compiled.check({"ids": np.array([[0, 150, 151, 300, -1, -301]])})
    with pytest.raises(MeshwrightError, match="bounds"):
        compiled.run({"ids": np.array([[301]])})


def test_the_vocabulary_can_stay_whole(tmp_path):
    compiled = shard(tied_model(), tmp_path, options="vocabulary=false")
    assert shapes(compiled, "table") == [(301, 8)] * 2
    assert "divided nothing" in str(compiled.report)


def test_a_block_that_mixes_its_columns_stays_whole_with_a_reason(tmp_path):
    net = Net(x=[B, 8])
    hidden = net.op("Softmax", net.linear(net.inputs[0], 16, "up"))
    compiled = shard(net.text(y=net.linear(hidden, 8, "down")), tmp_path, options="vocabulary=0")
    assert "(with up.out): Softmax needs all 16 elements" in str(compiled.report)
    assert collectives(compiled) == []


def test_annotations_override_the_choice(tmp_path):
    assert shapes(shard(mlp(), tmp_path, options="replicate=up"), "up") == [(8, 16)] * 2
    rows_first = shard(mlp(), tmp_path, options="divide=up:0,down:1")
    assert (shapes(rows_first, "up")[0], shapes(rows_first, "down")[0]) == ((4, 16), (16, 4))
    assert collectives(rows_first) == ["all_reduce", "all_gather"]


def test_an_axis_annotation_takes_the_parts_that_its_block_needs(tmp_path):
    compiled = shard(cached_attention(9, 3, fused=False), tmp_path, options="divide=q:1")
    assert shapes(compiled, "q") == [(24, 24), (24, 12)]
    assert collectives(compiled) == ["all_reduce"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("divide=x:1,up:1", "x divided on axis 1 .*, but up divided on axis 1"),
        ("divide=up:1 replicate=up", "up whole .*, but up divided on axis 1"),
        ("divide=nothing:0", "no tensor of that name"),
        ("divide=up", "must be NAME:AXIS"),
        ("divide=up:2", "has no axis 2"),
        ("divide=up:0 ranks=9", "too few elements for 9 ranks"),
    ],
)
def test_impossible_annotations_are_errors(options, message):
    with pytest.raises(MeshwrightError, match=message):
        parse(mlp()).run(f"tp-shard{{{options}}}")


def test_a_divided_model_is_not_divided_again():
    model = parse(mlp())
    model.run("tp-shard")
    once = model.text()
    assert "already divided" in str(model.run("tp-shard"))
    assert model.text() == once
    with pytest.raises(MeshwrightError, match="already divided over 2 ranks"):
        model.run("tp-shard", ranks=4)


def test_all_ranks_use_one_draw_of_a_random_op(tmp_path):
    net = Net(x=[B, 8])
    noisy = net.op("Dropout", net.inputs[0], net.like(0.5, net.inputs[0]), net.constant(True))
    compiled = compile_model(net.text(noisy=noisy, y=net.mlp(noisy, 16)), tmp_path, "tp-shard")
    found = compiled.run({"x": np.ones((64, 8), np.float32)})
    assert collectives(compiled) == ["broadcast", "all_reduce"]
    assert 0 < np.count_nonzero(found["noisy"]) < 512
    plain = compile_model(mlp(), tmp_path).run({"x": found["noisy"]})
    np.testing.assert_allclose(found["y"], plain["y"], atol=1e-5)


def test_two_streams_that_share_one_attention(tmp_path):
    net = Net(a=[B, 3, 16], b=[B, 5, 16])
    q, k, v = (net.concat([net.heads(net.linear(x, 16), 4) for x in net.inputs], 2) for _ in "qkv")
    joint = net.merge(net.attend(q, k, v))
    y, z = (net.linear(net.slice(joint, 1, *span), 16) for span in ((0, 3), (3, 8)))
    compiled = shard(net.text(y=y, z=z), tmp_path)
    assert "6 column-parallel + 2 row-parallel" in str(compiled.report)


def test_experts_that_gather_their_own_rows_share_one_all_reduce(tmp_path):
    net = Net(x=[B, 8], first=(DType.I64, [B]), second=(DType.I64, [B]))
    x, *choices = net.inputs
    total = net.create("ConstantOfShape", [], results=[x.type]).results[0]
    for index, chosen in enumerate(choices):
        kind = tensor(DType.I64, [1, symbol(f"?{index}")])
        rows = net.transpose(net.create("NonZero", [chosen], results=[kind]).results[0], [1, 0])
        y = net.linear(net.op("Relu", net.linear(net.op("GatherND", x, rows), 16)), 8)
        total = net.op("ScatterND", total, rows, y, reduction="add")
    compiled = compile_model(net.text(y=total), tmp_path, "tp-shard")
    assert collectives(compiled) == ["all_reduce"]
    compiled.check(B=9)


def test_an_empty_slice_of_a_divided_value(tmp_path):
    net = Net(x=[B, 8])
    hidden = net.linear(net.inputs[0], 16, "up")
    nothing = net.op("ReduceSum", net.op("Slice", hidden, [4], [4], [1]), [1])
    y = net.op("Add", net.linear(hidden, 8), nothing)
    assert shapes(shard(net.text(y=y), tmp_path, options="divide=up:1"), "up") == [(8, 8)] * 2


def test_a_table_of_strings_is_no_embedding():
    net = Net(ids=(DType.I64, [B]))
    words = net.constant(np.array([["a", "b"]] * 4))
    assert "divided nothing" in str(
        parse(net.text(y=net.op("Gather", words, net.inputs[0]))).run("tp-shard")
    )


def test_more_ranks_than_heads_share_the_scores_and_divide_the_values(tmp_path):
    net = Net(x=[B, S, 16])
    q, k, v = net.split(net.reshape(net.linear(net.inputs[0], 48, "qkv"), [B, S, 6, 8]), 2, [2] * 3)
    y = net.merge(net.attend(*(net.transpose(x, [0, 2, 1, 3]) for x in (q, k, v))))
    compiled = shard(net.text(y=net.linear(y, 16, "o")), tmp_path, 4)
    assert (shapes(compiled, "qkv"), shapes(compiled, "o")) == ([(16, 24)] * 4, [(4, 16)] * 4)


@pytest.mark.parametrize("norm", [False, True])
def test_a_classifier_does_not_take_the_ends_of_the_last_blocks(tmp_path, norm):
    net = Net(x=[B, 8])
    first, second = (net.linear(net.linear(net.inputs[0], 8, name), 8) for name in "ab")
    hidden = net.op("Add", first, second)
    hidden = net.op("RMSNormalization", hidden, net.weight(8)) if norm else hidden
    compiled = shard(net.text(y=net.linear(hidden, 3)), tmp_path)
    assert shapes(compiled, "a") == shapes(compiled, "b") == [(8, 4)] * 2
    assert collectives(compiled) == ["all_reduce"]
