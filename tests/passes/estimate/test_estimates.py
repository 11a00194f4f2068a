"""Estimates against sums made by hand, on machines with round figures."""

import json

import pytest
from meshwright.base.machine.gpus import GPUS, PCIE
from meshwright.base.machine.reading import read_machine
from pytest import approx
from support import opt_tool
from support.machines import FREE, decoder, device, machine_file

LAYER = 4 * 512 * (512 + 128 + 128 + 512 + 2 * 2048)
TABLE = 4 * 512 * 1000
CACHE_PER_TOKEN = 4 * 2 * 2 * 64 * 4
SHORT = "requests=1,prompt=2,output=2"
EXPERTS = """onnx.graph @main(%x: f32[R, 512], %experts: i64[R]) {
  %w = onnx.Constant random(1) : f32[16, 512, 512]
  %y = tensor.routed_matmul %x, %w, %experts : f32[R, 512]
  onnx.return %y
}"""


def estimate(machine, pipeline="", load=SHORT, model=None):
    flags = [f"--pass={pipeline}", "--machine", machine, "--load", load, "--dry-run"]
    outcome = opt_tool(*flags, stdin=model or decoder())
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)["estimate"] | {"said": outcome.err}


def test_a_token_reads_every_matrix_once_and_only_a_row_of_the_table(tmp_path):
    found = estimate(machine_file(tmp_path))
    assert found["token_ms"] == approx((4 * LAYER + TABLE) / 1e6, rel=0.01)
    assert found["memory"] == [approx(4 * LAYER + 2 * TABLE, rel=0.01)]


def test_a_runtime_that_repacks_holds_the_largest_matrix_twice(tmp_path):
    found = estimate(machine_file(tmp_path, overheads={"repacks": True}))
    assert found["memory"] == [approx(4 * LAYER + 2 * TABLE + 4 * 512 * 2048, rel=0.01)]


def test_a_cache_is_held_once_at_its_longest_and_read_at_its_average(tmp_path):
    found = estimate(
        machine_file(tmp_path, batching="static"), load="requests=4,prompt=2,output=50000"
    )
    assert found["memory"] == [approx(4 * LAYER + 2 * TABLE + 200000 * CACHE_PER_TOKEN, rel=0.01)]
    assert found["token_ms"] == approx(
        (4 * LAYER + TABLE + 100000 * CACHE_PER_TOKEN) / 1e6, rel=0.01
    )


def test_a_fixed_batch_takes_a_run_for_each_request(tmp_path):
    model, load = decoder().replace("[B,", "[1,"), "requests=3,prompt=2,output=1000"
    found = estimate(machine_file(tmp_path, batching="static"), "", load, model)
    one = 4 * LAYER + TABLE + 500 * CACHE_PER_TOKEN
    assert found["token_ms"] == approx(3 * one / 1e6, rel=0.01)
    assert found["memory"] == [approx(4 * LAYER + 2 * TABLE + 3000 * CACHE_PER_TOKEN, rel=0.01)]


def test_a_narrow_cache_is_read_as_it_is_stored(tmp_path):
    machine, load = machine_file(tmp_path), "prompt=2,output=1000000"
    wide, narrow = (estimate(machine, p, load) for p in ("", "quantize-cache{format=int8}"))
    assert narrow["token_ms"] == approx(wide["token_ms"] / 4, rel=0.1)
    assert narrow["memory"][0] == approx(wide["memory"][0] / 4, rel=0.1)


def test_a_prompt_is_bound_by_multiplying_and_delays_the_other_requests(tmp_path):
    machine = machine_file(tmp_path, device(gb_per_s=1e6, tflops=1e-3))
    alone = estimate(machine, load="requests=1,prompt=20,output=10")
    flops = 2 * (4 * LAYER + TABLE) / 4
    assert alone["first_token_ms"] == approx(20 * flops / 1e6, rel=0.01)
    three = estimate(machine, load="requests=3,prompt=20,output=10")
    assert three["token_ms"] == approx((3 + 2 * 20 / 10) * flops / 1e6, rel=0.02)


@pytest.mark.parametrize("output", [1, 4])
def test_short_answers_come_no_faster_than_their_prompts_are_read(tmp_path, output):
    machine = machine_file(tmp_path, device(gb_per_s=1e6, tflops=1e-3))
    alone = estimate(machine, load="prompt=500")["first_token_ms"]
    found = estimate(machine, load=f"requests=100 prompt=500 output={output}")
    assert found["first_token_ms"] + (output - 1) * found["token_ms"] == approx(
        100 * alone, rel=0.02
    )


