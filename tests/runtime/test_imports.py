"""Running a plan needs no compiler."""

import subprocess
import sys

import numpy as np
import pytest
from meshwright import api
from support.plans import rows, write_plan

CHECK = """
import atexit, sys
atexit.register(lambda: print("xdsl" in sys.modules))
"""


def loads_xdsl(code, *arguments):
    command = [sys.executable, "-P", "-c", CHECK + code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {"True": True, "False": False}[done.stdout.split()[-1]]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import meshwright.runtime.runner", False),
        ("from meshwright.api import Generator, Runner, Trainer, MeshwrightError", False),
        ("from meshwright.api import load", True),
    ],
)
def test_only_the_compiler_imports_xdsl(code, expected):
    assert loads_xdsl(code) is expected


def test_meshwright_run_does_not_import_xdsl(tmp_path):
    text = "g (float[1] x) => (float[1] y) { y = Neg(x) }"
    plan = write_plan(tmp_path, [text] * 2, {"x": rows(2), "y": rows(2)})
    np.savez(feeds := tmp_path / "feeds.npz", x=np.float32([1, 2]))
    code = "from meshwright.api.launch import run_tool; run_tool()"
    assert not loads_xdsl(code, plan, "--inputs", feeds)


def test_every_public_name_is_found():
    assert [getattr(api, name).__name__ for name in api.__all__] == dir(api)
    assert not hasattr(api, "Plan")
