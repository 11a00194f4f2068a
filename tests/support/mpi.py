"""Starts jobs of several processes: under MPI, or with our own launcher."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

# This launcher, with these transports, opens no network port.
LAUNCHER = shutil.which("mpiexec.gforker", path=Path(sys.executable).parent)
ENVIRONMENT = os.environ | {"UCX_TLS": "self,sm", "OMP_NUM_THREADS": "1"}
# A job that aborts leaves MPICH's queues in /dev/shm, named after the launcher's process id. A
# later job that got that id would read the old messages, so ranks talk through UCX's memory.
ENVIRONMENT["MPIR_CVAR_NOLOCAL"] = "1"
TOOL = ["-m", "meshwright.api.run_tool", "m.plan.json", "--inputs", "in.npz", "-o", "out.npz"]

needs_mpi = pytest.mark.skipif(
    not (LAUNCHER and find_spec("mpi4py")), reason="needs the mpich and mpi4py wheels"
)


def launch_own(folder, _count, arguments=TOOL):
    return _run(folder, [sys.executable, *arguments, "--processes"])


def launch(folder, count, arguments=TOOL):
    return _run(folder, [LAUNCHER, "-n", str(count), sys.executable, *arguments])


either_launcher = pytest.mark.parametrize(
    "start", [pytest.param(launch, marks=needs_mpi, id="mpi"), pytest.param(launch_own, id="own")]
)


def _run(folder, command):
    return subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=120
    )
