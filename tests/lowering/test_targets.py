"""A target is a pipeline of ordinary passes, which can be run, dumped and resumed one by one."""

import re
import subprocess
import sys

import pytest
from meshwright.api import MeshwrightError, parse
from meshwright.base.registry import Table, registry
from meshwright.lowering.legalize import Target
from meshwright.rewrite.pipeline import parse_pipeline
from support import export, opt_tool
from support.layered import chain

EVERYTHING = """
onnx.graph @main(%x: f32[8, 64], %k: f32[1, 2, 4, 16], %v: f32[1, 2, 4, 16], %e: i64[8])
    attributes {mesh = {cp = 2}} {
  %buffer = memory.buffer {name = "w", value = random(f32, [2, 64, 16], 1)} : remote<f32[2, 64, 16]>
  %w = memory.load %buffer : f32[2, 64, 16]
  %scale = onnx.Constant 0.05 : f32[]
  %codes = quant.quantize %x, %scale {to = i8} : i8[8, 64]
  %rounded = quant.dequantize %codes, %scale : f32[8, 64]
  %h = tensor.grouped_matmul %rounded, %w {sizes = [4, 4]} : f32[8, 16]
  %stack = onnx.Constant random(2) : f32[2, 16, 16]
  %routed = tensor.routed_matmul %h, %stack, %e : f32[8, 16]
  %sum = collective.all_reduce %routed {over = "cp"} : f32[8, 16]
  %g = onnx.custom "com.microsoft::FastGelu" %sum : f32[8, 16]
  %q = onnx.Reshape %g : f32[1, 2, 4, 16]
  %y = onnx.custom "trt::Attention" %q, %k, %v {nb_rank = 2} : f32[1, 2, 4, 16]
  onnx.return %y
}
"""
GROUPS = """
onnx.graph @main(%x: f32[6, 8], %w: f32[2, 8, 4]) {
  %y = tensor.grouped_matmul %x, %w {sizes = [3, 3]} : f32[6, 4]
  onnx.return %y
}
"""
TARGETS = pytest.mark.parametrize("target", ["onnx", "tensorrt"])


def write(folder, text, *flags):
    """The files that opt-tool writes, and what it says."""
    status, _, err = opt_tool(*flags, "-o", folder / "m.onnx", stdin=text)
    assert status == 0, err
    return {path.name: path.read_bytes() for path in folder.iterdir()}, err


def dumps_in(err):
    return re.findall(r"IR Dump After (\S+) .*?\n(.*?^}$)", err, re.S | re.M)


@TARGETS
def test_every_stage_resumes_to_the_same_files(target, tmp_path):
    files, err = write(tmp_path / "all", EVERYTHING, "--target", target, "--print-ir-after-all")
    dumps = dumps_in(err)
    pipeline = parse_pipeline(",".join(registry().targets[target].pipeline))
    assert [name for name, _ in dumps] == [stage.name for stage in pipeline]
    for name, text in dumps:
        assert write(tmp_path / name, text, "--target", target)[0] == files, name


@TARGETS
@pytest.mark.parametrize(
    "pipeline",
    [
        "fuse-attention,quantize{format=int4},tp-shard,stream-memory{budget=1MiB}",
        "fuse-gqa,quantize{format=nvfp4 activations=dynamic},cp-shard",
        "quantize{format=fp8 activations=dynamic},tp-shard",
        "quantize{format=mxfp8 activations=dynamic}",
    ],
)
def test_the_stages_of_a_real_model_resume_to_the_same_files(pipeline, target, tmp_path):
    source = export("llama", cache=True, num_hidden_layers=1).path
    flags = ["--target", target, "--weights-dir", source.parent]
    text = opt_tool(source, "--pass", pipeline).out
    files, err = write(tmp_path / "all", text, *flags, "--print-ir-after-all")
    assert dumps_in(err)
    for name, text in dumps_in(err):
        assert write(tmp_path / name, text, *flags)[0] == files, name


@TARGETS
def test_the_passes_by_name_write_the_same_files(target, tmp_path):
    pipeline = ",".join(registry().targets[target].pipeline)
    by_name, _ = write(tmp_path / "a", EVERYTHING, "--target", target, "--pass", pipeline)
    assert by_name == write(tmp_path / "b", EVERYTHING, "--target", target)[0]


def test_stream_memory_is_not_held_back_past_lowering():
    passes = parse_pipeline("stream-memory{budget=1MiB},canonicalize,lower-memory")
    assert [each.name for each in passes] == ["canonicalize", "stream-memory", "lower-memory"]


def test_a_pass_with_nothing_to_lower_is_not_imported(tmp_path):
    script = f"""
import sys
from meshwright.api import parse
parse({GROUPS!r}).save({str(tmp_path / "m.onnx")!r})
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "meshwright.lowering.fused" in modules
    assert not {"meshwright.lowering.quant", "meshwright.lowering.tensorrt"} & {*modules}


def test_the_rule_flags_cover_lowering_but_not_the_reference(tmp_path):
    _, err = write(tmp_path / "a", GROUPS, "--rule-stats", "--verify")
    assert re.search(r"^ +1  batch_grouped_matmul$", err, re.M)
    flags = ["--disable-rule=batch_grouped_matmul", "--explain-rule=unroll_grouped_matmul"]
    _, err = write(tmp_path / "b", GROUPS, "--rule-stats", "--verify", *flags)
    assert "batch_grouped_matmul" not in err
    assert "unroll_grouped_matmul fired at 1 of" in err


def test_a_target_is_one_value_in_the_registry(tmp_path, monkeypatch):
    monkeypatch.setattr(registry(), "targets", targets := Table("target"))
    targets.add("plain", Target("Plain", {"lower-fused": ("tensor.",)}, highest_opset=24))
    targets.add("old", Target("Old", {"lower-fused": ("tensor.",)}, highest_opset=23))
    assert list(write(tmp_path / "a", GROUPS, "--target", "plain")[0]) == ["m.onnx"]
    with pytest.raises(MeshwrightError, match="needs opset 24, and Old reads up to 23"):
        parse(GROUPS).save(tmp_path / "m.onnx", target="old")
    with pytest.raises(MeshwrightError, match='no target "onnx"; choose plain or old'):
        parse(GROUPS).save(tmp_path / "m.onnx")


@pytest.mark.parametrize("later", ["cp-shard", "shard-state{replicas=2}"])
def test_the_mesh_cannot_grow_once_collectives_have_their_groups(later):
    with pytest.raises(MeshwrightError, match=r"cannot add the mesh axis .* after lower-coll"):
        parse(chain([64, 256, 64])).run(f"tp-shard,lower-collectives,{later}")
