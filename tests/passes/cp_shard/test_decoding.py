"""Caches that are divided by position, with attention merged through its log-sum-exp."""

import json

import numpy as np
import pytest
from meshwright.api import Generator, MeshwrightError, Runner, load
from meshwright.base.dtypes import DType
from support import assert_close, compile_model, opt_tool
from support.blocks import B, Net, P, S, collectives
from support.decoders import described, greedy, write_decoder
from support.mpi import launch_own

SIZES = [(1, 0), (2, 0), (1, 1), (1, 7), (5, 3)]


def layer(form, mask=DType.F32, **attributes):
    net = Net(x=[B, S, 16], mask=(mask, [B, 1, S, P + S]), k=[B, 2, P, 4], v=[B, 2, P, 4])
    q, k, v = (net.linear(net.x, 4 * n) for n in (4, 2, 2))
    if form == "packed":
        attributes |= {"q_num_heads": 4, "kv_num_heads": 2}
    else:
        q, k, v = net.heads(q, 4), net.heads(k, 2), net.heads(v, 2)
    if form in ("op", "packed"):
        y, k, v = net.create("Attention", [q, k, v, net.mask, net.k, net.v], attributes, 3).results
    else:
        k, v = net.concat([net.k, k], 2), net.concat([net.v, v], 2)
        keys = net.op("CumSum", k, net.dims(2)) if form == "mixing" else k
        y = net.attend(q, keys, v, net.mask, sinks=form == "sinks")
    return net.text(y=net.linear(y if form == "packed" else net.merge(y), 16), new_k=k, new_v=v)


def feeds(length, past, mask=DType.F32):
    draw = np.random.default_rng(0)
    shapes = {"x": (2, length, 16), "k": (2, 2, past, 4), "v": (2, 2, past, 4)}
    arrays = {name: draw.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    seen = draw.random((2, 1, length, past + length)) < 0.7
    seen |= np.eye(length, past + length, past, dtype=bool)
    additive = np.where(seen, 0, -np.inf).astype(np.float32)
    return arrays | {"mask": seen if mask is DType.BOOL else additive}


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("spelled", {}),
        ("sinks", {}),
        ("packed", {"softcap": 2.0}),
        ("op", {"mask": DType.BOOL, "is_causal": 1, "left_window_size": 2}),
    ],
)
def test_results_are_unchanged_even_where_parts_are_empty(tmp_path, form, options):
    compiled = compile_model(layer(form, **options), tmp_path, "cp-shard{tokens=false}", ranks=3)
    assert collectives(compiled) == ["all_gather", "all_reduce"]
    assert list(compiled.plan["interleaved"]) == ["k", "v", "new_k", "new_v"]
    for length, past in SIZES:
        compiled.check(feeds(length, past, options.get("mask")))


@pytest.mark.parametrize(
    ("form", "fill"), [("op", -np.inf), ("spelled", np.finfo(np.float32).min), ("sinks", -np.inf)]
)
def test_a_query_that_sees_no_key_gives_what_it_did(tmp_path, form, fill):
    given = feeds(3, 4)
    given["mask"][0, 0, 1] = fill
    found = compile_model(layer(form), tmp_path, "cp-shard{cache}", ranks=3).check(given)
    assert np.isfinite(found["y"]).all()


@pytest.mark.parametrize("pipeline", ["tp-shard,cp-shard{cache}", "cp-shard{cache},tp-shard"])
def test_a_mesh_divides_a_cache_by_heads_and_by_position(tmp_path, pipeline):
    compiled = compile_model(layer("op", is_causal=1), tmp_path, pipeline, ranks=2)
    with Runner(compiled.path, use_mpi=False) as runner:
        shapes = sorted(own["new_k"].shape for own in runner.run_ranks(feeds(2, 3)).values())
    assert shapes == [(2, 1, 2, 4)] * 2 + [(2, 1, 3, 4)] * 2
    compiled.check(feeds(2, 3))


@pytest.mark.parametrize("narrow", ["int8", "fp8"])
def test_a_quantized_cache_is_divided_with_its_scales(tmp_path, narrow):
    def first_step(pipeline):
        compiled = compile_model(
            layer("op"), tmp_path, f"quantize-cache{{format={narrow}}}{pipeline}"
        )
        with Runner(compiled.path, use_mpi=False) as runner:
            ports = [port for port in runner.inputs.values() if port.name not in ("x", "mask")]
            empty = {p.name: np.zeros((2, 2, 0, p.shape[3]), p.dtype.numpy) for p in ports}
            return runner.run(feeds(5, 0) | empty), len(runner.plan.interleaved)

    (found, count), (expected, _) = first_step(",cp-shard{cache}"), first_step("")
    assert count == 8
    assert_close(found, expected)


def test_a_cache_that_an_op_needs_whole_stays_so(tmp_path):
    compiled = compile_model(layer("mixing"), tmp_path, "cp-shard{cache}")
    assert "k stays whole: CumSum needs all P + S elements" in str(compiled.report)
    assert "k" not in compiled.plan["interleaved"]
    compiled.check(feeds(2, 3))


def test_a_cache_whose_length_nothing_else_tells_stays_whole(tmp_path):
    net = Net(x=[B, 1, S, 4], k=[B, 1, P, 4])
    k = net.concat([net.k, net.x], 2)
    text = net.text(y=net.attend(net.x, k, k), new_k=k)
    compiled = compile_model(text, tmp_path, "cp-shard{cache}")
    assert "k stays whole: no other input tells its length" in str(compiled.report)
    compiled.check()


