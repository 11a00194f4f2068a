"""The runtime follows a schedule, and refuses one that does not fit its model."""

import json
import threading

import numpy as np
import pytest
from meshwright.api import MeshwrightError, Runner
from meshwright.runtime.buffers import Pool
from meshwright.runtime.remote import Remote
from support import compile_model, random_feeds
from support.layered import chain, training_step

STREAMED = "stream-memory{budget=640KiB shapes=B:2}"


def test_a_buffer_is_used_again_once_no_view_of_it_is_left():
    pool = Pool()
    [first] = pool.lend([1 << 17], 1 << 20)
    address, view = first.ctypes.data, first.view(np.float32)[4:]
    del first
    [second] = pool.lend([1 << 17], 1 << 20)
    assert second.ctypes.data != address
    del view
    [third] = pool.lend([1 << 17], 1 << 20)
    assert (third.ctypes.data, pool.size) == (address, 2 << 17)
    del second, third
    pool.trim(0)
    assert pool.size == 0


def test_weights_are_read_by_another_thread(tmp_path, monkeypatch):
    threads, read = set(), Remote.read

    def noting(*arguments):
        threads.add(threading.current_thread())
        return read(*arguments)

    monkeypatch.setattr(Remote, "read", noting)
    compile_model(chain([256] * 6), tmp_path, STREAMED).check(B=2)
    assert threads and threading.main_thread() not in threads


@pytest.mark.parametrize("options", ["weights=off-chip", "weights=on-chip", "budget=4KiB"])
@pytest.mark.parametrize("domain", ["sharded", "consecutive:2", "orthogonal:3"])
def test_weights_are_stored_divided_and_gathered(tmp_path, domain, options):
    options = options if "weights" in options else f"{options} weights=off-chip"
    pipeline = f"stream-memory{{replicas=6 phases=2 {options},{domain},min-sharded:1}}"
    compiled = compile_model(chain([5, 7, 5]), tmp_path, pipeline)
    compiled.check(B=3)
    size = {"sharded": 6, "consecutive:2": 18, "orthogonal:3": 12}[domain]
    for model in compiled.ranks:
        assert [list(t.dims) for t in model.graph.initializer if t.name[0] == "w"] == [[size]] * 2


def test_sharding_across_replicas_follows_tensor_parallelism(tmp_path):
    pipeline = "tp-shard{ranks=2},stream-memory{replicas=2 weights=off-chip,sharded,min-sharded:1}"
    compiled = compile_model(chain([5, 7, 5]), tmp_path, pipeline)
    assert compiled.plan["mesh"] == {"tp": 2, "dp": 2}
    compiled.check(B=3)


def test_regions_and_returned_weights(tmp_path):
    text = """onnx.graph @g(%x: f32[2, 64], %flag: bool[]) {
      %outer = onnx.Constant random(1) : f32[64, 64]
      %y = onnx.If %flag : f32[2, 64] region then_branch() {
        %inner = onnx.Constant random(2) : f32[64, 64]
        %a = onnx.MatMul %x, %inner : f32[2, 64]
        onnx.return %a
      } region else_branch() {
        %b = onnx.MatMul %x, %outer : f32[2, 64]
        onnx.return %b
      }
      onnx.return %y, %y as "twice", %outer as "weight"
    }"""
    compiled = compile_model(text, tmp_path, "stream-memory{phases=2 weights=off-chip}")
    assert compiled.plan["memory"]["weights"] == 2 * 64 * 64 * 4
    for flag in (True, False):
        compiled.check({"x": np.ones((2, 64), np.float32), "flag": np.array(flag)})


def test_larger_inputs_than_planned_are_reported(tmp_path):
    compiled = compile_model(chain([256] * 6), tmp_path, STREAMED)
    with Runner(compiled.path, threads=1) as runner:
        runner.run(random_feeds(compiled.files[0], B=2))
        assert "warning" not in str(runner.ranks[0].usage)
        runner.run(random_feeds(compiled.files[0], B=512))
        assert "over the budget of 640 KiB" in str(runner.ranks[0].usage)


