"""cp-shard on single blocks."""

import numpy as np
import pytest
from meshwright.base.dtypes import DType
from support import compile_model
from support.blocks import B, Net, P, S, collectives


def attention(length=S, *, cache=False, mask=None, **attributes):
    inputs = {"x": [B, length, 16]}
    if cache:
        inputs |= {"past_k": [B, 2, P, 4], "past_v": [B, 2, P, 4]}
    if mask is not None:
        inputs["mask"] = (mask, [B, 1, length, length + P if cache else length])
    net = Net(**inputs)
    q, k, v = (net.heads(net.linear(net.inputs[0], 4 * n), n) for n in (4, 2, 2))
    rest = [None if mask is None else net.inputs[-1], *(net.inputs[1:3] if cache else [])]
    y, *present = net.create("Attention", [q, k, v, *rest], attributes, 3 if cache else 1).results
    return net.text(y=net.linear(net.merge(y), 16), **dict(zip("kv", present, strict=False)))


@pytest.mark.parametrize("strategy", ["gather", "ulysses"])
@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("attributes", [{"is_causal": 1}, {"is_causal": 1, "left_window_size": 2}])
def test_causal_offsets_stay_right(tmp_path, strategy, cache, attributes):
    text = attention(cache=cache, **attributes)
    compiled = compile_model(text, tmp_path, f"cp-shard{{strategy={strategy}}}")
    assert ("all_to_all" in collectives(compiled)) == (strategy == "ulysses")
    for length, past in ((8, 3), (13, 0), (1, 3), (1, 0)):
        compiled.check(B=2, S=length, P=past)


@pytest.mark.parametrize("dtype", [DType.BOOL, DType.F32])
def test_a_mask_is_combined_with_causality(tmp_path, dtype):
    compiled = compile_model(attention(mask=dtype, is_causal=1), tmp_path, "cp-shard", ranks=3)
    generator = np.random.default_rng(0)
    mask = (generator.random((2, 1, 7, 7)) < 0.6) | np.eye(7, dtype=bool)
    compiled.check(
        {"x": generator.random((2, 7, 16), np.float32), "mask": mask.astype(dtype.numpy)}
    )


@pytest.mark.parametrize(("length", "ranks"), [(8, 2), (7, 2), (5, 4)])
def test_static_lengths(tmp_path, length, ranks):
    compiled = compile_model(attention(length, is_causal=1), tmp_path, "cp-shard", ranks=ranks)
    assert collectives(compiled) == ["all_gather"] * 3
    assert f"f32[B, {-(-length // ranks)}, 16]" in compiled.model.text()
    compiled.check(B=2)


def test_an_op_that_mixes_positions_gets_its_input_gathered(tmp_path):
    net = Net(x=[B, S, 8])
    running = net.op("CumSum", net.linear(net.inputs[0], 8), net.dims(1))
    compiled = compile_model(net.text(y=net.linear(running, 8)), tmp_path, "cp-shard")
    assert "its input is gathered: CumSum needs all S elements" in str(compiled.report)
    compiled.check(B=2, S=5)


def test_padding_positions_never_enter_a_sum(tmp_path):
    net = Net(x=[B, S, 8])
    mean = net.op("ReduceMean", net.linear(net.inputs[0], 8), [1])
    compile_model(net.text(y=mean), tmp_path, "cp-shard", ranks=4).check(B=2, S=5)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
def test_multi_device_attention(tmp_path, target, dtype):
    text = attention(8).replace("f32", dtype)
    compiled = compile_model(text, tmp_path, "cp-shard{strategy=tensorrt}", target=target)
    [node] = (node for node in compiled.ranks[0].graph.node if node.op_type == "Attention")
    sizes = [a.i for a in node.attribute if a.name == "nb_rank"]
    is_kept = (target, dtype) == ("tensorrt", "f16")
    assert (sizes, len(collectives(compiled))) == (([2], 1) if is_kept else ([], 3))
    compiled.check(B=2, tolerance=1e-5 if dtype == "f32" else 1e-2)


@pytest.mark.parametrize(
    ("text", "strategy", "reason"),
    [
        (attention(), "tensorrt", "a length that 3 ranks may not divide"),
        (attention(6, is_causal=1), "tensorrt", "has a mask or a cache"),
        (attention(), "ulysses", "has 4 heads, which 3 ranks do not divide"),
    ],
    ids=["length", "causal", "heads"],
)
def test_a_strategy_that_does_not_fit_falls_back(tmp_path, text, strategy, reason):
    compiled = compile_model(text, tmp_path, f"cp-shard{{strategy={strategy}}}", ranks=3)
    assert reason in str(compiled.report)
    compiled.check(B=2, S=7)


@pytest.mark.parametrize("order", [("tp", "cp"), ("cp", "tp")])
def test_each_collective_of_a_mesh_has_its_group(tmp_path, order):
    pipeline = ",".join(f"{axis}-shard{{ranks=2}}" for axis in order)
    compiled = compile_model(attention(cache=True, is_causal=1), tmp_path, pipeline)
    groups = {}
    for node in compiled.ranks[3].graph.node:
        found = {a.name: a for a in node.attribute}
        if node.op_type == "DistCollective":
            groups[found["collective_operation"].s.decode()] = list(found["groups"].ints)
    by_axis = dict(zip(order, ([2, 3], [1, 3]), strict=True))
    assert groups == {"all_reduce": by_axis["tp"], "all_gather": by_axis["cp"]}
    compiled.check(B=2, S=5, P=2)
