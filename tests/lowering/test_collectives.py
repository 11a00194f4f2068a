"""Collectives along any axis keep their meaning on axis 0."""

import itertools

import numpy as np
import pytest
from meshwright.api import MeshwrightError
from onnx import helper
from support import compile_model

X = np.arange(4 * 8 * 12, dtype=np.float32).reshape(4, 8, 12)


def typed(sizes, divided=None):
    dims = list(sizes)
    if divided is not None and dims[divided] != "?":
        dims[divided] = f"floordiv({dims[divided]}, 2)"
    return f"f32[{', '.join(dims)}]"


@pytest.mark.parametrize("sizes", ["ABC", "???"])
@pytest.mark.parametrize(("first", "second"), list(itertools.product(range(3), repeat=2)))
def test_all_to_all_moves_a_division_to_another_axis(tmp_path, sizes, first, second):
    sizes = [size if size == "?" else f"4*{size}" for size in sizes]
    text = f"""onnx.graph @main(%x: {typed(sizes)}) attributes {{mesh = {{cp = 2}}}} {{
      %a = collective.slice %x {{over = "cp", axis = {first}}} : {typed(sizes, first)}
      %b = collective.all_to_all %a {{over = "cp", split_axis = {second}, concat_axis = {first}}}
           : {typed(sizes, second)}
      %y = collective.all_gather %b {{over = "cp", axis = {second}}} : {typed(sizes)}
      onnx.return %y
    }}"""
    sent = [np.split(part, 2, second) for part in np.split(X, 2, first)]
    received = [np.concatenate([pieces[rank] for pieces in sent], first) for rank in range(2)]
    found = compile_model(text, tmp_path).run({"x": X})["y"]
    np.testing.assert_array_equal(found, np.concatenate(received, second))


def test_groups_on_a_mesh_of_two_axes(tmp_path):
    text = """onnx.graph @main(%x: f32[4, 8, 12]) attributes {mesh = {tp = 3, cp = 2}} {
      %a = collective.slice %x {over = "tp", axis = 2} : f32[4, 8, 4]
      %b = collective.slice %a {over = "cp", axis = 1} : f32[4, 4, 4]
      %c = collective.all_reduce %b {over = "tp", reduce = "max"} : f32[4, 4, 4]
      %d = collective.reduce_scatter %c {over = "cp", axis = 2} : f32[4, 4, 2]
      %y = collective.all_gather %d {over = "cp", axis = 2} : f32[4, 4, 4]
      %r = collective.broadcast %b {over = "tp", root = 1} : f32[4, 4, 4]
      %z = collective.broadcast %r {over = "cp", root = 1} : f32[4, 4, 4]
      onnx.return %y, %z
    }"""
    compiled = compile_model(text, tmp_path)
    found = compiled.run({"x": X})
    np.testing.assert_array_equal(found["y"], X[:, :4, 8:] + X[:, 4:, 8:])
    np.testing.assert_array_equal(found["z"], X[:, 4:, 4:8])
    assert compiled.plan["ranks"] == [f"m_tp3_cp2_rank{rank}.onnx" for rank in range(6)]
    attributes = (a for node in compiled.ranks[4].graph.node for a in node.attribute)
    groups = [helper.get_attribute_value(a) for a in attributes if a.name == "groups"]
    assert groups[:2] == [[3, 4, 5], [1, 4]]


def test_a_type_with_a_sharding_is_refused(tmp_path):
    text = """onnx.graph @main(%x: f32[4]) attributes {mesh = {tp = 2}} {
      %y = onnx.Relu %x : f32[4] shard<tp, 0 = [0:2 | 2:4] of 4>
      onnx.return %y
    }"""
    with pytest.raises(MeshwrightError, match="still has a sharding"):
        compile_model(text, tmp_path)
