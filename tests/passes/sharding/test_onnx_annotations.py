"""ONNX's own multi-device annotations are obeyed on import, and written on request."""

import numpy as np
import onnx
import onnx.parser
import onnx_ir
import pytest
from meshwright.api import MeshwrightError, load
from support import compile_model
from support.blocks import B, Net, S, collectives, stored
from support.random_layers import Layers
from support.regions import NestedLayers

UP, DOWN = (np.random.default_rng(n).standard_normal((12, 12), np.float32) for n in range(2))


def annotated(devices, *, axis=1, factors=((0, 2),), count=2, groups=None, name="up", stages=()):
    """Two matmuls, with a sharding on the first."""
    model = onnx.parser.parse_model("""<ir_version: 11, opset_import: ["" : 21]>
        g (float[B, 12] x) => (float[B, 12] y) {
            h = MatMul(x, up)
            a = Relu(h)
            y = MatMul(a, down)
        }""")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (UP, DOWN), ("up", "down")))
    model.configuration.add(name="gpus", num_devices=count)
    own = [node.device_configurations.add(configuration_id="gpus") for node in model.graph.node]
    spec = own[0].sharding_spec.add(tensor_name=name, device=devices)
    for key, members in (groups or {}).items():
        spec.index_to_device_group_map.add(key=key, value=members)
    for size, shards in factors:
        dim = spec.sharded_dim[0] if spec.sharded_dim else spec.sharded_dim.add(axis=axis)
        dim.simple_sharding.add(dim_value=size or None, num_shards=shards)
    for each, stage in zip(own, stages, strict=False):
        each.pipeline_stage = stage
    return model


@pytest.mark.parametrize(
    ("how", "parts"),
    [
        ({"devices": [1, 0], "axis": -1}, [UP[:, 6:], UP[:, :6]]),
        ({"devices": [0, 1, 2], "axis": 0, "factors": [(12, 3)], "count": 3}, np.split(UP, 3)),
        ({"devices": range(5), "factors": [(0, 5)], "count": 5}, np.array_split(UP, 5, 1)),
        ({"devices": [0, 1], "factors": [(6, 1), (2, 2)]}, [UP[:, ::2], UP[:, 1::2]]),
        ({"devices": [0, 0, 1], "factors": [(12, 3)]}, [UP[:, :8], UP[:, 8:]]),
        (
            {"devices": [-1, -2], "groups": {-1: [0, 1], -2: [2, 3]}, "count": 4},
            [UP[:, :6], UP[:, :6], UP[:, 6:], UP[:, 6:]],
        ),
        ({"devices": [-1], "groups": {-1: [0, 1]}, "factors": []}, [UP, UP]),
    ],
)
def test_each_device_gets_its_shard(tmp_path, how, parts):
    compiled = compile_model(annotated(**how), tmp_path, "tp-shard")
    for found, expected in zip(stored(compiled, "up"), parts, strict=True):
        np.testing.assert_array_equal(found, expected)
    compiled.check(B=3)


def test_stages_and_shards_are_obeyed_together(tmp_path):
    for stages, last in (((1, 1, 2), []), ((1, 2, 2), ["Relu"])):
        model = annotated([0, 1], count=4, stages=stages)
        compiled = compile_model(model, tmp_path, "tp-shard,pp-shard")
        assert compiled.plan["stages"] == [[0, 1], [2, 3]]
        assert [n.op_type for n in compiled.ranks[2].graph.node if n.op_type == "Relu"] == last
        compiled.check(B=3)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"devices": [0, 2]}, "no device 2 among 2"),
        ({"devices": [0, 1], "axis": 2}, "must name different axes"),
        ({"devices": [0, 1], "factors": [(12, 3)]}, "3 shards for 2 devices"),
        ({"devices": [0, 1], "factors": [(8, 2)]}, "has 12 elements, not 8"),
        ({"devices": [0, 1], "factors": [(12, 0)]}, "num_shards must be"),
        ({"devices": [0, 1], "factors": [(-12, 2), (-1, 1)]}, "dim_value is negative"),
        ({"devices": [-1, -2], "groups": {-1: [0, 1], -2: []}}, "no device holds shard 1"),
        ({"devices": [0, 1], "name": "down"}, "neither reads nor gives"),
    ],
)
def test_invalid_annotations_are_refused(tmp_path, how, message):
    with pytest.raises(MeshwrightError, match=message):
        compile_model(annotated(**how), tmp_path)


