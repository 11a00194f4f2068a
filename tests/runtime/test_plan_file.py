import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from meshwright.api import MeshwrightError, Trainer
from support import run
from support.plans import rows, write_plan

FEEDS = {"x": np.float32([1, 2, 3, 4])}
EXPECTED = [-1, -2, -3, -4]


@pytest.fixture
def plan(tmp_path):
    text = "g (float[2] x) => (float[2] y) { y = Neg(x) }"
    return write_plan(tmp_path, [text] * 2, {"x": rows(2, 2), "y": rows(2, 2)})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_windows_editors_save_it(plan, encoding):
    text = json.dumps(json.loads(plan.read_text()) | {"note": "é"}, indent=2, ensure_ascii=False)
    plan.write_text(text, encoding, newline="\r\n")
    assert run(plan, FEEDS)["y"].tolist() == EXPECTED


def test_keys_that_running_does_not_need_may_hold_anything(plan):
    content = json.loads(plan.read_text()) | {"mesh": [2], "later": float("nan")}
    content["split"]["x"] |= {"over": 0, "later": None}
    entry = {"context": "main", "phase": "first", "until": None, "later": {}}
    content["memory"] = {"budget": None, "moved": "4 MB", "later": [], "schedule": [entry]}
    plan.write_text(json.dumps(content))
    assert run(plan, FEEDS)["y"].tolist() == EXPECTED


def test_the_name_given_to_opt_tool_finds_the_plan(plan):
    assert run(plan.with_name("m.onnx"), FEEDS)["y"].tolist() == EXPECTED


def divided(name="x", axis=0, ranges=([[0, 2]], [[2, 4]])):
    return {"split": {name: {"axis": axis, "ranges": ranges}}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, '"format" is 3, but this version reads 1 and 2'),
        ({"format": 2}, 'has "stages" if its "format" is 2, and only then'),
        ({"stages": [[0], [1]]}, 'has "stages" if its "format" is 2, and only then'),
        ({"format": 2, "stages": [[0], [0]]}, "must name each of the 2 ranks once"),
        ({"format": 2, "stages": [[0, 1], []]}, "the same number of ranks each"),
        ({"format": True}, '"format" is true'),
        ({"format": None}, "this is not a plan"),
        ({"ranks": []}, "one model file for each rank"),
        ({"ranks": "r0.onnx"}, 'ranks must be a list, not "r0.onnx"'),
        ({"ranks": ["r0.onnx", "gone.onnx"]}, "rank 1, gone.onnx, is not beside the plan"),
        ({"ranks": ["r0.onnx", "m.plan.json"]}, "not an ONNX model"),
        ({"devices": [0, True]}, r"m.plan.json: error: devices\[1\] must be an integer, not true"),
        ({"devices": [3, 3]}, "must give each rank a different integer"),
        ({"split": {"x": {"axis": 0}}}, r'split\["x"\].ranges is missing'),
        ({"memory": {"schedule": [{"context": "later"}]}}, "context must be one of upload, main"),
        ({"memory": {"schedule": [], "accumulation": 0}}, "accumulation must be 1 or more, not 0"),
        (
            {"memory": {"schedule": [], "state": {"w": {"versions": []}}}},
            r'memory.state\["w"\].versions must be a list of one or more names',
        ),
        (divided("z"), "names z, which is neither"),
        (divided(axis="0"), r'split\["x"\].axis must be an integer, not "0"'),
        (divided(axis=1), "divides axis 1 of x"),
        (divided(ranges=[[[0, 4]]]), "ranges for 1 ranks, but the plan has 2"),
        (
            divided(ranges=[[0, 2], [2, 4]]),
            r"ranges\[0\]\[0\] must be a range, \[start, stop\], not 0",
        ),
        (divided(ranges=[[[2, 0]], [[2, 4]]]), r"has the range \[2, 0\]"),
        (divided(ranges=[[[0, 2]], [[3, 5]]]), "gives index 2 to no rank"),
        (divided(ranges=[[[0, 1]], [[1, 4]]]), "gives rank 0 1 along axis 0"),
    ],
)
def test_faults_are_named(plan, change, message):
    plan.write_text(json.dumps(json.loads(plan.read_text()) | change))
    with pytest.raises(MeshwrightError, match=message):
        run(plan, FEEDS)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"format": 1,\n "ranks": [,]}', r"m.plan.json:2:12: error: the plan is not valid JSON"),
        (b"", "not valid JSON"),
        (b'{"format": 1, "format": 1}', "appears twice"),
        (b"\x08\x0b\xff\xfe\x81", "this is not a plan"),
        (b"[" * 100_000, "this is not a plan"),
    ],
    ids=["syntax", "empty", "repeated key", "binary", "deep"],
)
def test_text_that_is_no_plan(plan, data, message):
    plan.write_bytes(data)
    with pytest.raises(MeshwrightError, match=message):
        run(plan, FEEDS)


def mutate(value, generator):
    if isinstance(value, dict | list) and value and generator.random() < 0.85:
        key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if generator.random() < 0.1:
            del value[key]
        else:
            value[key] = mutate(value[key], generator)
        return value
    return generator.choice(
        [None, True, -1, 0, 3, 1.5, 10**30, "", "x" * 300, "\0", [], {}, [value]]
    )


def test_damaged_plans_never_crash(plan):
    original, generator, refused = plan.read_text(), random.Random(0), 0
    for trial in range(600):
        data = bytearray(json.dumps(mutate(json.loads(original), generator)).encode())
        if trial % 3 == 0:
            data[generator.randrange(len(data))] = generator.randrange(256)
        plan.write_bytes(data)
        try:
            y = run(plan, FEEDS)["y"].tolist()
        except MeshwrightError:
            refused += 1
        else:
            assert y in (EXPECTED, EXPECTED[:2])  # The latter where y is no longer listed.
    assert 400 < refused < 600


def test_a_trainer_needs_the_mesh_only_to_be_absent_or_well_formed(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "compatibility/19ea2e0/train2", tmp_path / "t")
    path = tmp_path / "t/m.plan.json"

    def weights(**change):
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
        with Trainer(path) as trainer:
            return {name: array.tolist() for name, array in trainer.weights().items()}

    assert weights() == weights(mesh=None)
    with pytest.raises(MeshwrightError, match=r"mesh.* must be an object, not \[2\]"):
        weights(mesh=[2])
