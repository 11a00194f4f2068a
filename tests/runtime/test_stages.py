"""Plans of format 2, on a sample that was written by hand: three stages of two ranks."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from meshwright.api import MeshwrightError, Runner
from support import run
from support.mpi import TOOL, launch, needs_mpi
from support.plans import write_model

SAMPLE = Path(__file__).with_name("samples") / "stages"
X = np.array([[1, 2, 3], [10, 20, 30]], np.float32)
FEEDS = {"x": X, "gain": np.float32(2), "count": np.array([100, 200], np.float32)}


def expected(x, count):
    return 2 * x.sum(0) + count - x + 2


@pytest.fixture
def plan(tmp_path):
    for path in SAMPLE.glob("*.onnxtxt"):
        onnx.save(onnx.parser.parse_model(path.read_text()), tmp_path / f"{path.stem}.onnx")
    return Path(shutil.copy(SAMPLE / "m.plan.json", tmp_path))


def rewrite(plan, **keys):
    plan.write_text(json.dumps(json.loads(plan.read_text()) | keys))
    return plan


def test_tensors_pass_by_position_and_collectives_count_within_a_stage(plan):
    results = run(plan, FEEDS)
    assert list(results) == ["next_count", "y"]
    assert results["next_count"].tolist() == [101, 201]
    np.testing.assert_array_equal(results["y"], expected(X, 200))


def test_a_state_stays_on_its_stage_through_many_batches(plan):
    with Runner(plan, carry={"next_count": "count"}, threads=1) as runner:
        later = {"x": X[:, :2], "gain": FEEDS["gain"]}
        first, second = runner.run_many([FEEDS, later])
        assert runner.state()["count"].tolist() == [102, 202]
    np.testing.assert_array_equal(first["y"], expected(X, 200))
    np.testing.assert_array_equal(second["y"], expected(X[:, :2], 201))


def test_an_output_is_carried_back_to_an_earlier_stage(plan):
    with Runner(plan, carry={"y": "x"}, threads=1) as runner:
        runner.run(FEEDS)
        y = runner.run({name: FEEDS[name] for name in ("gain", "count")}, ["y"])["y"]
    np.testing.assert_array_equal(y, expected(expected(X, 200), 200))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"outputs": ["y", "z"]}, '"outputs" names z, which no stage has'),
        ({"inputs": ["x", "gain"]}, 'takes count, which is not in "inputs" and no earlier stage'),
        ({"stages": [[0, 2], [1, 3], [4, 5]]}, "gives rank 2 0 along axis 0|has other inputs"),
    ],
)
def test_stages_that_do_not_fit_are_refused(plan, keys, message):
    with pytest.raises(MeshwrightError, match=message):
        Runner(rewrite(plan, **keys))


@needs_mpi
def test_processes_give_the_same_results(plan):
    np.savez(plan.with_name("in.npz"), **FEEDS)
    done = launch(plan.parent, 6, [*TOOL, "--steps=3", "--carry=next_count=count"])
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.load(plan.with_name("out.npz"))["y"], expected(X, 202))


@needs_mpi
@pytest.mark.parametrize(
    ("stage", "fate"),
    [(0, "sys.exit(0)"), (1, "sys.exit(0)"), (1, "os.kill(os.getpid(), 9)"), (1, "x = x + 5")],
)
def test_a_stage_that_dies_ends_the_job(tmp_path, stage, fate):
    """With the last fate, the stage fails on an index that is out of range."""
    write_model(tmp_path / "a.onnx", "g (int64[1] x) => (int64[1] h) { h = Identity(x) }")
    write_model(
        tmp_path / "b.onnx",
        "g (int64[1] h, int64[1] x) => (int64[1] y) { y = Gather(h, x) }",
    )
    plan = {"format": 2, "ranks": ["a.onnx", "b.onnx"], "stages": [[0], [1]]}
    (tmp_path / "m.plan.json").write_text(json.dumps(plan))
    script = f"""
import os, sys, numpy
from meshwright.runtime.runner import Runner
runner, x = Runner("m.plan.json"), numpy.array([0])
print(runner.run({{"x": x}})["y"], flush=True)
if {stage} in runner.ranks:
    {fate}
runner.run_many([{{"x": x}}] * 3)
print("went on")
"""
    done = launch(tmp_path, 2, ["-c", script])
    assert "[0]" in done.stdout and "went on" not in done.stdout
    assert done.returncode != 0 or "signaled" in done.stderr  # gforker exits with 0 after a kill.
