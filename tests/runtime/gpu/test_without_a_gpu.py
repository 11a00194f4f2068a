"""The real libraries, as far as they go without a GPU."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from meshwright.api import MeshwrightError, Runner, load, parse
from meshwright.api.run_tool import run_tool
from meshwright.runtime import tensorrt_builder
from meshwright.runtime.gpu import device, engine_rank, engines, nccl
from meshwright.runtime.gpu.profile import Profile
from meshwright.runtime.model import read_model
from support.checkpoints import save
from support.plans import collective, write_model
from support.tensorrt import needs_tensorrt

MLP = """onnx.graph @main(%x: f16[B, 8]) {
  %up = onnx.Constant random(1) : f16[8, 32]
  %down = onnx.Constant random(2) : f16[32, 8]
  %h = onnx.MatMul %x, %up : f16[B, 32]
  %y = onnx.MatMul %h, %down : f16[B, 8]
  onnx.return %y
}"""
FOR_ONE_GPU = {"architecture": tensorrt_builder.ARCHITECTURE}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))


def divided(pipeline="tp-shard", target="tensorrt"):
    model = parse(MLP)
    model.run(pipeline, ranks=2)
    return str(model.save("m.onnx", target=target))


def test_a_missing_gpu_or_library_is_named(monkeypatch):
    if not pytest.importorskip("cuda.bindings.runtime").cudaGetDeviceCount()[0]:
        pytest.skip("there is a GPU")
    with pytest.raises(MeshwrightError, match=r"there is no GPU to run on \(CUDA says cudaError"):
        device.count_gpus()
    monkeypatch.setitem(sys.modules, "nccl.bindings.nccl", None)
    with pytest.raises(MeshwrightError, match=r"nccl4py is missing; install meshwright\[gpu\]"):
        nccl.load_nccl()
    monkeypatch.setattr(engines, "PACKAGES", ("no_such_package",))
    with pytest.raises(MeshwrightError, match="TensorRT is missing"):
        Runner(divided(), backend="tensorrt")


def test_a_plan_for_onnxruntime_is_not_given_to_tensorrt():
    with pytest.raises(MeshwrightError, match="compile it with --target tensorrt"):
        Runner(divided(target="onnx"), backend="tensorrt")


@needs_tensorrt
def test_a_decoder_builds_for_the_profile_of_a_request(monkeypatch):
    from meshwright.api import Generator
    from meshwright.runtime.rank import Rank

    save("llama", Path("checkpoint"), num_hidden_layers=1)
    plan, spans = load("checkpoint").save("m.onnx", target="tensorrt"), {}
    monkeypatch.setattr(Rank, "expect", lambda _, given: spans.update(given))
    with Generator(plan) as generator:
        generator.generate([1, 2, 3], [4], [5], max_new_tokens=1)
    profile = Profile(engine_rank.fed_ports(read_model(Path("m.onnx")).graph), spans)
    assert profile.request()["shapes"]["attention_mask"] == [[1, 1], [3, 513], [4, 1152]]
    assert engines.engine_for(Path("m.onnx"), profile.request() | FOR_ONE_GPU).stat().st_size


@needs_tensorrt
def test_the_check_of_groups_builds_and_is_kept(monkeypatch):
    onnx.save(engine_rank.roll_call_model([[2, 3], [0, 2]], 4), path := Path("m.onnx"))
    request = {"shapes": {}, "values": {}} | FOR_ONE_GPU
    engine = engines.engine_for(path, request)
    monkeypatch.setattr(tensorrt_builder, "run", lambda _: ["built again"])
    assert engines.engine_for(path, request) == engine
    with pytest.raises(engines.BuildError, match="built again"):
        engines.engine_for(path, request | {"gpu": "another"})


@needs_tensorrt
def test_other_weights_of_the_same_size_and_age_get_their_own_engine(monkeypatch):
    monkeypatch.setattr(tensorrt_builder, "run", lambda r: Path(r["engine"]).touch())
    found = set()
    for name in "ab":
        model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], []))
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(999, ord(name)), "w"))
        Path(name).mkdir()
        onnx.save(model, path := Path(name, "m.onnx"), save_as_external_data=True, location="w")
        os.utime(Path(name, "w"), (0, 0))
        found.add(engines.engine_for(path, {}))
    assert len(found) == 2


@needs_tensorrt
def test_an_input_that_is_also_an_output(capsys):
    path = write_model(Path("m.onnx"), "g (float[N] x) => (float[N] x, float[N] y) { y = Neg(x) }")
    request = {"shapes": {"x": [[1], [2], [4]]}, "values": {}} | FOR_ONE_GPU
    assert engines.engine_for(path, request).stat().st_size
    assert run_tool(["m.onnx", "--triton", "models/m", "--sizes", "N=4"]) == 1
    assert "x is both an input and an output" in capsys.readouterr().err


def test_the_usual_sizes_of_a_profile_are_those_of_one_run():
    text = "g (float[P] a, float[S] b, float[T] c) => (float[T] y) { y = Neg(c) }"
    profile = Profile(engine_rank.fed_ports(read_model(write_model(Path("m.onnx"), text)).graph))
    for past, new in ((0, 3), (3, 1), (4, 1), (5, 1)):
        profile.cover({"a": np.ones(past), "b": np.ones(new), "c": np.ones(past + new)})
        usual = {name: span.usual for name, span in profile.spans.items()}
        assert usual["P"] + usual["S"] == usual["T"]


@needs_tensorrt
def test_an_input_of_sizes_is_reported():
    text = "g (int64[2] n) => (float[A, B] y) <float[1] one = {1}> { y = Expand(one, n) }"
    path, request = write_model(Path("m.onnx"), text), {"shapes": {}, "values": {}} | FOR_ONE_GPU
    with pytest.raises(engines.BuildError) as caught:
        engines.engine_for(path, request)
    assert tensorrt_builder.SIZE_INPUT + "n" in caught.value.faults
    profile = Profile(engine_rank.fed_ports(read_model(path).graph), size_inputs={"n": 2})
    for sizes in ([2, 3], [2, 5]):
        profile.cover({"n": np.array(sizes)})
    assert profile.request()["values"] == {"n": [[2, 1], [2, 5], [2, 8]]}
    assert engines.engine_for(path, request | profile.request()).stat().st_size


@needs_tensorrt
def test_a_build_that_fuses_a_collective_is_repeated_with_guards(monkeypatch):
    trt, run, reduce = engines.tensorrt(), tensorrt_builder.run, collective("all_reduce", 2, "sum")
    text = f"g (float16[4] x) => (float16[4] y) {{ a = {reduce}(x) b = Neg(a) y = {reduce}(b) }}"
    path, fused = write_model(Path("m.onnx"), text), ["not supported In toMyelinCommKind"]
    monkeypatch.setattr(
        tensorrt_builder, "run", lambda r: run(r) if r.get("guards_collectives") else fused
    )
    job = path, {"shapes": {}, "values": {}} | FOR_ONE_GPU
    assert engines.engines_for([job], lambda own: [own])[0].stat().st_size

    builder = trt.Builder(logger := tensorrt_builder.logger(trt, []))
    parser = trt.OnnxParser(network := builder.create_network(1), logger)
    assert parser.parse_from_file(str(path))
    tensorrt_builder.guard_collectives(trt, network)
    layers = map(network.get_layer, range(network.num_layers))
    found = [(each.type.name, each.get_output(0).dtype.name) for each in layers]
    assert [each for each in found if each[0] != "CAST"] == [
        ("DIST_COLLECTIVE", "FLOAT"),
        ("UNARY", "HALF"),
        ("DIST_COLLECTIVE", "FLOAT"),
    ]
    assert (network.get_output(0).name, network.get_output(0).dtype.name) == ("y", "HALF")


@needs_tensorrt
def test_a_model_for_triton(capsys):
    assert run_tool([divided(), "--triton", "models/mlp", "--sizes", "B=16"]) == 0
    files = {path.name: path.read_bytes() for path in Path("models/mlp/1").iterdir()}
    assert files.pop("model.plan") == files.pop("model.plan.rank0") != files.pop("model.plan.rank1")
    assert not files
    assert Path("models/mlp/config.pbtxt").read_text().splitlines()[2:] == [
        'input { name: "x" data_type: TYPE_FP16 dims: [-1, 8] }',
        'output { name: "y" data_type: TYPE_FP16 dims: [-1, 8] }',
        "instance_group { kind: KIND_MODEL count: 1 }",
        'parameters { key: "enable_multi_device" value { string_value: "true" } }',
        'parameters { key: "multi_device_gpus" value { string_value: "0,1" } }',
        'parameters { key: "multi_device_per_rank_engines" value { string_value: "true" } }',
    ]


@pytest.mark.parametrize(
    ("pipeline", "sizes", "message"),
    [
        ("pp-shard", [], "it has pipeline stages"),
        ("tp-shard", [], "needs a bound on B; give it as --sizes B=N"),
        ("tp-shard", ["--sizes=S=4"], "--sizes names S, but the dims are B"),
    ],
)
def test_what_triton_cannot_serve_is_refused(capsys, pipeline, sizes, message):
    assert run_tool([divided(pipeline), "--triton", "models/mlp", *sizes])
    assert message in capsys.readouterr().err
    assert not Path("models").exists()


def test_divided_caches_do_not_fit_triton(capsys):
    save("llama", Path("checkpoint"), num_hidden_layers=1)
    (model := load("checkpoint")).run("tp-shard", ranks=3)
    assert run_tool([str(model.save("m.onnx", target="tensorrt")), "--triton", "models/m"]) == 1
    assert "the ranks hold parts of past_key_values.0.key" in capsys.readouterr().err
