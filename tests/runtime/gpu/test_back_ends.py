import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from meshwright.api import Generator, MeshwrightError, Runner, load
from meshwright.api.run_tool import run_tool
from support import run
from support.checkpoints import greedy, save
from support.plans import collective, rows, write_model, write_plan

PROMPT = list(range(3, 64))
ON = {"onnx": "--provider cuda", "tensorrt": "--backend tensorrt"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return folder, greedy(save("llama", folder, max_position_embeddings=128), PROMPT, 6)


def compiled(checkpoint, target, pipeline=""):
    model = load(checkpoint[0])
    model.run(pipeline)
    return model.save("m.onnx", target=target)


@pytest.mark.parametrize(
    ("target", "pipeline", "gpus"),
    [
        ("onnx", "tp-shard{ranks=2}", 2),
        ("onnx", "pp-shard{ranks=2}", 2),
        ("tensorrt", "tp-shard{ranks=2}", 2),
        ("tensorrt", "pp-shard{ranks=2}", 2),
        ("tensorrt", "cp-shard{ranks=2}", 2),
    ],
)
def test_ranks_generate_transformers_tokens(machine, checkpoint, target, pipeline, gpus):
    compiled(checkpoint, target, pipeline)
    ids = ",".join(map(str, PROMPT))
    done = machine.run(gpus, f"{ON[target]} --prompt-ids {ids} --max-new-tokens 6 --chunk 40")
    assert (done.returncode, "warning" in done.stderr) == (0, False), done.stderr
    _, logits = checkpoint[1]
    found = np.load("out.npz")["logits"][0]
    np.testing.assert_allclose(found, logits, atol=tolerance(machine, target) * abs(logits).max())


def tolerance(machine, target):
    """TensorRT-RTX may multiply f32 in TF32, which has ten bits."""
    return 1e-2 if target == "tensorrt" and not machine.stand_ins else 1e-4


@pytest.mark.parametrize("target", ON)
def test_only_logits_leave_the_gpu_and_one_engine_serves_many_requests(machine, checkpoint, target):
    machine.need(1, ON[target])
    plan, (_, logits) = compiled(checkpoint, target), checkpoint[1]
    option = {"provider": "cuda"} if target == "onnx" else {"backend": "tensorrt"}
    copied = machine.stand_ins.COPIED if machine.stand_ins else {}
    for _ in range(2):
        with Generator(plan, **option) as generator:
            generator.generate([5, 6], max_new_tokens=2)
            copied["to the host"] = 0
            [row] = generator.generate(PROMPT, max_new_tokens=6, logits=True)
        bound = tolerance(machine, target) * abs(logits).max()
        np.testing.assert_allclose(row.logits, logits, atol=bound)
        assert copied["to the host"] == (logits.nbytes if machine.stand_ins else 0)
    assert len([*Path("cache").glob("engines/*.engine")]) == (target == "tensorrt")


def test_every_collective_through_nccl(machine):
    ops = [collective(kind, 2, "sum") for kind in ("all_reduce", "reduce_scatter")]
    ops += [collective(kind, 2) for kind in ("all_gather", "all_to_all")]
    ops += [collective(kind, 2, root=1) for kind in ("broadcast", "gather", "scatter")]
    ops += [
        collective("reduce", 2, "max", root=0, groups=[1, 0]),
        collective("all_reduce", 2, "avg"),
    ]
    sizes = {f"y{i}": size for i, size in enumerate([2, 1, 4, 2, 2, 4, 1, 2, 2])}
    outputs = ", ".join(f"float[{size}, 3] {name}" for name, size in sizes.items())
    body = "\n".join(f"{name} = {op}(x)" for name, op in zip(sizes, ops, strict=True))
    text = f"""g (float[2, 3] x, bfloat16[1] h, int64[1] n)
        => ({outputs}, bfloat16[1] p, int64[1] m) {{
        {body}
        p = {ops[0]}(h)
        m = {ops[0]}(n)
    }}"""
    split = {name: rows(2, size) for name, size in (sizes | {"x": 2, "h": 1, "n": 1}).items()}
    plan = write_plan(machine.folder, [text] * 2, split)
    x, h = np.arange(12, dtype=np.float32).reshape(4, 3), np.array([1, 2], ml_dtypes.bfloat16)
    np.savez("in.npz", **(feeds := {"x": x, "h": h, "n": np.array([5, 6])}))
    done = machine.run(2, "--provider cuda --inputs in.npz")
    assert done.returncode == 0, done.stderr
    for name, expected in run(plan, feeds).items():
        assert np.load("out.npz")[name].tobytes() == expected.tobytes(), name


@pytest.fixture
def pairs(machine):
    """Four ranks that sum in two groups."""
    text = "g (float[1] x) => (float[1] y) {{ y = {}(x) }}"
    groups = [[0, 1], [0, 1], [2, 3], [2, 3]]
    texts = [text.format(collective("all_reduce", 2, "sum", groups=group)) for group in groups]
    write_plan(machine.folder, texts, {"x": rows(4), "y": rows(4)})
    np.savez("in.npz", x=np.float32([1, 2, 4, 8]))


def test_engines_keep_to_their_groups(machine, pairs):
    done = machine.run(4, "--backend tensorrt --inputs in.npz")
    assert done.returncode == 0, done.stderr
    assert np.load("out.npz")["y"].tolist() == [3, 3, 12, 12]


def test_a_tensorrt_that_ignores_groups_is_caught(stand_in, pairs):
    done = stand_in.run(4, "--backend tensorrt --inputs in.npz", IGNORES_GROUPS="1")
    assert (done.returncode, Path("out.npz").exists()) == (1, False)
    assert "summed [0, 1, 2, 3] to 10, so every result would be wrong" in done.stderr


def test_too_few_gpus(stand_in, pairs):
    done = stand_in.run(4, "--backend tensorrt --inputs in.npz", GPUS="3")
    assert done.returncode == 1
    assert "NCCL needs a GPU for each rank, but 4 ranks share 3 GPUs" in done.stderr
    done = stand_in.run(4, "--provider cuda --inputs in.npz", GPUS="3")
    assert "warning: tensors go by the host" in done.stderr
    assert np.load("out.npz")["y"].tolist() == [3, 3, 12, 12]


def test_ranks_that_each_see_only_their_own_gpu(stand_in, pairs):
    done = stand_in.run(4, "--backend tensorrt --inputs in.npz", GPUS="1", OWN_GPUS="1")
    assert done.returncode == 0, done.stderr


def test_an_input_that_is_returned_stays_valid(machine):
    machine.need()
    text = "g (float[2] x) => (float[2] x, float[2] y) { y = Neg(x) }"
    with Runner(write_model(Path("m.onnx"), text), provider="cuda", carry={"x": "x"}) as runner:
        runner.hold({"x": np.float32([1, 2])})
        assert [runner.run({})["y"].tolist() for _ in range(3)] == [[-1, -2]] * 3


def test_an_engine_updates_a_cache_in_place_and_what_is_held_stays(machine):
    machine.need(1, "tensorrt")
    text = """g (float[1, 1, 3, 1] old, float[1, 1, 1, 1] x, int64[1] at) => (float[1, 1, 3, 1] y) {
        y = TensorScatter(old, x, at)
    }"""
    with Runner(write_model(Path("m.onnx"), text), backend="tensorrt") as runner:
        runner.hold({"old": np.zeros((1, 1, 3, 1), "f4"), "x": np.ones((1, 1, 1, 1), "f4")})
        for at in range(3):
            assert runner.run({"at": np.array([at])})["y"].ravel().tolist() == [*np.eye(3)[at]]


def test_an_engine_does_not_ignore_a_feed_for_its_default(stand_in):
    text = "g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {2}> { y = Mul(x, w) }"
    runner = Runner(write_model(Path("m.onnx"), text), backend="tensorrt")
    with runner, pytest.raises(MeshwrightError, match="w cannot be fed"):
        runner.run({"x": np.float32([1]), "w": np.float32([3])})


def test_triton_gets_no_engine_that_was_built_for_another_gpu(stand_in, monkeypatch):
    write_model(Path("m.onnx"), "g (float[1] x) => (float[1] y) { y = Neg(x) }")
    for name in ("A100", "H100", "A100"):
        monkeypatch.setenv("GPU_NAME", name)
        assert run_tool(["m.onnx", "--triton", "models/m"]) == 0
    assert len(Path("builds.txt").read_text().splitlines()) == 2


def test_feeds_that_outgrow_the_profile_get_a_wider_engine(stand_in):
    path = write_model(Path("m.onnx"), "g (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }")
    with Runner(path, backend="tensorrt") as runner:
        for count in (3, 5, 8, 1):
            x = np.ones((count, 2), np.float32)
            np.testing.assert_array_equal(runner.run({"x": x})["y"], -x)
    built = [
        json.loads(line)["shapes"]["x"] for line in Path("builds.txt").read_text().splitlines()
    ]
    assert built == [[[3, 2]] * 3, [[1, 2], [5, 2], [8, 2]]]
