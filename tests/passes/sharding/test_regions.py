"""Divisions pass into, out of and round If, Loop and Scan, and the ranks run them in step."""

import numpy as np
import pytest
from meshwright.api import MeshwrightError
from meshwright.base.dims import symbol
from meshwright.base.dtypes import DType
from meshwright.ir.graph import graphs
from meshwright.ir.types import tensor
from support import compile_model
from support.blocks import B, Net, P, S, stored
from support.compiling import random_feeds
from support.regions import branch, collectives_by_depth, loop, scan

FLAG, COUNT = (DType.BOOL, []), (DType.I64, [])


def check_with(compiled, name, values):
    for value in values:
        feeds = random_feeds(compiled.reference, B=2, S=5, P=3)
        compiled.check(feeds | {name: np.array(value)}, tolerance=1e-4)


def merged_decoder():
    """Two copies of a layer, with and without a cache, that share their weights."""
    net = Net(x=[B, S, 12], past=[B, 3, P, 4], cached=FLAG)
    wq, wk, wo = (net.weight(12, 12, name=name) for name in ("wq", "wk", "wo"))

    def layer(*past):
        q, k = (net.heads(net.op("MatMul", net.x, w), 3) for w in (wq, wk))
        k = net.concat([*past, k], 2)
        return [net.op("MatMul", net.merge(net.attend(q, k, k)), wo), k]

    y, present = branch(net, net.cached, lambda: layer(net.past), layer)
    return net.text(y=y, present=present)


@pytest.mark.parametrize("ranks", [2, 3])
def test_both_branches_share_divided_weights_and_caches(tmp_path, ranks):
    compiled = compile_model(merged_decoder(), tmp_path, "tp-shard", ranks=ranks)
    assert collectives_by_depth(compiled) == [">all_reduce"] * 2
    assert set(compiled.plan["split"]) == {"past", "present"}
    assert sum(part.size for part in stored(compiled, "wk")) == 12 * 12
    check_with(compiled, "cached", [True, False])


def test_a_block_reaches_through_an_if(tmp_path):
    net = Net(x=[B, S, 8], flag=FLAG)
    h = net.linear(net.x, 32)
    [a] = branch(net, net.flag, lambda: [net.op("Relu", h)], lambda: [net.linear(net.x, 32)])
    compiled = compile_model(net.text(net.linear(a, 8)), tmp_path, "tp-shard")
    assert collectives_by_depth(compiled) == ["all_reduce"]
    check_with(compiled, "flag", [True, False])


def decoding_loop(write):
    """A loop that attends over a cache which it carries, and to which `write` adds each token."""
    net = Net(x=[B, 1, 12], past=[B, 3, 6, 4], count=COUNT)
    length = symbol("?0") if write is appended else 6

    def turn(counter, x, cache):
        q, k = (net.heads(net.linear(x, 12), 3) for _ in "qk")
        cache = write(net, cache, k, counter)
        return [net.constant(True), net.linear(net.merge(net.attend(q, cache, cache)), 12), cache]

    types = [net.x.type, tensor(DType.F32, [B, 3, length, 4])]
    y, present = loop(net, net.count, [net.x, net.past], turn, types)
    return net.text(y=y, present=present)


def appended(net, cache, k, _):
    return net.concat([cache, k], 2)


def scattered(net, cache, k, counter):
    return net.op("TensorScatter", cache, k, net.expand(counter, [B]), axis=2)


@pytest.mark.parametrize("write", [appended, scattered])
def test_a_loop_keeps_its_cache_in_parts(tmp_path, write):
    compiled = compile_model(decoding_loop(write), tmp_path, "tp-shard")
    assert collectives_by_depth(compiled) == [">all_reduce"]
    assert set(compiled.plan["split"]) == {"past", "present"}
    check_with(compiled, "count", [0, 1, 4])


def stacked_layers(form):
    net = Net(x=[B, S, 8])
    stacks = [net.weight(3, 8, 32, name="up"), net.weight(3, 32, 8, name="down")]

    def layer(x, up, down):
        return net.op("Add", x, net.op("MatMul", net.op("Tanh", net.op("MatMul", x, up)), down))

    def turn(counter, x, *carried):
        picked = (net.op("Gather", stack, counter) for stack in carried or stacks)
        return [net.constant(True), layer(x, *picked), *carried]

    if form == "scanned":
        return net.text(scan(net, [net.x], stacks, lambda *values: [layer(*values)])[0])
    states = [net.x, *stacks] if form == "carried" else [net.x]
    return net.text(loop(net, net.constant(3, DType.I64), states, turn)[0])