@pytest.mark.parametrize("stage", ["shard-seeds", "shard-propagate", "shard-collectives"])
def test_a_dump_resumes(tmp_path, stage):
    (path := tmp_path / "m.mlir").write_text(layer("sinks"))
    printed = opt_tool(path, "-p", "cp-shard{cache}", "--print-ir-after", stage).err
    dump = printed[printed.index("onnx.graph") : printed.index("\n}\n") + 3]
    compiled = compile_model(dump, tmp_path, "cp-shard{cache}")
    compiled.source = layer("sinks")
    assert len(compiled.plan["interleaved"]) == 4
    compiled.check(feeds(3, 2))


def test_a_cache_of_another_length_than_the_mask_says_is_refused(tmp_path):
    compiled = compile_model(layer("op"), tmp_path, "cp-shard{cache}")
    message = r"k is divided by position, so its length must be mask.shape\[3\] - x.shape\[1\]"
    with Runner(compiled.path, carry={"new_k": "k", "new_v": "v"}, use_mpi=False) as runner:
        with pytest.raises(MeshwrightError, match=message):
            runner.run(feeds(1, 2) | {"mask": feeds(1, 3)["mask"]})
        runner.run(feeds(1, 2))
        with pytest.raises(MeshwrightError, match=message):
            runner.run({name: feeds(1, 2)[name] for name in ("x", "mask")})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"starts": [0]}, "has starts for 1 ranks"),
        ({"starts": [0, 0]}, "all the numbers below its step"),
        ({"axis": 7}, "divides axis 7"),
        ({"length": "nothing.shape[0]"}, "is no size of the inputs"),
    ],
)
def test_a_plan_that_misstates_the_turns_is_refused(tmp_path, change, message):
    compiled = compile_model(layer("op"), tmp_path, "cp-shard{tokens=false}")
    compiled.plan["interleaved"]["k"] |= change
    compiled.path.write_text(json.dumps(compiled.plan))
    with pytest.raises(MeshwrightError, match=message):
        Runner(compiled.path, use_mpi=False)


@pytest.mark.parametrize("pipeline", ["cp-shard{ranks=3}", "cp-shard{ranks=3},pp-shard{ranks=2}"])
def test_generation_leaves_each_rank_its_share(tmp_path, pipeline):
    model, prompts = described(tmp_path, padding="left"), [[5, 9, 2, 7, 11], [3]]
    model.run(pipeline)
    with Generator(model.save(tmp_path / "m.onnx"), threads=1) as generator:
        completions = generator.generate(*prompts, max_new_tokens=7, chunk=2, logits=True)
        lengths = (100, 3 << 14, 1 << 20)
        assert [generator.runner.smaller_chunk(512, n, 1) for n in lengths] == [512, 128, 32]
        held, ids = generator.runner.start(1, {}), np.arange(11)[None]
        generator.runner.read(held, {"tokens": ids, "positions": ids, "mask": ids >= 0})
        parts = [own["past_key_0"] for own in held.parts.values() if "past_key_0" in own]
        assert [part.shape[1] for part in parts] == [4, 4, 3]
        assert generator.runner.state()["past_key_1"].shape[1] == 11
    for completion, prompt in zip(completions, prompts, strict=True):
        tokens, scores = greedy(prompt, 7)
        assert completion.tokens == tokens
        np.testing.assert_allclose(completion.logits, scores, atol=1e-3)


def test_an_export_generates_with_a_process_for_each_rank(tmp_path):
    model = load(write_decoder(tmp_path / "decoder.onnx"))
    model.run("cp-shard{cache}", ranks=2)
    assert json.loads(model.save(tmp_path / "m.onnx").read_text())["interleaved"]
    request = ["--prompt-ids", "3", "--max-new-tokens", "6", "-o", "out.npz"]
    done = launch_own(tmp_path, 2, ["-m", "meshwright.api.run_tool", "m.plan.json", *request])
    assert done.returncode == 0, done.stderr
    assert np.load(tmp_path / "out.npz")["tokens"].tolist() == [greedy([3], 6)[0]]


@pytest.mark.parametrize("tokens", ["true", "false"])
def test_a_cache_that_is_to_be_replicated_stays_whole(tmp_path, tokens):
    compiled = compile_model(
        layer("op"), tmp_path, f"cp-shard{{cache replicate=k tokens={tokens}}}"
    )
    assert list(compiled.plan["interleaved"]) == ["v", "new_v"]
    compiled.check(feeds(2, 3))


@pytest.mark.parametrize("kind", ["Attention", "ReduceMax"])
def test_a_cache_stays_whole_for_an_op_that_takes_no_empty_part(tmp_path, kind):
    net = Net(x=[B, 1, S, 4], mask=[S, P + S], k=[B, 1, P, 4])
    k = net.concat([net.k, net.x], 2)
    operands = [k, net.x, net.x] if kind == "Attention" else [net.op("IsNaN", k), [2]]
    compiled = compile_model(
        net.text(y=net.op(kind, *operands), new_k=k), tmp_path, "cp-shard{cache}"
    )
    assert f"k stays whole: {kind} cannot run on a rank that has no" in str(compiled.report)
    compiled.check(B=1, S=1, P=0, **{"P + S": 1})
