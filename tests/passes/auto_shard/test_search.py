"""What `auto-shard` chooses, and whether what it prints is true."""

import json
import re
import shlex
from dataclasses import replace

import pytest
from meshwright.api import Generator, load, parse
from meshwright.base.load import Load
from meshwright.base.machine.reading import read_machine
from meshwright.ir.graph import graphs
from meshwright.passes.auto_shard.layout import Layout, Style
from meshwright.passes.auto_shard.search import Goal, Search
from meshwright.passes.estimate import estimate_module
from meshwright.rewrite.passes import Session
from pytest import approx
from support import checkpoints, opt_tool
from support.machines import FREE, decoder, device, machine_file

SHORT = "requests=1,prompt=4,output=64"
TENSOR, EXPERTS = Style(tensor=True), Style(tensor=True, experts=True)


def run(machine, pipeline="auto-shard", load=SHORT):
    flags = [f"--pass={pipeline}", "--machine", machine, "--load", load, "--dry-run"]
    return opt_tool(*flags, stdin=decoder())


def printed(outcome):
    """The flags of the best layout."""
    assert outcome.status == 0, outcome.err
    return shlex.split(re.search(r"^ +(--pass=.*)", outcome.err, re.M)[1])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return folder, checkpoints.save("experts", folder, num_hidden_layers=3)


def assert_priced_as_applied(read, layouts, machine):
    traffic, machine = Load(4, 40, 20), read_machine(machine)
    search = Search(graphs(read().module), traffic, Goal("latency"), Session())
    for layout in layouts:
        (model := read()).run(",".join(layout.passes()))
        exact = estimate_module(model.module, machine.only(layout.seats), traffic, {})
        found = search.price(layout, machine, traffic)
        assert found.memory == approx(exact.memory, rel=0.03), layout
        assert found.token == approx(exact.token, rel=0.03), layout
        assert found.first_token == approx(exact.first_token, rel=0.03), layout


def test_a_layout_is_priced_as_it_comes_out(tmp_path):
    layouts = [
        Layout(TENSOR, (0, 1, 2), 3, 1),
        Layout(TENSOR, tuple(range(8)), 8, 1),  # Four ranks share each KV head.
        Layout(TENSOR, (0, 1, 2), 3, 1, (5, 2, 1)),
        Layout(TENSOR, tuple(range(6)), 3, 1, (3, 1)),
        Layout(Style(tensor=True, sequence=True), (0, 1, 2, 3), 4, 1),
        Layout(Style(), (0, 1, 2), 1, 1),
        Layout(Style(tensor=True, context="tokens"), tuple(range(6)), 3, 2),
    ]
    machine = machine_file(tmp_path, link={"gb_per_s": 0.1, "latency_us": 20})
    assert_priced_as_applied(lambda: parse(decoder()), layouts, machine)


def test_a_layout_of_experts_or_caches_is_priced_as_it_comes_out(checkpoint, tmp_path):
    layouts = [Layout(EXPERTS, (0, 1, 2), 3, 1, (1, 1, 4)), Layout(TENSOR, (0, 1, 2), 3, 1)]
    layouts.append(Layout(Style(tensor=True, context="caches"), (0, 1, 2), 1, 3))
    assert_priced_as_applied(lambda: load(checkpoint[0]), layouts, machine_file(tmp_path))


@pytest.mark.parametrize("speeds", [(1, 1, 1), (1, 2, 4)])
def test_the_choice_generates_and_its_flags_write_the_same_files(checkpoint, tmp_path, speeds):
    folder, reference = checkpoint
    machine = machine_file(tmp_path, *(device("1MiB", speed) for speed in speeds))
    flags = [folder, "--machine", machine, "--load", "prompt=8,output=32", "--no-flush"]
    outcome = opt_tool(*flags, "--pass=auto-shard", "-o", tmp_path / "auto" / "m.onnx")
    assert opt_tool(*flags, *printed(outcome), "-o", tmp_path / "explicit" / "m.onnx").status == 0
    chosen, explicit = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("auto", "explicit")
    )
    assert chosen == explicit
    assert len(json.loads(chosen["m.plan.json"])["ranks"]) == 3
    assert ("shares" in printed(outcome)[0]) == (len(set(speeds)) > 1)
    with Generator(tmp_path / "auto" / "m.plan.json", threads=1) as generator:
        [row] = generator.generate([5, 9, 2], max_new_tokens=4)
    assert row.tokens == checkpoints.greedy(reference, [5, 9, 2], 4)[0]