@pytest.mark.parametrize("form", ["scanned", "captured", "carried"])
def test_stacked_layers_are_divided(tmp_path, form):
    compiled = compile_model(stacked_layers(form), tmp_path, "tp-shard")
    assert collectives_by_depth(compiled) == [">all_reduce"]
    assert [part.shape for part in stored(compiled, "up")] == [(3, 8, 16)] * 2
    compiled.check(B=2, S=5, tolerance=1e-4)


@pytest.mark.parametrize("form", ["scanned", "captured"])
def test_the_sequence_stays_divided_round_a_loop(tmp_path, form):
    compiled = compile_model(stacked_layers(form), tmp_path, "cp-shard", ranks=3)
    assert collectives_by_depth(compiled) == ["all_gather"]
    compiled.check(B=2, S=5, tolerance=1e-4)


def test_ranks_agree_on_a_computed_condition(tmp_path):
    net = Net(x=[B, 8])

    def turn(_, x):
        y = net.op("Tanh", net.mlp(x, 32))
        return [net.op("Greater", net.op("ReduceMax", y, keepdims=0), net.number(0.05)), y]

    text = net.text(*loop(net, net.constant(5, DType.I64), [net.x], turn))
    compiled = compile_model(text, tmp_path, "tp-shard")
    assert collectives_by_depth(compiled) == [">all_reduce"] * 2
    compiled.check(B=3, tolerance=1e-4)


def test_random_values_are_shared_inside_a_divided_region(tmp_path):
    net = Net(x=[B, 8], flag=FLAG)

    def noisy():
        noise = net.create("RandomUniformLike", [net.x], results=[net.x.type]).results[0]
        return [net.mlp(noise, 32), noise]

    y, noise = branch(net, net.flag, noisy, lambda: [net.x, net.x])
    compiled = compile_model(net.text(y=y, noise=noise), tmp_path, "tp-shard")
    assert collectives_by_depth(compiled) == [">broadcast", ">all_reduce"]
    found = compiled.run({"x": np.zeros((3, 8), np.float32), "flag": np.array(True)})
    up, down = np.hstack(stored(compiled, "up")), np.vstack(stored(compiled, "down"))
    np.testing.assert_allclose(found["y"], np.maximum(found["noise"] @ up, 0) @ down, atol=1e-5)


def test_branches_that_disagree_on_a_sharding_are_refused(tmp_path):
    text = """onnx.graph @main(%x: f32[4], %flag: bool[]) attributes {mesh = {tp = 2}} {
      %y = onnx.If %flag : f32[4] region then_branch() {
        %a = collective.slice %x {over = "tp", axis = 0} : f32[4] shard<tp, 0 = [0:1 | 1:2] of 2 x 2>
        onnx.return %a
      } region else_branch() {
        onnx.return %x
      }
      onnx.return %y
    }"""  # noqa: E501
    with pytest.raises(MeshwrightError, match="shardings do not fit each other"):
        compile_model(text, tmp_path, "shard-localise")


@pytest.mark.parametrize("wrong", ["then_branch", "else_branch"])
def test_verification_runs_both_branches(tmp_path, wrong):
    compiled = compile_model(merged_decoder(), tmp_path, "tp-shard")
    compiled.model.verify()
    [op] = [op for op in graphs(compiled.model.module)[0].ops if op.regions]
    ops = op.named_regions[wrong].block.ops
    next(each for each in ops if each.kind == "collective.all_reduce").set_attr("reduce", "max")
    with pytest.raises(MeshwrightError, match="verification failed"):
        compiled.model.verify()


def test_a_loop_with_only_a_count_is_written_validly(tmp_path):
    net = Net(x=[B, 8], count=COUNT)
    [turns] = loop(net, net.count, [], lambda _: [net.constant(True), net.mlp(net.x, 32)])
    turns.owner.set_inputs([net.count])
    check_with(compile_model(net.text(turns), tmp_path, "tp-shard"), "count", [1, 3])


def test_ranks_agree_on_a_count_that_a_computed_condition_chose(tmp_path):
    net = Net(x=[B, 8], few=COUNT, many=COUNT)
    peak = net.op("ReduceMax", net.op("Exp", net.x), keepdims=0)
    is_large = net.op("Greater", peak, net.number(2))
    [count] = branch(net, is_large, lambda: [net.op("Abs", net.many)], lambda: [net.few])
    [y] = loop(net, count, [net.x], lambda _, x: [net.constant(True), net.mlp(x, 32)])
    compiled = compile_model(net.text(y), tmp_path, "tp-shard")
    assert collectives_by_depth(compiled) == ["all_reduce", ">all_reduce"]
    check_with(compiled, "many", [2])
