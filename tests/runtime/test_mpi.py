import ml_dtypes
import numpy as np
import pytest
from support import run
from support.mpi import TOOL, launch, needs_mpi
from support.plans import collective, rows, write_plan

pytestmark = needs_mpi


IN_PIECES = """
import meshwright.api.run_tool as run_tool
from meshwright.runtime import mpi
mpi.PIECE_BYTES, whole = 21, mpi._in_pieces

def counted(exchange, sent, received):
    def narrow(sent, received):
        assert max(sent.nbytes, received.nbytes) <= 21
        exchange(sent, received)
    whole(narrow, sent, received)

mpi._in_pieces = counted
run_tool.main()
"""


@pytest.mark.parametrize("program", [TOOL[:2], ["-c", IN_PIECES]], ids=["whole", "in pieces"])
def test_processes_agree_with_one_process_bit_for_bit(tmp_path, program):
    ops = [collective(kind, 3, "sum") for kind in ("all_reduce", "reduce_scatter")]
    ops += [collective(kind, 3) for kind in ("all_gather", "all_to_all")]
    ops += [collective(kind, 3, root=1) for kind in ("broadcast", "gather", "scatter")]
    ops += [collective("reduce", 3, "max", root=2), collective("all_reduce", 3, "avg")]
    names = [f"y{i}" for i in range(len(ops))]
    sizes = dict(zip(names, [3, 1, 9, 3, 3, 9, 1, 3, 3], strict=True))

    def text(rank):
        pair = "Identity" if rank == 1 else collective("all_reduce", 2, "sum", groups=[2, 0])
        outputs = ", ".join(f"float[{size}, N] {name}" for name, size in sizes.items())
        body = "\n".join(f"{name} = {op}(x)" for name, op in zip(names, ops, strict=True))
        return f"""g (float[3, N] x, bfloat16[1] h) => ({outputs}, bfloat16[1] p, float total) {{
            {body}
            p = {pair}(h)
            own = ReduceSum<keepdims = 0>(x)
            total = {ops[0]}(own)
        }}"""

    split = {name: rows(3, size) for name, size in (sizes | {"x": 3, "h": 1, "p": 1}).items()}
    plan = write_plan(tmp_path, [*map(text, range(3))], split)
    feeds = {
        "x": np.random.default_rng(0).standard_normal((9, 5), np.float32),
        "h": np.array([1, 2, 4], ml_dtypes.bfloat16),
    }
    np.savez(tmp_path / "in.npz", **feeds)
    done = launch(tmp_path, 3, [*program, *TOOL[2:]])
    assert done.returncode == 0, done.stderr
    found = np.load(tmp_path / "out.npz")
    assert found["p"].view(ml_dtypes.bfloat16).tolist() == [5, 2, 5]
    for name, expected in run(plan, feeds).items():
        assert found[name].dtype == ("V2" if name == "p" else expected.dtype)
        assert (found[name].shape, found[name].tobytes()) == (expected.shape, expected.tobytes())


@pytest.fixture
def lookup(tmp_path):
    """Rank 1 fails on its index, while rank 0 goes on to wait for it."""
    text = f"""g (int64[1] i) => (float[1] y) <float[2] table = {{1, 2}}> {{
        own = Gather(table, i)
        y = {collective("all_reduce", 2, "sum")}(own)
    }}"""
    write_plan(tmp_path, [text] * 2, {"i": rows(2)})
    np.savez(tmp_path / "in.npz", i=np.array([0, 9]))
    return tmp_path


def test_a_failing_rank_ends_the_job(lookup):
    done = launch(lookup, 2)
    assert done.returncode != 0
    assert "rank 1: onnxruntime failed" in done.stderr
    assert "Traceback" not in done.stderr
    assert not (lookup / "out.npz").exists()


def test_wrong_process_count(lookup):
    done = launch(lookup, 1)
    assert done.returncode == 1
    assert "the plan has 2 ranks, but MPI started 1 process; use mpiexec -n 2" in done.stderr


@pytest.mark.parametrize("fate", ["os.kill(os.getpid(), 9)", "raise KeyError", "sys.exit(3)"])
def test_a_rank_that_dies_between_steps_ends_the_job(lookup, fate):
    script = f"""
import os, sys
from meshwright.api import Runner
runner = Runner("m.plan.json")
print(runner.run({{"i": [0, 1]}})["y"], flush=True)
if 1 in runner.ranks:
    {fate}
runner.run({{"i": [0, 1]}})
print("went on")
"""
    done = launch(lookup, 2, ["-c", script])
    assert "[3.]" in done.stdout
    assert "went on" not in done.stdout
    assert done.returncode != 0 or "signaled" in done.stderr  # gforker exits with 0 after a kill.
