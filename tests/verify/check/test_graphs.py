"""Plans written by hand, each with one thing right or wrong."""

import json

import onnx
import pytest
from meshwright.api import MeshwrightError
from meshwright.base.part_records import PART_KEY
from meshwright.verify.check import check_plan
from support.plans import collective, rows, write_plan

SUM, GATHER = collective("all_reduce", 2, "sum"), collective("all_gather", 2)
HALVES = [[0, 2], [2, 4]]


def plan(folder, body, *, held=HALVES, y="float[B, 2]", split=None):
    """Each rank has two columns of `x`, and the rows of `w` that `held` says."""
    bodies = [body] * 2 if isinstance(body, str) else body
    texts = [
        f"""g (float[B, 2] x, float[B, 2] z, bool flag) => ({y} y)
        <float[2, 2] w = {{1, 2, 3, {rank}}}, int64[1] last = {{1}}> {{ {each} }}"""
        for rank, each in enumerate(bodies)
    ]
    path = write_plan(folder, texts, {"x": rows(2, 2) | {"axis": 1}} | (split or {}))
    for rank, ranges in enumerate(held or ()):
        model = onnx.load(folder / f"r{rank}.onnx")
        record = json.dumps([[0, 0, 4, [ranges]]])
        model.graph.initializer[0].metadata_props.add(key=PART_KEY, value=record)
        onnx.save(model, folder / f"r{rank}.onnx")
    return path


def branch(body):
    return f"g () => (float[B, 2] r) {{ {body} }}"


def under(condition):
    taken, other = branch(f"r = {SUM}(p)"), branch("r = Identity(z)")
    return f"p = MatMul(x, w)  y = If<then_branch = {taken}, else_branch = {other}>({condition})"


@pytest.mark.parametrize(
    "body",
    [
        f"p = MatMul(x, w)  s = {SUM}(p)  y = Add(s, z)",
        f"p = MatMul(x, w)  q = Mul(p, z)  r = Sub(q, p)  y = {SUM}(r)",
        f"p = ReduceSum(x, last)  s = {SUM}(p)  y = Div(z, s)",
        under("flag"),
    ],
)
def test_passes(body, tmp_path):
    assert check_plan(plan(tmp_path, body)).doubts == []


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = MatMul(x, w)", "y: rank 0 returns a partial sum"),
        (f"p = MatMul(x, w)  q = Relu(p)  y = {SUM}(q)", "q: .* Relu is not linear .* begins at p"),
        (f"p = MatMul(x, w)  q = Mul(p, p)  y = {SUM}(q)", "q: .* multiplied by another"),
        (f"p = Gemm(x, w, z)  y = {SUM}(p)", "p: .* bias"),
        (f"p = MatMul(x, w)  s = {SUM}(p)  y = {SUM}(s)", "y: .* equal copies"),
        (f"p = MatMul(x, w)  y = {collective('all_reduce', 2, 'max')}(p)", "reduction is max"),
        (f"p = MatMul(x, w)  y = {collective('all_reduce', 2, 'avg')}(p)", "reduction is avg"),
        (f"y = {SUM}(x)", "wrong group"),
        (f"y = {GATHER}(z)", "equal copies"),
        ("p = ReduceSum(x, last)  y = Div(z, p)", "Div is not linear"),
        (f"s = Softmax(x)  p = MatMul(s, w)  y = {SUM}(p)", "s: .* needs all of axis 1"),
        ("y = Relu(x)", r"returns its own part, \[0:2\]"),
        ("m = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(m)  " + under("c"), "condition"),
        ([f"p = MatMul(x, w)  y = {SUM}(p)", "p = MatMul(x, w)  y = Identity(p)"], "hang"),
        ([f"p = MatMul(x, w)  y = {SUM}(p)", f"p = MatMul(x, w)  y = {GATHER}(p)"], "hang"),
    ],
)
def test_finds(body, message, tmp_path):
    with pytest.raises(MeshwrightError, match=message):
        check_plan(plan(tmp_path, body))


@pytest.mark.parametrize(
    ("held", "message"),
    [
        (HALVES[::-1], "belongs with another rank's"),
        ([[0, 2], [1, 3]], "overlap"),
        ([[0, 2], [2, 5]], "cannot be the part"),
    ],
)
def test_finds_wrong_parts(held, message, tmp_path):
    with pytest.raises(MeshwrightError, match=message):
        check_plan(plan(tmp_path, f"p = MatMul(x, w)  y = {SUM}(p)", held=held))


def test_a_part_that_no_rank_holds_is_not_passed(tmp_path):
    path = plan(tmp_path, f"p = MatMul(x, w)  y = {SUM}(p)")
    for rank in (0, 1):
        file = tmp_path / f"r{rank}.onnx"
        file.write_bytes(file.read_bytes().replace(b"[[0, 0, 4,", b"[[0, 0, 6,"))
    [doubt] = check_plan(path).doubts
    assert "no rank holds [4:6]" in doubt.message


def test_an_output_must_be_divided_as_the_plan_says(tmp_path):
    split = rows(2, 2) | {"axis": 1}
    assert check_plan(plan(tmp_path, "y = Relu(x)", split={"y": split})).doubts == []
    split["ranges"].reverse()
    with pytest.raises(MeshwrightError, match="belongs with another rank's"):
        check_plan(plan(tmp_path, "y = Relu(x)", split={"y": split}))


@pytest.mark.parametrize(
    ("body", "held", "message"),
    [
        (f"p = MatMul(x, w)  y = {SUM}(p)", None, "do not say which part"),
        (f"s = trt.Mystery(x)  p = MatMul(s, w)  y = {SUM}(p)", HALVES, "Mystery is not an op"),
        (["y = Relu(z)", "a = Abs(z)  y = Relu(a)"], HALVES, "rank 1 runs Abs"),
    ],
)
def test_says_what_it_cannot_decide(body, held, message, tmp_path):
    outcome = check_plan(plan(tmp_path, body, held=held))
    assert any(message in doubt.message for doubt in outcome.doubts)
    with pytest.raises(MeshwrightError, match="undecided"):
        outcome.required()