def test_a_tensor_on_some_devices_only_is_a_warning(tmp_path):
    onnx.save(annotated([0, 1], count=3), tmp_path / "m.onnx")
    [warning] = load(tmp_path / "m.onnx").warnings
    assert "is on 2 of 3 devices" in warning.message


def test_a_tensor_that_is_divided_on_two_axes_is_a_warning(tmp_path):
    model = annotated(range(4), count=4)
    [spec] = model.graph.node[0].device_configurations[0].sharding_spec
    spec.sharded_dim.add(axis=0).simple_sharding.add(num_shards=2)
    compiled = compile_model(model, tmp_path, "tp-shard", ranks=4)
    assert "is divided along several axes" in compiled.model.warnings[0].message
    compiled.check(B=3)


def test_the_written_form_is_what_onnx_ir_reads(tmp_path):
    plain = annotated([0, 1])
    for node in plain.graph.node:
        node.ClearField("device_configurations")
    compiled = compile_model(plain, tmp_path, "tp-shard{annotate}", ranks=3)
    compiled.check(B=2)
    model = onnx_ir.load(compiled.path)
    assert [(each.name, each.num_devices) for each in model.device_configurations] == [("tp", 3)]
    specs = [
        s for node in model.graph for c in node.device_configurations for s in c.sharding_specs
    ]
    found = {s.value.name: (s.sharded_dims[0].axis, s.device) for s in specs if s.sharded_dims}
    assert (found["up"], found["down"]) == ((1, (0, 1, 2)), (0, (0, 1, 2)))


@pytest.mark.parametrize("seed", range(12))
def test_what_is_written_can_be_read_and_obeyed(tmp_path, seed):
    text = (NestedLayers if seed % 3 == 0 else Layers)(seed).build((4, 6))
    name, ranks = "cp-shard" if seed % 4 == 1 else "tp-shard", 2 + seed % 2
    written = compile_model(text, tmp_path, name + "{annotate}", ranks=ranks)
    written.check(B=3, S=5, tolerance=1e-4)
    compile_model(written.path, tmp_path, name).check(B=3, S=5, tolerance=1e-4)


def stack():
    net = Net(x=[B, S, 16])
    x = net.x
    for _ in range(4):
        q, k = net.heads(net.linear(x, 16), 4), net.heads(net.linear(x, 8), 2)
        x = net.op("Add", x, net.linear(net.merge(net.attend(q, k, k)), 16))
    return net.text(x)


def matrices(compiled):
    graphs = (rank.graph for rank in compiled.ranks)
    return [{t.name: list(t.dims) for t in g.initializer if len(t.dims) == 2} for g in graphs]


def test_a_layout_survives_the_file(tmp_path):
    direct = compile_model(stack(), tmp_path, "tp-shard{ranks=3},pp-shard{shares=1,3}")
    pipeline = "tp-shard{ranks=3 annotate},pp-shard{shares=1,3 annotate}"
    written = compile_model(stack(), tmp_path, pipeline)
    again = compile_model(written.path, tmp_path, "tp-shard,pp-shard")
    assert (again.plan["stages"], collectives(again)) == (
        direct.plan["stages"],
        collectives(direct),
    )
    assert matrices(again) == matrices(direct)
    again.check(B=2, S=3, tolerance=1e-4)


@pytest.mark.parametrize("option", ["tp-shard{sequence", "cp-shard{balance", "cp-shard{cache"])
def test_a_layout_that_annotations_cannot_say_is_refused(tmp_path, option):
    net = Net(x=[2, 6, 8])
    with pytest.raises(MeshwrightError, match="annotations have no form for"):
        compile_model(net.text(net.mlp(net.x, 32)), tmp_path, option + " annotate}")


@pytest.mark.parametrize(("options", "is_used"), [("", True), (" ranks=2", False)])
def test_annotating_uses_the_ranks_that_were_asked_for(tmp_path, options, is_used):
    net = Net(x=[2, 6, 8])
    text = net.text(net.mlp(net.x, 48))
    compiled = compile_model(text, tmp_path, f"tp-shard{{annotate{options}}}", ranks=3)
    assert ("no pass used the 3 ranks" not in str(compiled.report)) == is_used
