"""Bisection names the guilty rewrite, and the reducer leaves little but the fault."""

import re
from pathlib import Path

import pytest
from meshwright.api import load, parse
from meshwright.ir.text import print_module
from meshwright.verify.reduction import Reducer, count_ops
from support import opt_tool

ROOT = Path(__file__).parents[2]
MODEL = """onnx.graph @main(%x: f32[B, 8]) {
  %a = onnx.Relu %x : f32[B, 8]
  %b = onnx.Abs %x : f32[B, 8]
  %c = onnx.Abs %a : f32[B, 8]
  %sum = onnx.Add %b, %c : f32[B, 8]
  %y = onnx.Neg %sum : f32[B, 8]
  onnx.return %y
}"""
# It is wrong only where the operand can be negative, which is at %b.
RULES = """rule spell_relu { y = Relu(x); => y = Max(x, like(0, x)); }
rule drop_abs { y = Abs(x); => y = x; }"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.rules").write_text(RULES)


def kinds(text):
    return re.findall(r"= (?:onnx\.)?([\w.]+)", text)


def test_a_limit_stops_rules_and_passes_but_not_lowering():
    flags = ["--rules=my.rules", "--pass=tp-shard", "--opt-bisect-limit=2"]
    _, out, err = opt_tool(*flags, stdin=MODEL)
    assert kinds(out) == ["Constant", "Max", "Abs", "Abs", "Add", "Neg"]
    assert err.endswith("the last rewrite was number 2: rule spell_relu (my.rules:1) at a\n")
    grouped = ROOT / "tests" / "compatibility" / "19ea2e0" / "grouped.mlir"
    lowered = opt_tool(grouped, "--pass=lower-fused", "--max-rewrites=0").out
    assert "tensor.grouped" in grouped.read_text() and "tensor.grouped" not in lowered


def test_bisection_names_the_rule_and_the_op():
    status, out, _ = opt_tool("--rules=my.rules", "--verify", "--bisect", stdin=MODEL)
    assert status == 0
    assert out == "rewrite 3 of 4 brings the fault: rule drop_abs (my.rules:2) at b\n"


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        (
            ["--rules=my.rules", "--test=grep -q Relu"],
            "rewrite 2 of 4 brings the fault",
        ),
        (["--pass=canonicalize", "--test=false"], "the fault is there without any rewrite"),
        (["--pass=canonicalize,stream-memory{budget=1}"], "brings the fault: pass stream-memory"),
        (["--rules=raises.rules"], "the fault comes as the next rule is tried, after rewrite 1"),
    ],
)
def test_bisection_of_other_faults(flags, verdict):
    Path("raises.rules").write_text("rule r { y = Relu(x); => y = Max(x, x + x); }")
    assert verdict in opt_tool(*flags, "--bisect", stdin=MODEL).out


def test_a_model_with_a_bad_rule_shrinks_to_the_rule_s_pattern():
    flags = ["--rules", ROOT / "examples" / "wrong.rules", "--verify"]
    model = ROOT / "examples" / "tiny_llama.onnx"
    assert opt_tool(model, *flags, "--reduce", "-o", "small.mlir").status == 0
    assert kinds(Path("small.mlir").read_text()) == ["Sigmoid", "Mul"]
    again = opt_tool("small.mlir", *flags, "--max-rewrites=9")
    assert again.status == 1 and "verification failed" in again.err


def test_the_reducer_keeps_to_the_command_s_first_exit_status():
    Path("test.sh").write_text('grep -q Add "$1" || exit 2; ! grep -q Relu "$1"')
    status, out, _ = opt_tool("--reduce", "--test=sh test.sh", stdin=MODEL)
    assert (status, kinds(out)) == (0, ["Relu", "Add"])


def test_the_reducer_reaches_into_regions():
    module = load(ROOT / "tests" / "compatibility" / "19ea2e0" / "control.mlir").module
    small = Reducer(module, lambda each: "onnx.Neg" in print_module(each)).run()
    assert kinds(parse(print_module(small)).text()) == ["Neg"]


def test_the_reducer_takes_one_stage_of_a_divided_pipeline():
    model = load(ROOT / "examples" / "tiny_llama.onnx")
    model.run("tp-shard,pp-shard")
    small = Reducer(model.module, lambda each: "all_reduce" in print_module(each)).run()
    assert count_ops(small) == 1 and "file(" not in parse(print_module(small)).text()


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--reduce"], 1, "--reduce finds no fault"),
        (["--bisect", "--test=./missing"], 1, "./missing: error: No such file"),
        (["--bisect", "--reduce"], 2, "--bisect cannot be used with --reduce"),
        (["--test=true"], 2, "--test needs --bisect or --reduce"),
        (["--reduce", "-o", "m.onnx"], 2, "--reduce writes text"),
        (["--max-rewrites=-1"], 2, "must be a whole number"),
    ],
)
def test_searches_that_cannot_start(flags, status, message):
    outcome = opt_tool(*flags, stdin=MODEL)
    assert outcome.status == status and message in outcome.err


@pytest.mark.parametrize("search", ["--bisect", "--reduce"])
def test_an_input_that_cannot_be_read_is_an_error_with_its_place(search):
    status, out, err = opt_tool(search, stdin=MODEL.replace("Neg", "Nope"))
    assert (status, out) == (1, "") and err.startswith("<stdin>:6:8: error: unknown op")


def test_missing_feeds_are_an_error_and_no_fault(tmp_path):
    done = opt_tool("--bisect", "--verify", "--inputs", tmp_path / "none.npz", stdin=MODEL)
    assert (done.status, done.out) == (1, "") and "none.npz: error" in done.err


def test_the_last_words_of_a_failing_test_are_shown():
    done = opt_tool("--bisect", "--test", "sh -c 'echo no such script >&2; exit 2'", stdin=MODEL)
    assert "exits with status 2: no such script" in done.err
