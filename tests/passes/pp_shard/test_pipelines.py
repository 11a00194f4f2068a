"""`pp-shard` keeps results, alone and with other passes."""

import itertools
import json

import numpy as np
import pytest
from meshwright.api import MeshwrightError, load, parse
from support import compile_model, export, opt_tool
from support.experts import mixture, routings
from support.layered import chain, training_step
from support.tensorrt import needs_tensorrt

BLOCKS = chain([16, 64, 16, 64, 16, 64, 16, 64, 16], [(0, 2), (2, 4), (4, 6), (6, 8)])


def ports(model):
    return [v.name for v in model.graph.input], [v.name for v in model.graph.output]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_decoder_passes_one_residual_and_keeps_each_cache_on_its_stage(tmp_path, ranks):
    llama = export("llama", cache=True)
    compiled = compile_model(llama, tmp_path, "pp-shard", ranks=ranks)
    for past in (0, 3):
        compiled.check(llama.feeds(past=past), tolerance=0)
    plan = compiled.plan
    assert (plan["format"], plan["stages"]) == (2, [[rank] for rank in range(ranks)])
    for rank in compiled.ranks:
        inputs, outputs = ports(rank)
        caches = [name.removeprefix("past") for name in inputs if name.startswith("past")]
        assert caches == [name.removeprefix("present") for name in outputs if "present" in name]
        passed = [n for n in outputs if n not in plan["outputs"] and not n.startswith("size_of")]
        assert len(passed) == (rank is not compiled.ranks[-1])


def test_the_plan_of_a_mesh_has_empty_ranges_on_other_stages(tmp_path):
    llama = export("llama", cache=True)
    compiled = compile_model(llama, tmp_path, "pp-shard{over=depth},tp-shard", ranks=2)
    compiled.check(llama.feeds())
    plan = compiled.plan
    assert (plan["mesh"], plan["stages"]) == ({"tp": 2, "depth": 2}, [[0, 1], [2, 3]])
    assert plan["ranks"][3] == "m_tp2_depth2_rank3.onnx"
    assert plan["split"]["past_key_0"]["ranges"] == [[[0, 2]], [[2, 4]], [], []]
    assert plan["split"]["present_key_1"]["ranges"] == [[], [], [[0, 2]], [[2, 4]]]
    assert plan["generation"]["logits"] == "logits"
    nodes = [node for node in compiled.ranks[3].graph.node if node.op_type == "DistCollective"]
    attributes = [{a.name: a.i for a in node.attribute} for node in nodes]
    assert nodes and all(each["nb_rank"] == 2 and "groups" not in each for each in attributes)


@pytest.mark.parametrize(
    "other", ["tp-shard{ranks=3}", "quantize{format=int8 exclude=w1}", "sink-split"]
)
def test_a_pass_gives_the_same_before_the_cut_as_on_printed_stages(tmp_path, other):
    staged = parse(BLOCKS)
    staged.run("pp-shard{ranks=2}")
    resumed = compile_model(staged.text(), tmp_path, other)
    direct = compile_model(BLOCKS, tmp_path, f"{other},pp-shard{{ranks=2}}")
    unstaged = compile_model(BLOCKS, tmp_path, other)
    feeds = {"h0": np.random.default_rng(0).standard_normal((3, 16), np.float32)}
    assert resumed.plan["stages"] == direct.plan["stages"] and unstaged.plan.get("format", 1) == 1
    for compiled in (resumed, direct):
        np.testing.assert_array_equal(compiled.run(feeds)["y"], unstaged.run(feeds)["y"])


