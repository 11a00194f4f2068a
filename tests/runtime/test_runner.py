import ml_dtypes
import numpy as np
import onnx
import pytest
from meshwright.api import MeshwrightError, Runner
from meshwright.api.run_tool import run_tool
from support import run
from support.plans import collective, rows, write_model, write_plan

SUM = collective("all_reduce", 2, "sum")
ONES = np.ones(2, np.float32)


def twice(folder, text, split=None):
    return write_plan(folder, [text] * 2, split)


@pytest.mark.parametrize("name", ["BFLOAT16", "FLOAT8E4M3FN", "INT4", "UINT4"])
def test_types_that_numpy_lacks_cross_a_cut(tmp_path, name):
    number = onnx.TensorProto.DataType.Value(name)
    text = f"""g (float[3] x) => (float[3] y, {name.lower()}[3] narrow) {{
        narrow = Cast<to = {number}>(x)
        s = {SUM}(x)
        wide = Cast<to = 1>(narrow)
        y = Add(s, wide)
    }}"""
    results = run(twice(tmp_path, text), {"x": np.float32([1, 2, 7])})
    assert results["y"].tolist() == [3, 6, 21]
    assert results["narrow"].dtype == onnx.helper.tensor_dtype_to_np_dtype(number)
    assert results["narrow"].astype(np.float32).tolist() == [1, 2, 7]


def test_bf16_ops_without_a_kernel_round_each_result(tmp_path):
    text = "g (bfloat16[2, 2] x) => (bfloat16[2, 2] y) { p = MatMul(x, x) y = Sub(p, x) }"
    x = np.array([[16, 1], [1, 0]], ml_dtypes.bfloat16)
    y = run(write_model(tmp_path / "m.onnx", text), {"x": x})["y"]
    assert y.tolist() == [[240, 15], [15, 1]]  # 257 rounds to 256 before the subtraction.


def test_captures_sequences_and_constants_cross_a_cut(tmp_path):
    text = f"""g (float[2] x, bool c) => (float[2] y, float[?] joined, float[2] k) {{
        k = Constant<value = float[2] {{5, 6}}>()
        before = Neg(x)
        empty = SequenceEmpty<dtype = 1>()
        s = {SUM}(k)
        y = If(c) <
            then_branch = a () => (float[2] t) {{ t = Add(before, s) }},
            else_branch = b () => (float[2] e) {{ e = Mul(k, x) }}>
        one = SequenceInsert(empty, s)
        joined = ConcatFromSequence<axis = 0>(one)
    }}"""
    with Runner(twice(tmp_path, text)) as runner:
        found = runner.run({"x": ONES, "c": np.array(True)})
        assert [a.tolist() for a in found.values()] == [[9, 11], [10, 12], [5, 6]]
        assert runner.run({"x": ONES, "c": np.array(False)})["y"].tolist() == [5, 6]


def test_external_weights_and_defaults(tmp_path):
    text = f"g (float[2] x, float[2] w) => (float[2] y) {{ p = Mul(x, w) y = {SUM}(p) }}"
    plan = twice(tmp_path, text)
    for rank in range(2):
        model = onnx.load(path := tmp_path / f"r{rank}.onnx")
        model.graph.initializer.append(onnx.numpy_helper.from_array(ONES + rank, "w"))
        onnx.save(
            model, path, save_as_external_data=True, location=f"{rank}.data", size_threshold=0
        )
    with Runner(plan) as runner:
        assert runner.run({"x": ONES})["y"].tolist() == [3, 3]
        assert runner.run({"x": ONES, "w": 4 * ONES})["y"].tolist() == [8, 8]
    (tmp_path / "1.data").unlink()
    with pytest.raises(MeshwrightError, match=r"rank 1: .*1\.data"):
        run(plan, {"x": ONES})


def test_parts_may_be_unequal_interleaved_and_shared(tmp_path):
    split = {"axis": -1, "ranges": [[[3, 5], [0, 1]], [[1, 3], [0, 1], [4, 5]]]}
    texts = [f"g (float[B, {n}] x) => (float[B, {n}] y) {{ y = Neg(x) }}" for n in (3, 4)]
    x = np.arange(10, dtype=np.float32).reshape(2, 5)
    with Runner(write_plan(tmp_path, texts, {"x": split, "y": split})) as runner:
        assert str(runner.inputs["x"]) == "x: f32[B, 5]"
        assert runner.run_ranks({"x": x})[1]["y"][0].tolist() == [-1, -2, 0, -4]
        assert runner.run({"x": x})["y"].tolist() == (-x).tolist()


@pytest.fixture
def cache(tmp_path):
    text = f"""g (float[1, S] new, float[1, P] past) => (float[1, 1] y, float[1, T] present) {{
        present = Concat<axis = 1>(past, new)
        own = ReduceSum(present)
        y = {SUM}(own)
    }}"""
    return twice(tmp_path, text, dict.fromkeys(["new", "past", "present"], rows(2)))


NEW, EMPTY = np.float32([[1], [10]]), np.zeros((2, 0), np.float32)