def test_slow_links_call_for_stages_and_no_more_of_them_than_memory_needs(tmp_path):
    link = {"gb_per_s": 1, "latency_us": 5000}
    machine = machine_file(tmp_path, device("30MiB", count=4), link=link)
    assert printed(run(machine)) == ["--pass=pp-shard{ranks=2}"]


def test_a_fast_small_device_gets_what_it_can_hold(tmp_path):
    outcome = run(machine_file(tmp_path, device("30MiB", 10), device("30MiB", 1)))
    fast, slow = json.loads(outcome.out)["estimate"]["memory"]
    assert 27 << 20 < fast <= 30 << 20 and slow < 20 << 20


def test_the_fewest_devices_are_those_that_just_meet_the_limit(tmp_path):
    machine = machine_file(tmp_path)
    assert printed(run(machine, "auto-shard{goal=fewest}")) == ["--pass="]
    assert printed(run(machine, "auto-shard{goal=fewest token-ms=25}")) == [
        "--pass=tp-shard{ranks=2}"
    ]
    assert "no layout is that fast" in run(machine, "auto-shard{token-ms=1}").err


def test_throughput_takes_replicas_and_fills_their_memory(tmp_path):
    link = {"gb_per_s": 1e-3, "latency_us": 1000}
    machine = machine_file(tmp_path, device("64MiB", 1e3, 1e-2, count=2), link=link, overheads=FREE)
    outcome = run(machine, "auto-shard{goal=throughput}")
    assert printed(outcome)[:2] == ["--pass=", "--load"]
    assert "2 replicas of 1xunit" in outcome.err and "on device 0 and on 1" in outcome.err
    assert 56 << 20 < json.loads(outcome.out)["estimate"]["memory"][0] <= 64 << 20


def test_throughput_comes_close_to_a_limit_on_time(tmp_path):
    machine = machine_file(tmp_path, device(gb_per_s=1e6, tflops=1e-2))
    for limit in (300, 450):
        outcome = run(machine, f"auto-shard{{goal=throughput token-ms={limit}}}")
        assert 0.96 * limit < json.loads(outcome.out)["estimate"]["token_ms"] <= limit


def test_a_layout_that_comes_out_slower_than_priced_gives_way(tmp_path, monkeypatch):
    price = Search.price

    def flattering_stages(self, layout, machine, load):
        found = price(self, layout, machine, load)
        return replace(found, token=found.token / len(layout.stages) ** 3)

    monkeypatch.setattr(Search, "price", flattering_stages)
    assert printed(run(machine_file(tmp_path, device(count=2)))) == ["--pass=tp-shard{ranks=2}"]


def test_the_printed_line_has_the_other_passes_too(tmp_path):
    [line] = printed(run(machine_file(tmp_path), "auto-shard{ranks=2},quantize{format=int8}"))
    assert line == "--pass=quantize{format=int8},tp-shard{ranks=2}"


def test_each_way_out_of_a_refusal_works(tmp_path):
    machine = machine_file(tmp_path, device("25MiB", count=2))
    said = run(machine, load="requests=4,prompt=4,output=1000").err
    # 45.9 MiB of weights and 15.7 MiB of caches, in 50 MiB.
    assert "nothing fits 2xunit" in said and re.search(r"lacks 11\.\d MiB in all", said)
    requests, tokens = (
        int(re.search(rf"{w}: at most (\d+)", said)[1]) for w in ("requests", "context")
    )
    assert run(machine, load=f"requests={requests},prompt=4,output=1000").status == 0
    assert run(machine, load=f"requests=4,prompt=4,output={tokens - 4}").status == 0
    narrower, streamed = re.findall(r"--pass='(.*)'", said)
    for pipeline in (narrower, streamed):
        outcome = run(machine, pipeline, "requests=4,prompt=4,output=1000")
        assert outcome.status == 0 and "will not fit" not in outcome.err
    count = int(re.search(r"more devices: (\d+)xunit", said)[1])
    larger = machine_file(tmp_path, device("25MiB", count=count))
    assert run(larger, load="requests=4,prompt=4,output=1000").status == 0


