"""No plan exceeds its budget or reads a stale value, and a refusal names a budget that works."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from meshwright.api import MeshwrightError, Runner, parse
from meshwright.base.amounts import format_bytes, parse_bytes
from meshwright.dialects.memory.ops import stored_type
from meshwright.ir.graph import graphs
from meshwright.ir.types import type_of
from support import compile_model, export, opt_tool, random_feeds
from support.layered import chain, training_step

MIB = 1 << 20


def simulate(model, batch):
    """The most bytes on the device, replayed op by op without the compiler's own accounting.

    Each copy carries the number of updates it has seen, which must be all of them when it is read.
    """
    [graph] = graphs(model.module)
    ops, context = graph.ops, "main"
    last = {value: op for op in ops for value in op.operands}

    def size(value):
        shape = [n if isinstance(n, int) else batch for n in type_of(value).shape]
        return int(np.prod(shape)) * type_of(value).dtype.numpy.itemsize

    held = {value: size(value) for value in graph.block.args}
    staying, peak = set(held), 0
    origin, seen, updates, remote = {}, {}, {}, {}
    for op in ops:
        context = op.attr("name") if op.name == "memory.context" else context
        context = "main" if op.name == "memory.phase" else context
        for value in op.operands:
            if stored_type(value) is None:
                assert value in held
                assert value not in seen or seen[value] == updates[origin[value]]
        for value in op.results:
            if op.name in ("memory.buffer", "memory.variable"):
                origin[value], updates[value] = value, 0
                remote[value] = None if op.attr("role") == "activation" else 0
            elif op.name in ("memory.load", "memory.store", "memory.update"):
                origin[value] = origin[op.operands[0]]
            if op.name == "memory.update":
                updates[origin[value]] += 1
            if op.name == "memory.store":
                remote[origin[value]] = updates[origin[value]]
            if op.name == "memory.load":
                assert remote[origin[value]] == updates[origin[value]]
            if stored_type(value) is None:
                held[value] = size(value)
                seen.update({value: updates[origin[value]]} if value in origin else {})
                if context == "upload" or op.kind in ("Constant", "memory.variable"):
                    staying.add(value)
        peak = max(peak, sum(held.values()))
        if op.name == "memory.update" and op.operands[0] in staying:
            staying.remove(op.operands[0])
            staying.add(op.results[0])
        for value in {*op.operands, *op.results} - staying:
            if last.get(value, op) is op:
                held.pop(value, None)
    return peak


def schedule_or_retry(text, budget, options):
    """The scheduled model and its budget: the one given, or else the one that the refusal names."""
    try:
        (model := parse(text)).run(f"stream-memory{{budget={budget} {options}}}")
        return model, budget
    except MeshwrightError as error:
        enough = parse_bytes(re.search(r"use budget=(\S+)", error.message)[1])
    assert enough > budget
    (model := parse(text)).run(f"stream-memory{{budget={enough} {options}}}")
    return model, enough


WIDTHS = st.lists(st.sampled_from([8, 24, 64, 100]), min_size=2, max_size=9)
SKIPS = st.lists(st.tuples(st.integers(0, 3), st.integers(4, 8)), max_size=4)
OPTIONS = st.sampled_from(
    [
        "",
        "prefetch=0",
        "prefetch=3",
        "phases=3",
        "schedule=interleaving",
        "schedule=batch",
        "activations=off-chip",
        "weights=off-chip,on-demand",
    ]
)


@settings(max_examples=30, derandomize=True, database=None, deadline=None)
@given(WIDTHS, SKIPS, st.integers(1, 48), st.integers(1 << 10, 1 << 17), OPTIONS)
def test_inference_plans_keep_to_their_budget(
    tmp_path_factory, widths, skips, batch, budget, options
):
    text, options = chain(widths, skips), f"shapes=B:{batch} {options}"
    model, budget = schedule_or_retry(text, budget, options)
    assert simulate(model, batch) <= budget
    pipeline = f"stream-memory{{budget={budget} {options}}}"
    compiled = compile_model(text, tmp_path_factory.mktemp("plan"), pipeline)
    compiled.check(B=batch)
    with Runner(compiled.path, threads=1) as runner:
        runner.run(random_feeds(compiled.files[0], B=batch))
        assert runner.ranks[0].usage.peak <= budget
        assert runner.ranks[0].usage.moved == compiled.plan["memory"]["moved"]


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(WIDTHS, st.integers(1, 2), st.integers(1, 64), st.integers(1 << 12, 1 << 18), OPTIONS)
def test_training_plans_keep_to_their_budget(widths, accumulation, batch, budget, options):
    text = training_step(widths, accumulation=accumulation, batch=batch)
    model, budget = schedule_or_retry(text, budget, options)
    assert simulate(model, batch) <= budget


def test_eight_layers_of_one_mib_under_three(tmp_path):
    compiled = compile_model(chain([512] * 9), tmp_path, "stream-memory{budget=3MiB}")
    compiled.check(B=4)
    first = compiled.plan["memory"]["schedule"][0]
    assert first["load"] == ["w1", "w2"], "the second layer is prefetched"
    with Runner(compiled.path, threads=1) as runner:
        runner.run(random_feeds(compiled.files[0], B=4))
        assert 2 * MIB < runner.ranks[0].usage.peak <= 3 * MIB


def test_the_suggested_budget_is_the_smallest():
    text = chain([64, 256, 256, 64])
    _, enough = schedule_or_retry(text, 1000, "shapes=B:16")
    with pytest.raises(MeshwrightError, match="is too small"):
        parse(text).run(f"stream-memory{{budget={enough * 98 // 100} shapes=B:16}}")


def test_what_is_needed_soonest_stays(tmp_path):
    order = "abcadefgb"
    lines = [f"%{w} = onnx.Constant random({i}) : f32[64, 64]" for i, w in enumerate("abcdefg")]
    lines += [f"%h{i + 1} = onnx.MatMul %h{i}, %{w} : f32[1, 64]" for i, w in enumerate(order)]
    text = "\n".join(["onnx.graph @g(%h0: f32[1, 64]) {", *lines, "onnx.return %h9 }"])
    compiled = compile_model(text, tmp_path, "stream-memory{budget=34KiB prefetch=0}")
    loads = [
        name for entry in compiled.plan["memory"]["schedule"] for name in entry.get("load", ())
    ]
    assert (loads.count("a"), loads.count("b")) == (1, 2)
    compiled.check()


@pytest.mark.parametrize(
    "before", ["", "tp-shard{ranks=3},", "cp-shard,", "quantize{format=int4},", "sink-split,"]
)
def test_a_real_decoder_streams_after_other_passes(tmp_path, before):
    source, budget = export("llama", cache=True), 112 << 10
    feeds = source.feeds()
    np.savez(tmp_path / "feeds.npz", **feeds)
    outcome = opt_tool(
        source.path,
        f"--pass={before}stream-memory{{budget={budget}}}",
        *("--inputs", tmp_path / "feeds.npz", "-o", tmp_path / "m.onnx"),
    )
    assert outcome.status == 0 and "warning" not in outcome.err, outcome.err
    expected = compile_model(source, tmp_path, before).run(feeds)
    with Runner(tmp_path / "m.plan.json", threads=1) as runner:
        for _ in range(2):
            found = runner.run(feeds)
            np.testing.assert_allclose(found["logits"], expected["logits"], atol=1e-5)
        assert all(
            rank.usage.moved > 0 and rank.usage.peak <= budget for rank in runner.ranks.values()
        )


def test_stream_memory_is_held_back_until_last(tmp_path):
    compiled = compile_model(chain([64] * 5), tmp_path, "stream-memory{budget=24KiB},tp-shard")
    assert compiled.plan["memory"]["weights"] == 4 * 64 * 64 * 4 // 2
    with pytest.raises(MeshwrightError, match="has a memory schedule"):
        compiled.model.run("cp-shard")


def test_an_edit_that_breaks_the_budget_is_not_written(tmp_path):
    model = parse(chain([64] * 5))
    model.run("stream-memory{budget=40KiB}")
    edited = parse(model.text().replace("budget = 40960", "budget = 20000"))
    with pytest.raises(MeshwrightError, match="over the budget"):
        edited.save(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("512MiB", 512 * MIB),
        ("512MB", 512_000_000),
        ("0.5g", 512 * MIB),
        ("1.5 GiB", 1536 * MIB),
        ("64k", 65536),
        ("2Gi", 2048 * MIB),
        ("1e6", 1_000_000),
        ("1_048_576", MIB),
    ],
)
def test_sizes_read_as_people_type_them(text, count):
    assert parse_bytes(text) == count
    assert count <= parse_bytes(format_bytes(count, as_option=True)) < count * 1.01


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("budget=lots", 2, '"lots" is not a size'),
        ("budget=-1MiB", 2, "is not a size"),
        ("budget=0", 1, "budget 0 B is too small"),
        ("budget=1MiB shapes=B", 2, "write shapes=batch:4,seq:512"),
        ("budget=1MiB shapes=b:4", 1, 'no input has a size named "b"'),
        ("weights=elsewhere", 2, "is not part of a location"),
        ("place=w9=off-chip", 1, "matches no tensor"),
        ("weights=consecutive:3,min-sharded:1 replicas=4", 1, "groups of 3 do not divide 4"),
        ("stages=0", 2, "stages must be from 1"),
    ],
)
def test_bad_options_are_explained(options, status, message):
    outcome = opt_tool(f"--pass=stream-memory{{{options}}}", stdin=chain([8, 8]))
    assert outcome.status == status
    assert message in outcome.err
