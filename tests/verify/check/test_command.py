"""`opt-tool --check`, the check of files and schedules, and the check on every save."""

import json
import shutil
from pathlib import Path
from unittest import mock

import onnx
import pytest
from meshwright.api import MeshwrightError, load
from meshwright.lowering import collectives
from support import opt_tool

ROOT = Path(__file__).parents[3]
LLAMA = ROOT / "examples" / "tiny_llama.onnx"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    model = load(LLAMA)
    model.run("tp-shard,pp-shard{ranks=2},stream-memory{budget=80KiB}")
    return model.save(tmp_path_factory.mktemp("plan") / "m.onnx", flush=False)


@pytest.fixture
def plan(written, tmp_path):
    return shutil.copytree(written.parent, tmp_path / "copy") / written.name


def edit_plan(path, edit):
    edit(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


def fault_in(plan):
    outcome = opt_tool("--check", plan)
    assert (outcome.status, outcome.out) == (1, "")
    return outcome.err


def test_passes_without_reading_weights(plan):
    for file in plan.parent.glob("*.data"):
        content = file.read_bytes()
        file.write_bytes(bytes(len(content) - 33) + content[-33:])
    outcome = opt_tool("--check", plan)
    assert outcome.status == 0 and outcome.out.startswith("passed: 4 ranks")


def test_a_side_file_of_another_rank(plan):
    first, second, *_ = sorted(plan.parent.glob("*.data"))
    shutil.copy(first, second)
    assert "another rank's" in fault_in(plan)


def test_a_side_file_that_lacks_its_middle(plan):
    file = min(plan.parent.glob("*.data"))
    file.write_bytes(file.read_bytes()[64:])
    assert "up to byte" in fault_in(plan)


def test_a_budget_that_is_not_kept(plan):
    edit_plan(plan, lambda document: document["memory"]["stages"][1].update(budget=9000))
    assert "rank 2 holds" in fault_in(plan)


def test_a_weight_that_is_never_loaded(plan):
    def forget(document):
        schedule = document["memory"]["stages"][0]["schedule"]
        loads = next(e["load"] for e in schedule if e["context"] == "main" and e.get("load"))
        schedule[-1].setdefault("load", []).append(loads.pop())

    edit_plan(plan, forget)
    assert "is not loaded" in fault_in(plan)


def test_a_stage_that_takes_another_type(plan):
    document = json.loads(plan.read_text())
    for name in document["ranks"][2:]:
        model = onnx.load(plan.with_name(name), load_external_data=False)
        passed = next(port for port in model.graph.input if port.name not in document["inputs"])
        passed.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
        plan.with_name(name).write_bytes(model.SerializeToString())
    assert "but an earlier stage hands on" in fault_in(plan)


def test_a_released_plan_is_undecided():
    assert "undecided" in fault_in(ROOT / "tests/compatibility/19ea2e0/tp2/m.plan.json")


def test_usage(tmp_path):
    assert opt_tool("--check").status == opt_tool(LLAMA, "--check", "--pass=tp-shard").status == 2
    assert "missing.plan.json" in fault_in(tmp_path / "missing.plan.json")
    outcome = opt_tool(LLAMA, "--pass=tp-shard", "--check", "-o", tmp_path / "m.onnx")
    assert outcome.status == 0 and "passed: 2 ranks" in outcome.err


def test_a_faulty_compiler_saves_nothing(tmp_path):
    model, output = load(LLAMA), tmp_path / "m.onnx"
    model.run("tp-shard")
    with mock.patch.object(collectives, "_lower", lambda op, graph: op.operands[0]):
        with pytest.raises(MeshwrightError, match="nothing was written"):
            model.save(output)
        assert opt_tool(LLAMA, "--pass=tp-shard", "-o", output).status == 1
        assert not any(tmp_path.glob("m*"))
        assert opt_tool(LLAMA, "--pass=tp-shard", "--no-check", "-o", output).status == 0
