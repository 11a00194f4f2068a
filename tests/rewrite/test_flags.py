"""--rules, --disable-rule, --rule-stats and --explain-rule."""

import pytest
from meshwright.api import parse
from support import opt_tool
from support.ir import mixture_of_experts

GRAPH = """onnx.graph @main(%x: f32[2, 4]) {
  %same = onnx.Identity %x : f32[2, 4]
  %y = onnx.Mul %x, %same : f32[2, 4]
  %z = onnx.Relu %y : f32[2, 4]
  %w = onnx.Relu %z : f32[2, 4]
  onnx.return %w
}"""
RULES = """rule square { y = Mul(x, x); => y = Pow(x, 2); }
rule relu_once { y = Relu(inner @ Relu(x)); => y = inner; }
"""


@pytest.fixture
def rules(tmp_path):
    (tmp_path / "my.rules").write_text(RULES)
    return tmp_path / "my.rules"


def test_rules_run_without_a_pass(rules):
    status, out, _ = opt_tool("--rules", rules, "--verify", stdin=GRAPH)
    assert (status, out.count("onnx.Relu"), out.count("onnx.Pow")) == (0, 1, 0)


def test_rules_run_again_after_each_pass(rules):
    _, out, err = opt_tool("--rules", rules, "--pass=canonicalize", "--rule-stats", stdin=GRAPH)
    assert "onnx.Pow" in out
    assert err.split() == ["fired", "rule", "1", "relu_once", "1", "square"]


def test_rules_from_python(rules):
    model = parse(GRAPH)
    model.run("canonicalize", rules=[rules])
    assert "onnx.Pow" in model.text()


def test_verify_catches_a_wrong_rule(rules):
    rules.write_text("rule wrong { y = Relu(x); => y = Tanh(x); }")
    assert opt_tool("--rules", rules, "--verify", stdin=GRAPH).status == 1


def test_disabling_a_rule_of_the_user(rules):
    outcome = opt_tool("--rules", rules, "--disable-rule=relu_once", stdin=GRAPH)
    assert outcome.out.count("onnx.Relu") == 2


def test_disabling_rules_of_a_pass_and_of_lowering():
    text, flags = mixture_of_experts([2, 2, 2]), ["--pass=sink-split", "--lower", "--verify"]
    for disabled, count in (([], 2), (["group_matmul"], 6), (["batch-grouped-matmul"], 6)):
        outcome = opt_tool(*flags, *(f"--disable-rule={name}" for name in disabled), stdin=text)
        assert (outcome.status, outcome.out.count("onnx.MatMul")) == (0, count)


def test_an_unknown_rule_is_bad_usage():
    status, _, err = opt_tool("--disable-rule=group_matmuls", stdin=GRAPH)
    assert status == 2
    assert "did you mean group_matmul?" in err


def test_explaining_points_at_the_part_that_failed(rules):
    err = opt_tool("--rules", rules, "--explain-rule=square,group_matmul", stdin=GRAPH).err
    assert f"{rules}:1:26: remark: square did not fire at y: x is %same here" in err
    assert "group_matmul did not run: no pass in the pipeline uses it" in err


def test_a_rule_that_builds_an_invalid_op_warns_once(rules):
    rules.write_text("rule bad { y = Relu(x); => y = Not(x); }")
    status, out, err = opt_tool("--rules", rules, "--pass=canonicalize", stdin=GRAPH)
    assert (status, out.count("onnx.Relu")) == (0, 2)
    assert err.count("warning: bad did not fire at z: it would build an invalid op") == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, ": error: cannot read"), ("rule {", ":1:6: error"), ("\n", ": error: the file has no")],
)
def test_a_bad_file_writes_nothing(tmp_path, text, message):
    path = tmp_path / "bad.rules"
    if text:
        path.write_text(text)
    status, _, err = opt_tool("--rules", path, "-o", tmp_path / "m.onnx", stdin=GRAPH)
    assert status == 1
    assert err.startswith(f"{path}{message}")
    assert not (tmp_path / "m.onnx").exists()