def test_printed_stages_write_the_same_files_and_verify(tmp_path):
    source, text = export("llama", cache=True).path, tmp_path / "stages.mlir"
    flags = ["--pass=tp-shard,pp-shard", "--ranks=2"]
    assert opt_tool(source, *flags, "-o", text).status == 0
    direct = opt_tool(source, *flags, "--verify", "-o", tmp_path / "a" / "m.onnx")
    folder = f"--weights-dir={source.parent}"
    resumed = opt_tool(text, folder, "--pass=pp-shard", "--verify", "-o", tmp_path / "b" / "m.onnx")
    assert "verified 5 outputs on 4 ranks" in direct.err and "warning" not in direct.err
    assert "verified 5 outputs on 4 ranks" in resumed.err and "already divided" in resumed.err
    plans = [json.loads((tmp_path / name / "m.plan.json").read_text()) for name in "ab"]
    assert plans[0]["marks"] == plans[1]["marks"]


def test_a_dry_run_shows_even_stages_without_weights():
    widths = [4096, 16384] * 12 + [4096]
    outcome = opt_tool("--pass=pp-shard{ranks=4}", "--dry-run", stdin=chain(widths))
    sizes = json.loads(outcome.out)["bytes"].values()
    assert [round(size / 2**28) for size in sizes] == [6] * 4
    assert outcome.err.count(": f32[B, 4096]") == 3


@pytest.mark.parametrize("spelling", ["gathered", "dense", "lookup_loop"])
@pytest.mark.parametrize("pipeline", ["pp-shard", "pp-shard,ep-shard"])
def test_experts_stay_sparse_wherever_the_cut_falls(tmp_path, spelling, pipeline):
    compiled = compile_model(mixture(spelling), tmp_path, pipeline, ranks=2)
    for feeds in routings():
        compiled.check(feeds)
    assert compiled.model.text().count("tensor.routed_matmul") == 2


def test_each_stage_keeps_to_the_budget(tmp_path):
    pipeline = "stream-memory{budget=96KiB shapes=B:2 place=w1=on-chip},pp-shard"
    compiled = compile_model(chain([64] * 17), tmp_path, pipeline)
    compiled.check(B=2)
    memory = compiled.plan["memory"]
    loads = [
        {n for entry in s["schedule"] for n in entry.get("load", ())} for s in memory["stages"]
    ]
    assert loads == [{f"w{i}" for i in range(first, first + 8)} for first in (1, 9)]
    assert memory["peak"] == max(stage["peak"] for stage in memory["stages"]) <= 96 << 10
    with pytest.raises(MeshwrightError, match='the override "w99" matches no tensor'):
        parse(chain([64] * 17)).run(pipeline.replace("w1=", "w99="))


def test_every_pattern_of_skips_is_right(tmp_path, sweep):
    pairs = list(itertools.combinations(range(6), 2))
    for skips in sweep.sample(itertools.combinations(pairs, 2), 5):
        with sweep.trying(str(skips)):
            compile_model(chain([8] * 6, skips), tmp_path, "pp-shard", ranks=4).check(tolerance=0)
            sweep.count("right")


ODD = """onnx.graph @main(%x: f32[S, 8], %unread: f32[U], %late: f32[L, 8]) {
  %w1 = onnx.Constant random(1) : f32[8, 8]
  %w2 = onnx.Constant random(2) : f32[8, 8]
  %w3 = onnx.Constant random(3) : f32[8, 8]
  %zero = onnx.Constant 0.0 : f32[]
  %true = onnx.Constant true : bool[]
  %count = onnx.dims {values = [L]} : i64[1]
  %shift = onnx.Cast %count {to = f32} : f32[1]
  %x1 = onnx.Add %x, %shift : f32[S, 8]
  %a = onnx.MatMul %x1, %w1 : f32[S, 8]
  %positive = onnx.Greater %a, %zero : bool[S, 8]
  %found = onnx.NonZero %positive : i64[2, N]
  %b = onnx.MatMul %a, %w2 : f32[S, 8]
  %c = onnx.MatMul %b, %w3 : f32[S, 8]
  %n = onnx.dims {values = [N]} : i64[1]
  %scale = onnx.Cast %n {to = f32} : f32[1]
  %d = onnx.Mul %c, %scale : f32[S, 8]
  %y = onnx.Concat %d, %late {axis = 0} : f32[L + S, 8]
  onnx.return %y, %a, %x as "echo", %w1 as "weight", %n
}"""