def test_the_tensorrt_plan_gives_a_weight_streaming_budget(tmp_path):
    pipeline = "stream-memory{budget=1MiB shapes=B:2}"
    compiled = compile_model(chain([256] * 9), tmp_path, pipeline, target="tensorrt")
    memory = compiled.plan["memory"]
    assert 0 < memory["tensorrt_weight_streaming_budget"] == memory["weights"] - memory["moved"]
    with pytest.raises(MeshwrightError, match="use --target onnx"):
        compile_model(training_step([4, 4]), tmp_path, target="tensorrt")


def late_load(memory):
    memory["schedule"][-1].setdefault("load", []).append(memory["schedule"][0]["load"].pop(0))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (late_load, "reads w1, which is not loaded"),
        (
            lambda m: m["schedule"][0]["load"].append("nothing"),
            "loads nothing, which has no stored",
        ),
        (lambda m: m["schedule"][0].update(store=["h4"]), "stores h4, which is not on the device"),
        (lambda m: m["schedule"].reverse(), "no node after the previous entry computes"),
        (lambda m: m["schedule"][0].update(context="download"), "must come in the order"),
        (lambda m: m["schedule"][0].update(load="w1"), r"schedule\[0\].load must be a list"),
        (lambda m: m.update(budget=-1), "memory.budget must be a whole number, not -1"),
        (lambda m: m.pop("schedule"), "memory.schedule is missing"),
    ],
)
def test_a_broken_schedule_is_refused(tmp_path, edit, message):
    compiled = compile_model(chain([256] * 6), tmp_path, STREAMED)
    edit(compiled.plan["memory"])
    compiled.path.write_text(json.dumps(compiled.plan))
    with pytest.raises(MeshwrightError, match=message):
        Runner(compiled.path)


def test_a_lost_update_is_refused(tmp_path):
    compiled = compile_model(training_step([4, 4]), tmp_path, "stream-memory{weights=off-chip}")
    for entry in compiled.plan["memory"]["schedule"]:
        entry.pop("store", None)
    compiled.path.write_text(json.dumps(compiled.plan))
    with pytest.raises(MeshwrightError, match="the update of w0 is never stored"):
        Runner(compiled.path)


def test_a_short_side_file_is_refused(tmp_path):
    compiled = compile_model(chain([256] * 6), tmp_path, STREAMED)
    compiled.files[0].with_suffix(".onnx.data").write_bytes(bytes(1000))
    with pytest.raises(MeshwrightError, match="but the file has 1000"):
        Runner(compiled.path)


def test_repeated_layers_share_a_session_unless_a_constant_differs(tmp_path):
    text = chain([256] * 9).replace(
        "%h4 = onnx.Tanh %m4", "%a = onnx.Constant 2.0 : f32[]\n%h4 = onnx.Mul %m4, %a"
    )
    text = text.replace(
        "%h6 = onnx.Tanh %m6", "%b = onnx.Constant 3.0 : f32[]\n%h6 = onnx.Mul %m6, %b"
    )
    compiled = compile_model(text, tmp_path, STREAMED)
    compiled.check(B=2)
    with Runner(compiled.path, threads=1) as runner:
        runner.run(random_feeds(compiled.files[0], B=2))
        assert [len(step.sessions) for step in runner.ranks[0].steps] == [1, 0, 0, 1, 0, 1, 0, 0]


def test_weights_that_a_schedule_never_loads_count_as_held(tmp_path):
    compiled = compile_model(chain([256] * 6), tmp_path, STREAMED)
    compiled.plan["memory"]["schedule"] = []
    compiled.path.write_text(json.dumps(compiled.plan))
    with Runner(compiled.path) as runner:
        runner.run(random_feeds(compiled.files[0]))
        assert runner.memory_usage.peak >= 5 * 256 * 256 * 4
