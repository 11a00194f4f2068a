"""Streamed training steps follow a numpy trainer, whatever is offloaded and in any order."""

import numpy as np
import pytest
from meshwright.api import Runner
from meshwright.base.groups import Groups
from support import compile_model
from support.layered import train_with_numpy, training_step

WIDTHS = [12, 33, 47, 33, 21, 5]
OFF = "weights=off-chip optimizer=off-chip accumulators=off-chip activations=off-chip"
SHARDED = "optimizer=off-chip,{0},min-sharded:1 weights={0},min-sharded:1"


def whole_weight(runner, name):
    facts = runner.plan.document["memory"]["state"][name]
    if "sharded" not in facts:
        return runner.ranks[0].variable(name)
    members = Groups.parse(facts["sharded"], len(runner.ranks)).members(len(runner.ranks) - 1)
    flat = np.concatenate([runner.ranks[rank].variable(name) for rank in members])
    return flat[: np.prod(facts["shape"])].reshape(facts["shape"])


def train_and_compare(folder, options, *, replicas=1, accumulation=1, batch=8):
    text = training_step(WIDTHS, replicas=replicas, accumulation=accumulation, batch=batch)
    pipeline = "" if options is None else f"stream-memory{{{options}}}"
    compiled = compile_model(text, folder, pipeline)
    generator = np.random.default_rng(0)
    batches = [
        {
            "x": generator.standard_normal((batch, WIDTHS[0]), np.float32),
            "t": generator.standard_normal((batch, WIDTHS[-1]), np.float32) / batch,
        }
        for _ in range(3 * accumulation)
    ]
    losses, weights = train_with_numpy(WIDTHS, batches, accumulation)
    with Runner(compiled.path, threads=1) as runner:
        assert (list(runner.inputs), list(runner.outputs)) == (["x", "t"], ["loss"])
        found = [runner.run(feeds)["loss"] for feeds in batches]
        np.testing.assert_allclose(found, losses, rtol=1e-4)
        for index, weight in enumerate(weights):
            np.testing.assert_allclose(whole_weight(runner, f"w{index}"), weight, atol=1e-4)
        return compiled, max(rank.usage.peak for rank in runner.ranks.values())


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        None,
        OFF,
        f"phases=5 {OFF}",
        f"phases=5 stages=2 schedule=batch {OFF}",
        f"phases=3 schedule=batch-clustered-io recompute {OFF}",
        "phases=5 weights=off-chip,on-demand optimizer=off-chip,preload",
    ],
)
def test_offloaded_state_trains_like_numpy(tmp_path, options, accumulation):
    _, peak = train_and_compare(tmp_path, options, accumulation=accumulation)
    assert peak > 0


@pytest.mark.parametrize("domain", ["sharded", "consecutive:2", "orthogonal:2", "none"])
@pytest.mark.parametrize("options", ["phases=3", "budget=64KiB"])
def test_sharded_state_trains_like_numpy(tmp_path, domain, options):
    train_and_compare(tmp_path, f"{options} {SHARDED.format(domain)}", replicas=4)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("options", ["", "schedule=interleaving", "schedule=batch", "recompute"])
def test_training_keeps_to_a_budget(tmp_path, options, accumulation):
    compiled, peak = train_and_compare(
        tmp_path, f"budget=40KiB {options}", replicas=2, accumulation=accumulation
    )
    assert peak <= 40 << 10
    assert compiled.plan["memory"]["moved"] > 0


def test_a_budget_offloads_saved_activations_when_it_must(tmp_path):
    compiled, peak = train_and_compare(tmp_path, "budget=44KiB weights=off-chip", batch=48)
    stored = {
        name for entry in compiled.plan["memory"]["schedule"] for name in entry.get("store", ())
    }
    assert stored & {"h1", "h2"}
    assert peak <= 44 << 10


def test_plain_onnxruntime_can_step_the_written_model(tmp_path):
    import onnxruntime

    compiled = compile_model(training_step(WIDTHS), tmp_path, f"stream-memory{{phases=3 {OFF}}}")
    feeds = {"x": np.ones((8, 12), np.float32), "t": np.zeros((8, 5), np.float32)}
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(compiled.files[0], options)
    names, state, losses = [output.name for output in session.get_outputs()], {}, []
    for _ in range(2):
        results = dict(zip(names, session.run(None, feeds | state), strict=True))
        losses.append(results.pop("loss"))
        state = {name.removesuffix(".next"): value for name, value in results.items()}
    np.testing.assert_allclose(losses, train_with_numpy(WIDTHS, [feeds] * 2)[0], rtol=1e-4)