@pytest.mark.parametrize(
    ("gpu", "options", "is_said"),
    [("h100", "", True), ("a100", "", False), ("h100", "activations=dynamic", False)],
)
def test_it_says_when_it_counts_on_rounded_activations(gpu, options, is_said):
    said = estimate(gpu, f"quantize{{format=fp8 {options}}}", model=decoder(1))["said"]
    assert ("priced with activations rounded" in said) == is_said


def test_projections_of_one_input_share_a_launch_and_views_need_none(tmp_path):
    overheads = FREE | {"launch_us": 1000}
    machine = machine_file(tmp_path, device(gb_per_s=1e6), overheads=overheads)
    # The lookup and the head; in a layer four matmuls, attention, the appends, Relu and two Adds.
    assert estimate(machine)["token_ms"] == approx(2 + 4 * 9, rel=0.001)


def test_each_stage_pays_for_its_own_run(tmp_path):
    machine = machine_file(
        tmp_path, device(count=2, gb_per_s=1e6), overheads=FREE | {"run_us": 1e3}
    )
    times = [estimate(machine, passes)["token_ms"] for passes in ("", "tp-shard", "pp-shard")]
    assert times == approx([1, 1, 2], rel=0.001)


def test_slow_attention_reads_the_cache_slowly_and_the_weights_as_before(tmp_path):
    machine = machine_file(tmp_path, overheads=FREE | {"attention_rate": 0.25})
    found = estimate(machine, load="prompt=2,output=20000")
    cache = 10000 * CACHE_PER_TOKEN
    assert found["token_ms"] == approx((4 * LAYER + TABLE + 4 * cache) / 1e6, rel=0.01)


@pytest.mark.parametrize("overlap", [1, 0, -1])
def test_the_shorter_of_reading_and_multiplying_hides_or_hinders(tmp_path, overlap):
    # Multiplying by a weight takes a quarter of the time that reading it does.
    machine = machine_file(tmp_path, device(tflops=2e-3), overheads=FREE | {"overlap": overlap})
    reading = (4 * LAYER + TABLE) / 1e6
    assert estimate(machine)["token_ms"] == approx(reading * (1 + (1 - overlap) / 4), rel=0.01)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_runtime_that_widens_holds_and_reads_16_bits_as_32(tmp_path, dtype):
    machine = machine_file(tmp_path, overheads=FREE | {"widens": True})
    found = estimate(machine, model=decoder().replace("f32", dtype))
    assert found["token_ms"] == approx((4 * LAYER + TABLE) / 1e6, rel=0.01)
    assert found["memory"] == [approx(4 * LAYER + 2 * TABLE, rel=0.01)]


def test_only_bf16_pays_for_converting(tmp_path):
    overheads = FREE | {"launch_us": 1000, "bf16_cost": 3}
    machine = machine_file(tmp_path, device(gb_per_s=1e6), overheads=overheads)
    models = (decoder().replace("f32", dtype) for dtype in ("f16", "bf16"))
    # The lookup reads no activation.
    assert [estimate(machine, model=m)["token_ms"] for m in models] == approx(
        [38, 1 + 37 * 3], rel=0.001
    )


def test_ranks_wait_for_the_slowest_unless_their_parts_follow_their_speeds(tmp_path):
    machine = machine_file(tmp_path, device(gb_per_s=3), device(gb_per_s=1))
    model = decoder(kv_heads=8)
    alone = estimate(machine, model=model)["token_ms"]
    assert estimate(machine, "tp-shard", model=model)["token_ms"] == approx(alone * 3 / 2, rel=0.02)
    weighted = estimate(machine, "tp-shard{shares=3,1}", model=model)
    assert weighted["token_ms"] == approx(alone * 3 / 4, rel=0.02)
    assert weighted["memory"][0] == approx(3 * weighted["memory"][1], rel=0.02)


def test_an_export_with_unequal_caches_is_still_priced_as_a_decoder(tmp_path):
    model, load = decoder(kv_heads=4), "prompt=2,output=100000"
    large, small = estimate(machine_file(tmp_path), "tp-shard{shares=3,1}", load, model)["memory"]
    whole = 4 * LAYER + 2 * TABLE + 100000 * 2 * CACHE_PER_TOKEN
    assert (large, small) == approx((whole * 3 / 4, whole / 4), rel=0.01)


def test_collectives_between_nodes_go_over_the_network(tmp_path):
    network = {"gb_per_s": 1e9, "latency_us": 500}
    within = estimate(machine_file(tmp_path, network=network), "tp-shard")
    across = estimate(machine_file(tmp_path, network=network, node=1), "tp-shard")
    # Nine all-reduces of two hops each, and the gather of the logits.
    assert across["token_ms"] - within["token_ms"] == approx(9.6, rel=0.01)


