"""Collectives inside If, Loop and Scan."""

import numpy as np
import pytest
from meshwright.base.errors import MeshwrightError
from support import run
from support.mpi import TOOL, either_launcher
from support.plans import collective, rows, write_plan

LOOP = """g (float[2, 3] x, int64 n, bool go) => (float[2, 3] y, float[N, 2, 3] z) {{
    y, z = Loop({operands}, x) <body = b (int64 i, bool c, float[2, 3] s)
        => (bool more, float[2, 3] next, float[2, 3] kept) <int64 last = {{2}}> {{
        more = Less(i, last)
        sum = Add(s, x)
        next = If(more) <then_branch = t () => (float[2, 3] a) {{ a = {op}(sum) }},
                         else_branch = e () => (float[2, 3] b) {{ b = Neg(sum) }}>
        kept = Identity(s)
    }}>
}}"""
SCAN = """g (float[2, 3] x, int64 n, bool go) => (float[2] y, float[A, B] z) {{
    zero = Constant<value = float[2] {{0, 0}}>()
    y, z = Scan(zero, x) <num_scan_inputs = 1, scan_input_axes = [-1], {options},
        body = b (float[2] s, float[2] column) => (float[2] next, float[2] kept) {{
        sum = Add(s, column)
        next = {op}(sum)
        kept = Mul(next, column)
    }}>
}}"""
LARGEST = collective("all_reduce", 2, "max")
CASES = [(LOOP, {"operands": operands}) for operands in ("n, go", '"", go', 'n, ""')]
CASES += [
    (SCAN, {"options": "scan_input_directions = [1], scan_output_axes = [1]"}),
    (SCAN, {"options": "scan_output_directions = [1]"}),
]


def feeds(n=2, go=True):
    return {"x": np.arange(6, dtype=np.float32).reshape(2, 3), "n": np.array(n), "go": np.array(go)}


@pytest.mark.parametrize(("text", "how"), CASES)
def test_regions_run_as_in_onnxruntime(tmp_path, text, how):
    """The ranks hold equal values, so taking their maximum changes nothing."""
    (tmp_path / "plain").mkdir()
    plain = write_plan(tmp_path / "plain", [text.format(op="Identity", **how)])
    plan = write_plan(tmp_path, [text.format(op=LARGEST, **how)] * 2)
    for given in (feeds(), feeds(n=0), feeds(n=9), feeds(go=False)):
        found = run(plan, given)
        for name, expected in run(plain, given).items():
            np.testing.assert_array_equal(found[name], expected, strict=True)


@either_launcher
def test_processes_run_regions_in_step(tmp_path, start):
    text = LOOP.format(op=collective("all_reduce", 2, "sum"), operands="n, go")
    plan = write_plan(tmp_path, [text] * 2)
    np.savez(tmp_path / "in.npz", **feeds(n=9))
    done = start(tmp_path, 2, TOOL)
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], -11 * feeds()["x"])
    np.testing.assert_array_equal(run(plan, feeds(n=9))["y"], -11 * feeds()["x"])


def test_ranks_that_take_different_branches_are_an_error(tmp_path):
    text = f"""g (float[1] x, bool[1] flag) => (float[1] y) {{
        y = If(flag) <then_branch = t () => (float[1] a) {{ a = {LARGEST}(x) }},
                      else_branch = e () => (float[1] b) {{ b = Neg(x) }}>
    }}"""
    plan = write_plan(tmp_path, [text] * 2, {"flag": rows(2, 1)})
    with pytest.raises(MeshwrightError, match="rank 0 waits for ever"):
        run(plan, {"x": np.ones(1, np.float32), "flag": np.array([True, False])})
