"""Dumps of the IR, statistics and reproducers."""

import re
import shlex
from dataclasses import dataclass
from importlib.metadata import version

import pytest
from meshwright.api import load
from meshwright.api.opt_tool import opt_tool as run_opt_tool
from meshwright.api.run_tool import run_tool
from meshwright.base.registry import registry
from meshwright.ir.edit import replace
from meshwright.rewrite.passes import Pass
from support import opt_tool

MODEL = """onnx.graph @main(%x: f32[B, 8]) {
  %up = onnx.Constant random(1) : f32[8, 16]
  %down = onnx.Constant random(2) : f32[16, 8]
  %same = onnx.Identity %x : f32[B, 8]
  %h = onnx.MatMul %same, %up : f32[B, 16]
  %a = onnx.Relu %h : f32[B, 16]
  %y = onnx.MatMul %a, %down : f32[B, 8] loc("down"("net.py":7:0))
  onnx.return %y
}"""


@dataclass(frozen=True)
class Crash(Pass):
    name = "crash"

    def run(self, graph, session):
        [relu] = [op for op in graph.ops if op.kind == "Relu"]
        replace(relu, relu.operands)
        raise KeyError("half way")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(registry().passes.data, "crash", Crash)
    monkeypatch.setitem(registry().passes.owners, "crash", "meshwright")


def titles(*flags):
    return re.findall(r"IR Dump (.*) //-", opt_tool(*flags, stdin=MODEL).err)


def test_only_steps_that_change_the_ir_are_dumped():
    passes = "--pass=canonicalize,canonicalize,tp-shard"
    every, changed = (titles(passes, f"--mlir-print-ir-after-{how}") for how in ("all", "change"))
    assert every.count("After canonicalize") == 2 and every[-1] == "After tp-shard"
    assert changed.count("After canonicalize") == 1 and changed[-1] == "After shard-localise"
    named = titles(passes, "--print-ir-after=tp-shard", "--print-ir-after-change")
    assert named == ["After tp-shard"]


def test_a_diff_has_the_changed_lines():
    err = opt_tool("--pass=canonicalize", "--print-ir-diff", stdin=MODEL).err
    assert re.findall(r"^[-+] .*", err, re.M) == [
        "-  %same = onnx.Identity %x : f32[B, 8]",
        "-  %h = onnx.MatMul %same, %up : f32[B, 16]",
        "+  %h = onnx.MatMul %x, %up : f32[B, 16]",
    ]


def test_dumps_in_a_folder_can_be_read_and_replace_no_input(tmp_path):
    flags = ["--pass=canonicalize", "--print-ir-before-all", "--print-ir-after-all"]
    flags.append("--print-ir-tree-dir=dumps")
    status, out, err = opt_tool(*flags, stdin=MODEL)
    before, after = sorted((tmp_path / "dumps").iterdir())
    assert (status, err) == (0, "")
    assert (before.name, after.name) == (
        "00_before_canonicalize.mlir",
        "01_after_canonicalize.mlir",
    )
    assert "Identity" in load(before).text() and load(after).text() == out
    assert "--print-ir-tree-dir would replace it" in opt_tool(before, *flags).err


def test_statistics_count_ops_and_rules_by_pass(tmp_path):
    (tmp_path / "my.rules").write_text("rule mine { y = Relu(x); => y = Abs(x); }")
    flags = ["--pass=canonicalize", "--rules=my.rules", "--pass-statistics"]
    assert re.sub(r" in [\d.]+ s", "", opt_tool(*flags, stdin=MODEL).err).splitlines() == [
        "Pass statistics report",
        "rules: 7 -> 7 ops",
        "     +1  Abs",
        "     -1  Relu",
        "      1  rule mine",
        "canonicalize: 7 -> 6 ops",
        "     -1  Identity",
        "rules: 6 -> 6 ops",
    ]


def test_a_crash_leaves_the_ir_before_the_pass_and_a_command(tmp_path):
    flags = ["--pass=canonicalize,crash", "--crash-reproducer=again", "--print-ir-after-failure"]
    status, _, err = opt_tool(*flags, stdin=MODEL)
    assert status == 1 and "reproducer: sh again/run.sh" in err
    assert "IR Dump After crash Failed" in err and "onnx.MatMul %h, %down" in err
    text = (tmp_path / "again" / "input.mlir").read_text()
    assert "Relu" in text and "Identity" not in text
    _, *arguments = shlex.split((tmp_path / "again" / "run.sh").read_text().splitlines()[-1])
    assert arguments[1:] == ["--pass=crash"]
    assert "internal error: KeyError: 'half way'" in opt_tool(*arguments).err


def test_a_run_that_goes_well_leaves_no_reproducer(tmp_path):
    assert opt_tool("--pass=canonicalize", "--crash-reproducer=again", stdin=MODEL).status == 0
    assert not (tmp_path / "again").exists()


def test_an_op_that_a_pass_makes_leads_to_the_line_of_python():
    out = opt_tool("--pass=tp-shard", "--print-debuginfo", stdin=MODEL).out
    assert re.search(r'all_reduce .* loc\("down"\("net.py":7:0\)\)', out)


@pytest.mark.parametrize(
    ("run", "name"), [(run_opt_tool, "opt-tool"), (run_tool, "meshwright-run")]
)
def test_both_commands_tell_their_version(run, name, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(["--version"])
    assert capsys.readouterr().out == f"{name} (Meshwright) {version('meshwright')}\n"