def test_unlike_gpus_share_no_nvlink_and_like_ones_share_a_node():
    assert read_machine("1xh100+1xh200").link([0, 1]) is PCIE
    assert read_machine("2xrtx4090+8xh100").link(range(2, 10)) is GPUS["h100"].link
    assert read_machine("1xa100+7xh100,node=4").homes == [0, 0, 0, 0, 1, 1, 1, 1]


def test_the_engines_all_reduce_is_cheaper_over_nvlink_only():
    def gain(gpu):
        plain, fused = (estimate(f"2x{gpu}{s}", "tp-shard") for s in ("", ",collectives=fused"))
        return plain["token_ms"] - fused["token_ms"]

    assert gain("h100") == approx(9 * (7 - 2.85) / 1e3, rel=0.05)
    assert gain("l40s") == 0


def test_stages_gain_only_when_several_requests_are_in_flight(tmp_path):
    machine = machine_file(tmp_path, device(count=2, gb_per_s=1e6, tflops=1e-3), batching="static")

    def gain(load):
        return (
            estimate(machine, "", load)["token_ms"]
            / estimate(machine, "pp-shard", load)["token_ms"]
        )

    assert gain(SHORT) == approx(1, rel=0.01)
    assert gain("requests=8,prompt=2,output=2") == approx(
        (4 * LAYER + TABLE) / (2 * LAYER + TABLE), rel=0.01
    )


@pytest.mark.parametrize("rows", [1, 16, 200])
def test_only_experts_that_have_rows_are_read(tmp_path, rows):
    found = estimate(machine_file(tmp_path), load=f"requests={rows},prompt=1", model=EXPERTS)
    touched = 16 * (1 - (15 / 16) ** rows)
    assert found["token_ms"] == approx((touched * 512 + 2 * rows) * 512 * 4 / 1e6, rel=0.01)


def test_values_that_are_no_tensors_are_priced_too(tmp_path):
    model = """onnx.graph @main(%x: f32[B, 1000]) {
      %columns = onnx.SplitToSequence %x {axis = 1} : seq<f32[B, 1]>
      %y = onnx.ConcatFromSequence %columns {axis = 1} : f32[B, 1000]
      onnx.return %y
    }"""
    assert estimate(machine_file(tmp_path), model=model)["memory"] == [2 * 4000]


def test_a_rank_that_will_not_fit_is_named_with_what_it_lacks(tmp_path):
    machine = machine_file(tmp_path, device(), device(memory="20MiB"))
    said = estimate(machine, "tp-shard")["said"]
    assert "warning: rank 1 will not fit: it needs 23" in said and "more than its unit has" in said


def test_fewer_ranks_get_the_fastest_devices_unless_told_otherwise():
    assert estimate("2xl40s+2xh100", "tp-shard")["gpus"] == ["h100", "h100"]
    assert estimate("2xl40s+2xh100,use=3+0", "tp-shard")["gpus"] == ["h100", "l40s"]


def test_a_later_pass_drops_the_estimate():
    text = opt_tool("--machine", "h100", stdin=decoder(1)).out
    assert "estimate" in json.loads(opt_tool("--dry-run", stdin=text).out)
    assert "estimate" not in json.loads(opt_tool("--pass=tp-shard", "--dry-run", stdin=text).out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--machine 8xh300", 'no GPU "h300"; the GPUs are a100'),
        ("--machine 0xh100", 'cannot read "0xh100"'),
        ("--machine 2xh100,colectives=fused", "did you mean collectives?"),
        ("--machine 2xh100,use=0+2", "use must be some of the 2 devices"),
        ("--machine 2xh100 --load prompt=0", "prompt must be from 1"),
        ("--machine 2xh100 --load batch=2", 'cannot read "batch=2"'),
        ("--load requests=2", "--load has no effect without --machine"),
        ("--machine h100 --pass=tp-shard", "has 2 ranks, and --machine has only 1 device"),
    ],
)
def test_bad_flags_are_explained(flags, message):
    outcome = opt_tool(*flags.split(), stdin=decoder(1))
    assert outcome.status and message in outcome.err


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "mine"}, 'the device "mine" needs memory, gb_per_s and tflops'),
        ({"name": "h100", "gb_per_s": 0}, "devices[0].gb_per_s must be a positive number"),
        ({"name": "h100", "memroy": 1}, "unknown key devices[0].memroy"),
        ({"name": "h100", "memory": [1]}, "devices[0].memory must be a size"),
        ({"name": "h100", "memory": 24}, 'give it a unit, as in "24GiB"'),
        ({"name": "h100", "reserve": "2"}, "a size of 2 bytes"),
        ({"name": "h100", "reserve": "1TiB"}, "no memory beyond its reserve"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, entry, message):
    outcome = opt_tool("--machine", machine_file(tmp_path, entry), stdin=decoder(1))
    assert outcome.status == 1 and "machine.json: error" in outcome.err and message in outcome.err