def test_sizes_and_ports_that_belong_to_no_one_stage(tmp_path):
    """The first stage needs L, the last needs an N that another finds, and `a` is an output."""
    compiled = compile_model(ODD, tmp_path, "pp-shard", ranks=3)
    compiled.check(S=3, U=2, L=4, tolerance=0)
    first, middle, last = map(ports, compiled.ranks)
    assert first[0] == ["x", "unread", "late"] and "size_of_N" in middle[1]
    assert len(middle[0]) == 1 and "size_of_N" in last[0]


def test_a_size_that_several_stages_need_is_passed_by_one(tmp_path):
    """No stage after the first can tell H from the length of what it takes."""
    text = """onnx.graph @main(%x: f32[B, 2, H]) {
      %k1 = onnx.Constant random(1) : f32[2, 2, 3]
      %k2 = onnx.Constant random(2) : f32[2, 2, 3]
      %k3 = onnx.Constant random(3) : f32[2, 2, 3]
      %a = onnx.Conv %x, %k1 {strides = [2], pads = [1, 1]} : f32[B, 2, ceildiv(H, 2)]
      %b = onnx.Conv %a, %k2 {pads = [1, 1]} : f32[B, 2, ceildiv(H, 2)]
      %c = onnx.Conv %b, %k3 {pads = [1, 1]} : f32[B, 2, ceildiv(H, 2)]
      %shape = onnx.dims {values = [B, 2, H]} : i64[3]
      %y = onnx.Resize %c, none, none, %shape : f32[B, 2, H]
      onnx.return %y
    }"""
    compiled = compile_model(text, tmp_path, "pp-shard", ranks=3)
    compiled.check(B=2, H=7, tolerance=0)
    assert ["size_of_H" in ports(rank)[1] for rank in compiled.ranks] == [True, False, False]


def test_random_values_are_drawn_once(tmp_path):
    text = """onnx.graph @main(%x: f32[4, 8]) {
      %w1 = onnx.Constant random(1) : f32[8, 8]
      %w2 = onnx.Constant random(2) : f32[8, 8]
      %noise = onnx.RandomUniformLike %x : f32[4, 8]
      %a = onnx.MatMul %noise, %w1 : f32[4, 8]
      %b = onnx.MatMul %a, %w2 : f32[4, 8]
      %y = onnx.Add %b, %noise : f32[4, 8]
      onnx.return %y
    }"""
    compiled = compile_model(text, tmp_path, "pp-shard")
    assert [compiled.count("RandomUniformLike", rank) for rank in (0, 1)] == [1, 0]


def test_uneven_stages_are_explained():
    report = parse(chain([8, 8, 8, 4096])).run("pp-shard")
    [warning] = report.diagnostics
    assert "stage 1 of 2 has 100% of the weights" in warning.message
    assert "its largest op is m3" in warning.message


@pytest.mark.parametrize(
    ("text", "pipeline", "message"),
    [
        (BLOCKS, "tp-shard,pp-shard{over=tp}", "divided over tp already, and stages need ranks"),
        (BLOCKS, "pp-shard{ranks=2},pp-shard{ranks=3}", "has 2 stages over pp already"),
        (BLOCKS, "pp-shard{ranks=0}", "ranks must be from 1 to 4096"),
        (training_step([8, 8, 8]), "pp-shard", "cannot cut a training step"),
    ],
    ids=["same axis", "twice", "no ranks", "training"],
)
def test_what_cannot_be_done_is_declined(text, pipeline, message):
    with pytest.raises(MeshwrightError, match=message):
        parse(text).run(pipeline)


@needs_tensorrt
def test_tensorrt_builds_stages_that_take_activations_and_sizes(tmp_path):
    model = load(export("llama", cache=True, num_hidden_layers=1).path)
    model.run("pp-shard")
    notes = model.verify(
        model.save(tmp_path / "m.onnx", target="tensorrt"), target="tensorrt"
    ).notes
    assert "built every rank" in notes[0]
