"""`--measure-machine`, with made-up timings and GPUs. benchmarks/layouts.py has real ones."""

import json

import pytest
from meshwright.api import measure
from meshwright.base.machine.reading import read_machine
from meshwright.runtime.timer import ROWS, Timings
from msgspec import to_builtins
from support import opt_tool


def test_the_description_gives_back_the_timings_that_it_came_from(tmp_path):
    def seconds(reading, row):
        return [0.001 + max(reading, row * n) + 0.5 * min(reading, row * n) for n in ROWS]

    alone, together = seconds(0.02, 0.002), seconds(0.03, 0.0025)
    divided = [t / 2 + 0.002 + 0.0001 * n for t, n in zip(together, ROWS, strict=True)]
    described = measure.describe_cores(Timings(0.001, alone, together, divided, 1 << 30), 2)
    (path := tmp_path / "m.json").write_text(json.dumps(to_builtins(described)))
    for pipeline, expected in (("", alone), ("tp-shard", divided)):
        for rows, time in zip(ROWS, expected, strict=True):
            flags = [f"--pass={pipeline}", "--machine", path, "--load", f"requests={rows},prompt=1"]
            plan = json.loads(opt_tool(*flags, "--dry-run", stdin=measure._chain(2048)).out)
            assert plan["estimate"]["token_ms"] == pytest.approx(time * 1e3, rel=0.06)


def test_gpus_are_listed_by_name_with_their_own_memory(tmp_path, monkeypatch):
    names = ["NVIDIA GeForce RTX 4090", "NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-40GB"]
    monkeypatch.setattr(measure, "count_gpus", lambda: len(names))
    monkeypatch.setattr(measure, "name_of_gpu", names.__getitem__)
    monkeypatch.setattr(measure, "memory_of_gpu", [24 << 30, 40 << 30, 40 << 30].__getitem__)
    assert opt_tool("--measure-machine", tmp_path / "m.json").status == 0
    machine = read_machine(str(tmp_path / "m.json"))
    assert machine.describe(machine.usable) == "1xrtx4090+2xa100"
    assert machine.devices[2].memory == 40 << 30
    names[0] = "Tesla T4"
    said = opt_tool("--measure-machine", tmp_path / "m.json").err
    assert "no figures for this machine's Tesla T4" in said
