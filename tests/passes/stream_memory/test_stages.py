"""Each stage of `stream-memory` works as a pass, and each stage's dump resumes."""

import re

import numpy as np
import pytest
from meshwright.api import Runner
from support import compile_model, opt_tool
from support.layered import chain, train_with_numpy, training_step

STAGES = ["cut-ops", "shard-state", "assign-phases", "recompute"]
WIDTHS = [12, 33, 47, 33, 21, 5]
STEP = training_step(WIDTHS, replicas=2, accumulation=2, batch=8)
SHARDED = "optimizer=off-chip,sharded,min-sharded:300 weights=sharded,min-sharded:300"
ANNOTATED = """onnx.graph @g(%x: f32[1, 256]) attributes {mesh = {dp = 2}} {
  %w = onnx.Constant random(0) : f32[256, 256]
  %far = memory.place %w {location = "off-chip"} : f32[256, 256]
  %a = onnx.Exp %x : f32[1, 256]
  %b = onnx.Sin %x : f32[1, 256]
  %first = memory.place %b {priority = 2.0} : f32[1, 256]
  %c = onnx.Add %a, %first : f32[1, 256]
  %y = onnx.MatMul %c, %far : f32[1, 256]
  onnx.return %y
}"""
CASES = {
    "cut": (chain([64, 512, 512, 64]), "budget=96KiB place=w2=off-chip"),
    "cut_and_sharded": (chain([64, 512, 64]), "budget=96KiB replicas=2 weights=sharded"),
    "stages": (chain([16] * 6), "phases=7 stages=2 weights=off-chip activations=off-chip"),
    "annotated": (ANNOTATED, "budget=64KiB"),
    "one_phase": (STEP, SHARDED),
    "phases": (STEP, f"phases=3 recompute {SHARDED}"),
    "budget": (STEP, f"budget=40KiB recompute {SHARDED}"),
}


def dumps_of(text, pipeline):
    outcome = opt_tool(f"--pass={pipeline}", "--print-ir-after-all", stdin=text)
    assert outcome.status == 0, outcome.err
    dumps = re.findall(r"IR Dump After (\S+) //----- //\n(.*?\n}\n)", outcome.err, re.S)
    return dict(dumps), outcome.out


@pytest.mark.parametrize("name", CASES)
def test_every_dump_resumes_to_the_same_output(name):
    text, options = CASES[name]
    pipeline = f"stream-memory{{{options}}}"
    dumps, output = dumps_of(text, pipeline)
    assert list(dumps) == [*STAGES, "stream-memory"]
    assert output == opt_tool(f"--pass={pipeline}", stdin=text).out
    for index, stage in enumerate(STAGES):
        later, resumed = dumps_of(dumps[stage], pipeline)
        assert list(later) == [*STAGES[index + 1 :], "stream-memory"]
        assert resumed == output, stage


def test_a_dump_resumes_only_with_its_own_options():
    dump = dumps_of(chain([64] * 5), "stream-memory{budget=40KiB}")[0]["cut-ops"]
    outcome = opt_tool("--pass=stream-memory{budget=30KiB}", stdin=dump)
    assert "resume it with stream-memory{budget=40960}" in outcome.err
    outcome = opt_tool("--pass=stream-memory{budget=40KiB}", stdin=dump.replace("after", "before"))
    assert "cannot resume" in outcome.err


@pytest.mark.parametrize(
    "pipeline",
    [
        "cut-ops{largest=16KiB}",
        "shard-state{replicas=2 weights=sharded}",
        "assign-phases{phases=3 stages=2}",
        "cut-ops{largest=16KiB},assign-phases{loads=32KiB},stream-memory{weights=off-chip}",
    ],
)
def test_stages_keep_a_models_results(tmp_path, pipeline):
    compile_model(chain([64, 256, 256, 64]), tmp_path, pipeline).check(B=3)


@pytest.mark.parametrize(
    "pipeline",
    [
        f"shard-state{{{SHARDED}}}",
        "assign-phases{phases=9},recompute",
        f"shard-state{{{SHARDED}}},assign-phases{{phases=3}},recompute,stream-memory{{budget=1MiB}}",
    ],
)
def test_stages_train_like_numpy(tmp_path, pipeline):
    generator = np.random.default_rng(0)
    feeds = {
        "x": generator.standard_normal((8, WIDTHS[0]), np.float32),
        "t": generator.standard_normal((8, WIDTHS[-1]), np.float32) / 8,
    }
    with Runner(compile_model(STEP, tmp_path, pipeline).path, threads=1) as runner:
        losses = [runner.run(feeds)["loss"] for _ in range(6)]
    np.testing.assert_allclose(losses, train_with_numpy(WIDTHS, [feeds] * 6, 2)[0], rtol=1e-4)


def test_shard_state_refuses_an_override_that_matches_nothing():
    outcome = opt_tool("--pass=shard-state{replicas=2 place=w9=sharded}", stdin=chain([8, 8]))
    assert 'shard-state: the override "w9" matches no tensor' in outcome.err


@pytest.mark.parametrize("name", ["shard-state", "stream-memory"])
def test_the_parts_of_a_divided_weight_are_not_taken_for_replicas(tmp_path, name):
    model, sharded = chain([64, 256, 64]), "weights=sharded,min-sharded:1"
    outcome = opt_tool(f"--pass=tp-shard,{name}{{over=tp {sharded}}}", stdin=model)
    assert outcome.status == 1 and 'is already divided over "tp"' in outcome.err
    compile_model(model, tmp_path, f"tp-shard,{name}{{replicas=2 {sharded}}}").check(B=3)
