"""With `--gpu` these tests use real GPUs. Otherwise they use stand-ins."""

import os
import subprocess
import sys

import pytest
from meshwright.runtime.gpu import device, engines


class Machine:
    def __init__(self, folder, stand_ins):
        self.folder, self.stand_ins = folder, stand_ins

    def need(self, gpus=1, flags=""):
        if self.stand_ins:
            return
        if device.count_gpus() < gpus:
            pytest.skip(f"needs {gpus} GPUs")
        if "tensorrt" in flags:
            try:
                engines.tensorrt()
            except device.MissingLibrary as error:
                pytest.skip(error.message)

    def run(self, gpus, flags, **variables):
        """`meshwright-run m.plan.json -o out.npz`, with further flags."""
        self.need(gpus, flags)
        tool = [self.stand_ins.__file__] if self.stand_ins else ["-m", "meshwright.api.run_tool"]
        command = [sys.executable, "-P", *tool, "m.plan.json", "-o", "out.npz", *flags.split()]
        options = {"capture_output": True, "text": True, "timeout": 900}
        return subprocess.run(command, cwd=self.folder, env=os.environ | variables, **options)


@pytest.fixture
def machine(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    if request.config.getoption("gpu"):
        return Machine(tmp_path, None)
    pytest.importorskip("nccl.bindings", reason="the bindings exist for Linux only")
    from support import stand_ins

    if not stand_ins.runtime.cudaGetDeviceCount()[0]:
        pytest.skip("a real driver would be given the stand-ins' addresses; use make test-gpu")
    stand_ins.install(monkeypatch.setattr)
    return Machine(tmp_path, stand_ins)


@pytest.fixture
def stand_in(machine):
    """For faults that real libraries cannot be made to have."""
    if not machine.stand_ins:
        pytest.skip("needs the stand-ins")
    return machine
