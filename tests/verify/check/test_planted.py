"""Right plans pass, and every planted fault that shows in the graphs is found."""

import pytest
from faults import faults
from meshwright.api import MeshwrightError
from meshwright.verify.check import check_plan
from support import compile_model, export
from support.experts import mixture

MESH = "tp-shard{ranks=2},cp-shard{ranks=2}"
REDUCTIONS = {"dropped all-reduce", "doubled all-reduce", "wrong group", "swapped shards"}


def decoder():
    return export("llama", attention="eager", attention_bias=True)


@pytest.mark.parametrize(
    ("source", "pipeline", "kinds"),
    [
        (decoder, MESH, {"doubled bias", "shifted mask", "wrong attention scale"}),
        (
            decoder,
            "tp-shard,quantize{format=int8 activations=dynamic}",
            {"wrong dequantization scale"},
        ),
        (lambda: mixture("gathered", experts=4), "ep-shard", {"wrong expert offset"}),
    ],
)
def test_planted_faults_are_found(source, pipeline, kinds, tmp_path):
    plan = compile_model(source(), tmp_path, pipeline).path
    assert check_plan(plan).doubts == []
    planted = [fault for fault in faults(plan, sites=["middle", "last"]) if fault.in_graphs]
    assert {fault.kind for fault in planted} >= kinds | REDUCTIONS
    for number, fault in enumerate(planted):
        with pytest.raises(MeshwrightError, match=r"rank \d") as caught:
            check_plan(fault.plant(tmp_path / str(number)))
        assert caught.value.place.node, fault


@pytest.mark.parametrize(
    ("pipeline", "target"),
    [
        ("tp-shard{ranks=8}", "onnx"),
        ("tp-shard{ranks=3 sequence}", "onnx"),
        ("cp-shard{ranks=3 balance}", "tensorrt"),
        ("cp-shard{strategy=ulysses}", "onnx"),
        ("quantize{format=int4},tp-shard,pp-shard{ranks=2}", "tensorrt"),
        ("tp-shard,stream-memory{budget=64KiB}", "onnx"),
    ],
)
def test_a_decoder_passes(pipeline, target, tmp_path):
    plan = compile_model(export("llama", cache=True), tmp_path, pipeline, target=target).path
    outcome = check_plan(plan)
    assert outcome.doubts == [] and outcome.collectives > 0
