"""What a release wrote still opens, whole, and gives the same results.

`plan-format-2` has the first files of that format, since the release before it wrote format 1.
When one of these fails, mend the code: users cannot write their files again.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from meshwright.api import Runner, Trainer, load

RELEASES = sorted(path.parent for path in Path(__file__).resolve().parent.glob("*/samples.json"))
HINTED = [release for release in RELEASES if (release / "hints.json").exists()]


def samples(kind):
    found = [
        pytest.param(release, name, case, id=f"{release.name}/{name}")
        for release in RELEASES
        for name, case in json.loads((release / "samples.json").read_bytes())[kind].items()
    ]
    assert found
    return pytest.mark.parametrize(("release", "name", "case"), found)


def printed(model, release):
    return model.text().replace(f"{release}{os.sep}", "")


def check_results(plan, release, case):
    feeds, expected = (dict(np.load(release / case[key])) for key in ("inputs", "results"))
    if "steps" in case:
        with Trainer(plan) as trainer:
            for _ in range(case["steps"]):
                found = trainer.step(**feeds)
            found = {**found, **trainer.state()}
    else:
        with Runner(plan) as runner:
            found = runner.run(feeds)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        if value.dtype.kind == "f":  # Kernels round differently from one processor to the next.
            margin = 1e-5 * np.abs(value).max()
            np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=margin, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], value, err_msg=name)


@samples("texts")
def test_text_prints_and_runs_as_it_did(release, name, case, tmp_path):
    """Each form of a text: as printed, generic, and as written by hand."""
    usual = release / f"{name}.mlir"
    for path in [usual, *sorted(release.glob(f"{name}.*.mlir"))]:
        model = load(path)
        assert printed(model, release) == usual.read_text("utf-8"), path.name
        if case:
            plan = model.save(tmp_path / path.name / "m.onnx", target=case.get("target", "onnx"))
            check_results(plan, release, case)


@samples("plans")
def test_plan_gives_the_stored_results(release, name, case):
    check_results(release / name, release, case)


@samples("rules")
def test_rules_rewrite_as_they_did(release, name, case):
    model = load(release / case["before"])
    model.run("", rules=[release / name])
    assert printed(model, release) == (release / case["after"]).read_text("utf-8")


@pytest.mark.parametrize("release", HINTED, ids=lambda release: release.name)
def test_hints_still_name_the_devices(release, tmp_path, monkeypatch):
    monkeypatch.chdir(release)
    model = load("attention.mlir")
    model.run("fuse-attention,cp-shard{hints=hints.json}")
    plan = model.save(tmp_path / "m.onnx")
    stored = json.loads((release / "hinted" / "m.plan.json").read_bytes())
    assert json.loads(plan.read_bytes())["devices"] == stored["devices"]
    case = {"inputs": "attention/inputs.npz", "results": "hinted/results.npz"}
    check_results(plan, release, case)