def test_carried_state_stays_on_its_ranks(cache):
    with Runner(cache, carry={"present": "past"}) as runner:
        assert list(runner.run({"new": NEW, "past": EMPTY})) == ["y"]
        assert runner.run({"new": 2 * NEW})["y"].item() == 33
        with pytest.raises(MeshwrightError):
            runner.run({"new": NEW[0]})
        assert runner.state()["past"].tolist() == [[1, 2], [10, 20]]
        runner.reset()
        with pytest.raises(MeshwrightError, match="the feeds lack past"):
            runner.run({"new": NEW})
    with pytest.raises(MeshwrightError, match="closed"):
        runner.run({"new": NEW, "past": EMPTY})


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ({"y": "past"}, "divides them differently"),
        ({"cache": "past"}, "the outputs are y, present"),
        ({"present": "cache"}, "the inputs are new, past"),
    ],
)
def test_impossible_carry(cache, carry, message):
    with pytest.raises(MeshwrightError, match=message):
        Runner(cache, carry=carry)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"a": ONES}, r"the feeds lack b: f32\[N, 2\]"),
        ({"a": ONES, "b": np.eye(2, dtype="f"), "c": ONES}, "no input c; its inputs are a, b"),
        ({"a": ONES, "b": np.eye(2)}, "b is float64, .* convert it to float32"),
        ({"a": ONES, "b": ONES}, r"b has the shape \[2\]"),
        ({"a": ONES, "b": np.ones((2, 3), "f")}, r"b has the shape \[2, 3\]"),
        ({"a": ONES[:1], "b": np.eye(2, dtype="f")}, "give N two sizes: 1 in a and 2 in b"),
    ],
)
def test_wrong_feeds(tmp_path, feeds, message):
    text = "g (float[N] a, float[N, 2] b) => (float[N, 2] y) { y = Add(a, b) }"
    with pytest.raises(MeshwrightError, match=message):
        run(write_model(tmp_path / "m.onnx", text), feeds)


def test_command_steps_and_writes_whole_arrays(cache, tmp_path):
    np.savez(tmp_path / "in.npz", new=NEW.astype(">f4"), past=EMPTY)
    flags = ["--inputs", tmp_path / "in.npz", "-o", tmp_path / "new" / "out.npz"]
    flags += ["--steps", 3, "--carry", "present=past", "--provider", "CPU", "--optimize"]
    assert run_tool([str(word) for word in (cache, *flags)]) == 0
    results = np.load(tmp_path / "new" / "out.npz")
    assert results["y"].item() == 33
    assert results["present"].tolist() == [[1, 1, 1], [10, 10, 10]]


def test_command_keeps_bf16_and_awkward_names(tmp_path):
    text = "g (bfloat16[2] x) => (bfloat16[2] file) { file = Add(x, x) }"
    np.savez(tmp_path / "in.npz", x=np.array([1, 3], ml_dtypes.bfloat16))
    model, out = write_model(tmp_path / "m.onnx", text), tmp_path / "out.npz"
    assert run_tool([str(model), "--inputs", str(tmp_path / "in.npz"), "-o", str(out)]) == 0
    assert np.load(out)["file"].view(ml_dtypes.bfloat16).tolist() == [2, 6]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give them with --inputs"),
        (["--inputs", "absent.npz"], "absent.npz: error: cannot read the feeds"),
        (["--inputs", "m.plan.json"], "write them with numpy.savez"),
        (["--provider", "abacus"], "no provider abacus; it has"),
    ],
)
def test_command_errors_leave_no_output(cache, capsys, monkeypatch, flags, message):
    monkeypatch.chdir(cache.parent)
    assert run_tool([cache.name, "-o", "out.npz", *flags]) == 1
    assert message in capsys.readouterr().err
    assert not (cache.parent / "out.npz").exists()


@pytest.mark.parametrize("causal", [0, 1])
def test_multi_device_attention_attends_to_the_whole_sequence(tmp_path, causal):
    def text(op, length, more=""):
        kind = f"float[1, 2, {length}, 4]"
        node = f"y = {op}<is_causal = {causal}{more}>(q, k, v)"
        return f"g ({kind} q, {kind} k, {kind} v) => ({kind} y) {{ {node} }}"

    arrays = np.random.default_rng(0).standard_normal((3, 1, 2, 6, 4), np.float32)
    feeds = dict(zip("qkv", arrays, strict=True))
    split = dict.fromkeys("qkvy", rows(2, 3) | {"axis": 2})
    plan = twice(tmp_path, text("trt.Attention", 3, ", nb_rank = 2, TRT_decomposable = 1"), split)
    expected = run(write_model(tmp_path / "whole.onnx", text("Attention", 6)), feeds)
    np.testing.assert_allclose(run(plan, feeds)["y"], expected["y"], atol=1e-6)


def test_feeds_that_git_lfs_has_not_fetched(cache, capsys):
    feeds = cache.with_name("feeds.npz")
    feeds.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert run_tool([str(cache), "--inputs", str(feeds)]) == 1
    assert "git lfs pull" in capsys.readouterr().err
