"""A kill at any moment, or a full disk, leaves each output as the old one or the new one, whole."""

import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from meshwright.api.run_tool import run_tool
from meshwright.base.staging import staged
from support import opt_tool
from support.blocks import Net
from support.decoders import byte_tokenizer, write_script

STOPPER = Path(__file__).parents[1] / "support" / "stopper.py"
SHARD = "--pass=tp-shard --ranks=2"
EXTRAS = "--report out/r.html --emit-hints out/h.json"
GENERATE = "run_tool script.onnx --prompt-ids 1 --max-new-tokens 3"
COMMANDS = {
    "model": ("opt_tool a.onnx -o out/m.onnx", "opt_tool b.onnx -o out/m.onnx"),
    "in place": (
        "opt_tool a.onnx -o out/m.onnx",
        "opt_tool out/m.onnx --pass=quantize{format=int8} -o out/m.onnx",
    ),
    "plan, report and hints": (
        f"opt_tool a.onnx {SHARD} -o out/m.onnx {EXTRAS}",
        f"opt_tool b.onnx {SHARD} -o out/m.onnx {EXTRAS}",
    ),
    "verified on more ranks": (
        f"opt_tool a.onnx {SHARD} -o out/m.onnx",
        "opt_tool b.onnx --pass=tp-shard --ranks=3 --verify --no-flush -o out/m.onnx",
    ),
    "text": ("opt_tool a.onnx -o out/m.mlir", "opt_tool b.onnx -o out/m.mlir"),
    "results": tuple(f"run_tool {name}.onnx --inputs feeds.npz -o out/m.npz" for name in "ab"),
    "generation": (f"{GENERATE} -o out/m.npz", f"{GENERATE} --prompt-ids 2 -o out/m.npz"),
    "decoder": tuple(f"opt_tool llama {SHARD} --dtype {t} -o out/m.onnx" for t in ("f16", "f32")),
    "two graphs": tuple(f"opt_tool t5 {SHARD} --dtype {t} -o out/m.onnx" for t in ("f16", "f32")),
}
"""For each, the command that writes the old output and the one that is stopped."""
SAMPLED = ("in place", "plan, report and hints", "generation")

SIGNALS = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT")
WAYS = [(way, when) for when in ("time", "renames", "steps") for way in SIGNALS]
WAYS += [("no space", "steps"), ("no space", "renames"), ("size limit", "bytes")]


def write_inputs(command):
    for name, width in (("a", 256), ("b", 384)):
        net = Net(x=[2, 64])
        assert opt_tool("-o", f"{name}.onnx", stdin=net.text(net.mlp(net.x, width))).status == 0
    np.savez("feeds.npz", x=np.ones((2, 64), np.float32))
    write_script(Path("script.onnx"), [5, 6, 7, 9])
    if (source := command.split()[1]) in ("llama", "t5"):
        from support.checkpoints import save

        save(source, source)
        if source == "llama":
            byte_tokenizer().save("llama/tokenizer.json")
        # From here on the trace is cached, as it is for a user who tries several layouts.
        assert opt_tool(*command.split()[1:], "-o", "warm/m.onnx").status == 0


def outputs_in(folder):
    """The files of each flag. A report holds timings, so its end stands for a whole new one."""
    outputs = {}
    for path in Path(folder).glob("[!.]*"):
        content = path.read_bytes()
        if path.suffix == ".html" and content != Path("old", path.name).read_bytes():
            content = content[-16:]
        outputs.setdefault(path.name[0], {})[path.name] = content
    return outputs


def judge(folder, way, status):
    old, new, found = outputs_in("old"), outputs_in("new"), outputs_in(folder)
    outcome = "old" if found == old else "new" if found == new else "old or new by flag"
    if way == "SIGKILL":
        is_whole = all(found.get(flag) in (old[flag], new[flag]) for flag in new)
        if not is_whole:  # No reader may find an entry to files that are mixed.
            entry = "m.plan.json" if "m.plan.json" in new["m"] else "m.onnx"
            assert entry not in found.get("m", ()) or found["m"] == new["m"], sorted(found["m"])
            outcome = "finished by the next command"
        with staged(folder / "nothing"):
            found = outputs_in(folder)
    assert not list(folder.glob(".*")), "the hidden folder stays"
    assert all(found.get(flag) in (old[flag], new[flag]) for flag in new), status
    number = signal.Signals[way] if way in SIGNALS else None
    assert status in ((0, -number, 128 + number) if number else (0, 1))
    assert status != 0 or found == new
    assert status != 1 or found == old or "r" in new
    return outcome


@pytest.mark.parametrize("name", COMMANDS)
def test_each_output_is_old_or_new(name, sweep, tmp_path, monkeypatch):
    if not sweep.is_long and name not in SAMPLED:
        pytest.skip("only with --long")
    monkeypatch.chdir(tmp_path)
    earlier, command = COMMANDS[name]
    write_inputs(command)
    tool, *arguments = earlier.split()
    assert (run_tool(arguments) if tool == "run_tool" else opt_tool(*arguments).status) == 0
    Path("out").rename("old")

    draw = random.Random(name)
    ways = [way for way in WAYS for _ in range(4)] if sweep.is_long else [WAYS[0], *WAYS[4:]]
    trials = [(*way, draw.random()) for way in ways]
    stopper = [sys.executable, "-P", STOPPER, command]
    done = subprocess.run(stopper, input=json.dumps(trials), capture_output=True, text=True)
    first, *statuses = map(int, done.stdout.split())
    assert (done.returncode, first) == (0, 0), done.stderr
    assert not any(word in done.stderr for word in ("Traceback", "internal")), done.stderr
    assert outputs_in("old") != outputs_in("new")
    assert {-signal.SIGKILL, 1} <= {*statuses}
    for index, (trial, status) in enumerate(zip(trials, statuses, strict=True)):
        with sweep.trying(f"trial {index}: {trial}"):
            sweep.count(judge(Path(f"trial{index}"), trial[0], status))
