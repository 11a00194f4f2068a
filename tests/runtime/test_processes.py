"""One rank in each process, under MPI and under our own launcher."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from meshwright.base.errors import MeshwrightError
from meshwright.runtime.processes import cores, launcher
from support import run
from support.mpi import TOOL, either_launcher, launch, launch_own, needs_mpi
from support.plans import collective, rows, write_plan

IN_PIECES = """
import meshwright.api.run_tool as run_tool
from meshwright.runtime.processes import mpi, transport
transport.AT_ONCE = 0
mpi.PIECE_BYTES, whole = 21, mpi._in_pieces

def counted(exchange, sent, received):
    def narrow(sent, received):
        assert max(sent.nbytes, received.nbytes) <= 21
        exchange(sent, received)
    whole(narrow, sent, received)

mpi._in_pieces = counted
run_tool.main()
"""


@pytest.mark.parametrize(
    ("start", "program", "width"),
    [
        pytest.param(launch, TOOL[:2], 5, marks=needs_mpi, id="mpi"),
        pytest.param(launch, ["-c", IN_PIECES], 5, marks=needs_mpi, id="mpi in pieces"),
        pytest.param(launch_own, TOOL[:2], 5, id="own"),
        pytest.param(launch_own, TOOL[:2], 100_001, id="own and large"),
    ],
)
def test_processes_agree_with_one_process_bit_for_bit(tmp_path, start, program, width):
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
        "x": np.random.default_rng(0).standard_normal((9, width), np.float32),
        "h": np.array([1, 2, 4], ml_dtypes.bfloat16),
    }
    np.savez(tmp_path / "in.npz", **feeds)
    done = start(tmp_path, 3, [*program, *TOOL[2:]])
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


@either_launcher
def test_a_failing_rank_ends_the_job(lookup, start):
    done = start(lookup, 2)
    assert done.returncode != 0
    assert "rank 1: onnxruntime failed" in done.stderr
    assert "Traceback" not in done.stderr
    assert not (lookup / "out.npz").exists()


def test_a_fault_that_all_ranks_find_is_reported_once(lookup):
    np.savez(lookup / "in.npz", j=np.array([0, 1]))
    done = launch_own(lookup, 2)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "the model has no input j" in done.stderr


def test_ranks_that_bring_different_shapes_are_an_error(tmp_path):
    text = "g (float[N] x) => (float[M] y) {{ z = Concat<axis = 0>({}) y = {}(z) }}"
    reduce = collective("all_reduce", 2, "sum")
    write_plan(tmp_path, [text.format(operands, reduce) for operands in ("x", "x, x")])
    np.savez(tmp_path / "in.npz", x=np.ones(200_000, np.float32))  # Only one rank sends at once.
    done = launch_own(tmp_path, 2)
    assert done.returncode == 1
    assert "rank 0 runs all_reduce of float32[200000] at y, but rank 1 runs" in done.stderr


@pytest.mark.parametrize(
    ("fate", "name"), [("os.kill(os.getpid(), 9)", "SIGKILL"), ("os._exit(143)", "SIGTERM")]
)
def test_a_killed_rank_is_named_and_the_others_are_ended(fate, name):
    script = f"""
import os, time
if os.environ["MESHWRIGHT_SOCKETS"].endswith(";"):
    {fate}
time.sleep(600)
"""
    with pytest.raises(MeshwrightError, match=f"rank 2 was ended by {name}"):
        launcher.launch([sys.executable, "-c", script], 3)


def test_ranks_end_when_their_launcher_is_killed():
    rank = """
import os, time
from meshwright.runtime.processes import sockets
sockets.join()
os.kill(os.getppid(), 9)
time.sleep(100)
print("still here")
"""
    script = "import sys; from meshwright.runtime.processes import launcher; "
    script += "launcher.launch(sys.argv[1:], 1)"
    command = [sys.executable, "-c", script, sys.executable, "-c", rank]
    done = subprocess.run(command, capture_output=True)  # It reads until the rank has gone too.
    assert (done.returncode, done.stdout) == (-9, b"")


def test_feeds_from_a_pipe_reach_every_rank(lookup):
    np.savez(feeds := lookup / "in.npz", i=np.array([0, 1]))
    command = [sys.executable, *TOOL, "--processes", "--inputs", "/dev/stdin"]
    subprocess.run(command, cwd=lookup, input=feeds.read_bytes(), check=True, timeout=120)
    assert np.load(lookup / "out.npz")["y"].tolist() == [3]


def test_cores_are_shared_out(monkeypatch):
    own = [frozenset({core, core + 5}) for core in range(5)]
    monkeypatch.setattr(cores, "_cores", lambda: own)
    if hasattr(os, "sched_setaffinity"):
        assert cores.shares_of_cores(2) == [{0, 1, 5, 6}, {2, 3, 4, 7, 8, 9}]
    assert not any(cores.shares_of_cores(6))
    free, bound = cores.Seat("a", frozenset(own)), cores.Seat("a", frozenset(own[:2]))
    assert free.threads([free, free, free._replace(host="b")]) == 2
    assert bound.threads([bound, cores.Seat("a", frozenset(own[2:]))]) == 2
    assert free.threads([free] * 8) == 1


@needs_mpi
def test_wrong_process_count(lookup):
    done = launch(lookup, 1)
    assert done.returncode == 1
    assert "the plan has 2 ranks, but MPI started 1 process; use mpiexec -n 2" in done.stderr


@needs_mpi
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
