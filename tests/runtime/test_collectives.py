import ml_dtypes
import numpy as np
import pytest
from meshwright.api import MeshwrightError, Runner
from support.plans import collective, rows, write_plan

X = np.array([[1, 2, 3], [4, 5, 6], [-7, 8, 0]], np.float32)


def each_rank(folder, texts, x=X):
    with Runner(write_plan(folder, texts, {"x": rows(len(texts))})) as runner:
        results = runner.run_ranks({"x": x})
    return [results[rank]["y"].tolist() for rank in range(len(texts))]


def program(op):
    return f"""g (float[1, 3] x) => (float[?] y) <int64[1] axes = {{0}}> {{
        row = Squeeze(x, axes)
        y = {op}(row)
    }}"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("all_reduce", 3, "sum"), [[-2, 15, 9]] * 3),
        (("all_reduce", 3, "max"), [[4, 8, 6]] * 3),
        (("all_reduce", 3, "min"), [[-7, 2, 0]] * 3),
        (("all_reduce", 3, "prod"), [[-28, 80, 0]] * 3),
        (("all_reduce", 3, "avg"), [[np.float32(-2 / 3), 5, 3]] * 3),
        (("all_gather", 3), [[1, 2, 3, 4, 5, 6, -7, 8, 0]] * 3),
        (("reduce_scatter", 3, "sum"), [[-2], [15], [9]]),
        (("all_to_all", 3), [[1, 4, -7], [2, 5, 8], [3, 6, 0]]),
        (("broadcast", 3, "none", 1), [[4, 5, 6]] * 3),
        (("reduce", 3, "sum", 2), [[0, 0, 0], [0, 0, 0], [-2, 15, 9]]),
        (("gather", 3, "none", 0), [[1, 2, 3, 4, 5, 6, -7, 8, 0], [0] * 9, [0] * 9]),
        (("scatter", 3, "none", 2), [[-7], [8], [0]]),
    ],
)
def test_each_kind(tmp_path, arguments, expected):
    assert each_rank(tmp_path, [program(collective(*arguments))] * 3) == expected


def test_groups_are_ordered_and_others_need_not_take_part(tmp_path):
    pair = program(collective("all_gather", 2, groups=[2, 0]))
    joined = [-7, 8, 0, 1, 2, 3]
    assert each_rank(tmp_path, [pair, program("Neg"), pair]) == [joined, [-4, -5, -6], joined]


def test_narrow_floats_are_rounded_once(tmp_path):
    text = f"g (bfloat16[1] x) => (bfloat16[1] y) {{ y = {collective('all_reduce', 3, 'sum')}(x) }}"
    x = np.array([256, 1, 1], ml_dtypes.bfloat16)
    assert each_rank(tmp_path, [text] * 3, x) == [[258]] * 3


SUM = collective("all_reduce", 2, "sum")


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([SUM, "Neg"], "rank 0 waits for ever at all_reduce"),
        ([SUM, collective("all_gather", 2)], "but rank 1 runs all_gather"),
        ([collective("all_to_all", 2)] * 2, "does not divide by 2"),
        ([collective("all_reduce", 4, "sum")] * 2, "joins 4 ranks, but its group has 2"),
        ([collective("all_reduce", 2, "SUM")] * 2, "reduce_op is SUM"),
        ([collective("broadcast", 2, root=2)] * 2, "root 2 is not one of 2"),
        ([collective("all_gather", 2, groups=[0, 5])] * 2, r"groups is \[0, 5\]"),
        ([collective("shuffle", 2)] * 2, "collective_operation is shuffle"),
    ],
)
def test_what_would_hang_or_corrupt_is_an_error(tmp_path, ops, message):
    with pytest.raises(MeshwrightError, match=message):
        each_rank(tmp_path, [*map(program, ops)], X[:2])