def test_the_ways_out_keep_the_rest_of_the_command(tmp_path):
    machine = machine_file(tmp_path, device("5MiB", 10), device("10MiB"))
    said = run(machine, "quantize{format=int8},auto-shard{ranks=1},stream-memory{budget=1GiB}").err
    assert "no plan of 1 rank fits" in said and "it would fit with a plan of 2 ranks" in said
    flags = shlex.split(re.search(r"or more: (.*)", said)[1])
    assert flags[0].startswith("--pass=quantize{format=int8},stream-memory")
    outcome = opt_tool(*flags, "--load", SHORT, "--dry-run", stdin=decoder())
    assert outcome.status == 0 and "will not fit" not in outcome.err
    said = run(machine, "auto-shard{ranks=1}").err
    assert "--pass='quantize{format=int4},auto-shard{ranks=1}'" in said


def test_a_refusal_counts_what_all_replicas_lack(tmp_path):
    machine = machine_file(tmp_path, device("50MiB", count=2))
    said = run(machine, "auto-shard{ranks=1}", "requests=4,prompt=4,output=1000").err
    # Each has 45.9 MiB of weights and 7.8 MiB of caches.
    assert re.search(r"on 2 replicas of 1xunit, lacks 7\.\d+ MiB in all", said)


def test_a_model_without_caches_is_told_how_many_requests_fit(tmp_path):
    model = """onnx.graph @main(%x: f32[B, 1024]) {
      %w = onnx.Constant random(0) : f32[1024, 1024]
      %y = onnx.MatMul %x, %w : f32[B, 1024]
      onnx.return %y
    }"""
    flags = ["--pass=auto-shard", "--machine", machine_file(tmp_path, device("8MiB")), "--dry-run"]
    said = opt_tool(*flags, "--load", "requests=2048", stdin=model).err
    assert "fewer requests: at most 512" in said and "shorter context" not in said


def test_the_report_has_the_layouts_and_each_ranks_time_and_memory(tmp_path):
    flags = ["--pass=auto-shard", "--machine", machine_file(tmp_path, device(count=2))]
    assert opt_tool(*flags, "--report", tmp_path / "r.html", stdin=decoder()).status == 0
    page = (tmp_path / "r.html").read_text()
    assert "pp-shard{ranks=2}" in page and "1: unit" in page
    assert len(re.findall(r"ms matmuls, .*? MiB weights, ", page)) == 2


def test_devices_that_share_memory_gain_none_by_their_number(tmp_path):
    def shared(size):
        return machine_file(tmp_path, device(count=2), shared_memory=size)

    # The weights take 45.9 MiB: there is room for one copy, whole or divided.
    assert run(shared("60MiB"), "auto-shard{ranks=1}").status == 0
    said = run(shared("60MiB"), "auto-shard{show=9}", "requests=4,prompt=4,output=4").err
    assert "1xunit" in said and "replicas" not in said
    said = run(shared("40MiB")).err
    assert "nothing fits" in said and "from the disk" in said and "more devices" not in said


def test_a_refusal_counts_all_the_room_of_unlike_devices(tmp_path):
    said = run(machine_file(tmp_path, device("4MiB"), device("26MiB"))).err
    assert re.search(r"lacks 16\.\d MiB in all", said)


def test_the_default_load_is_one_that_the_model_takes(tmp_path):
    checkpoints.save("gpt2", tmp_path, n_positions=48)
    said = opt_tool(tmp_path, "--pass=auto-shard", "--machine=h100", "--dry-run").err
    assert "for requests=1,prompt=32,output=16" in said and "warning" not in said
