"""Faults in rule files are reported with their place, and never as a traceback."""

import random
import re
from pathlib import Path

import pytest
from meshwright.api import MeshwrightError, parse
from meshwright.ir.graph import graphs
from meshwright.ir.verifier import verify
from meshwright.rewrite.rules import RuleLog, RuleSet, shipped_rule_sets
from meshwright.rewrite.rules.parser import parse_rules
from meshwright.rewrite.rules.syntax import Name, Operator

MANUAL = (Path(__file__).parents[2] / "docs" / "rule-language.md").read_text(encoding="utf-8")
SAMPLES = re.findall(r"```rules\n(.*?)```", MANUAL, re.DOTALL)


@pytest.mark.parametrize(
    ("body", "column", "message"),
    [
        ("y = Relu(x) => y = x;", 13, "expected .*';'.*, found '=>'"),
        ("y = Relu(x); => y = $;", 21, "unexpected character '\\$'"),
        ("y = Relu(Neg(x); => y = x;", 16, "expected '\\)' or ',', found ';'"),
        ("y = Relu(x); where 1 < 2 < 3; => y = x;", 26, "expected .*';', found '<'"),
        ("y = Max(x inf); => y = x;", 11, "found 'inf'"),
        ("y = Elu(alpha=1, x); => y = x;", 18, "operands must come before attributes"),
        ("y = Rleu(x); => y = x;", 5, "did you mean Relu"),
        ("y = relu(x); => y = x;", 5, "did you mean Relu"),
        ("y = Relu(x: float16); => y = x;", 13, "float16 is not an element type"),
        ("y = Cast(x, to=FLOAT); => y = x;", 16, "FLOAT is not an element type"),
        ("y = Clip(x, None, c); => y = x;", 13, "write none"),
        ("y = Max(x, nan); => y = x;", 12, "NaN equals nothing"),
        ("y = Relu(x, z); => y = x;", 5, "takes at most 1 operands"),
        ("y = MatMul(x); => y = x;", 5, "needs its operand B"),
        ("y = Elu(x, alfa=1); => y = x;", 17, 'no attribute "alfa" .it has: alpha'),
        ("y = Cast(x); => y = x;", 5, "always has the attribute to"),
        ("y = Elu(x, alpha=1, alpha=2); => y = x;", 27, "given twice"),
        ("y = Relu(x); => y = w;", 21, "w is not bound"),
        ("y = Relu(x); where rank(w) == 1; => y = x;", 25, "w is not bound"),
        ("y = Relu(x); where rank(x, x); => y = x;", 20, "rank: too many"),
        ("y = Relu(x); where like(1, x); => y = x;", 20, "only be used after =>"),
        ("a = Exp(w); y = Relu(x); => y = x;", 1, "shares no value"),
        ("y = Relu(x); => y = Unary(x);", 21, "only if the rule has matched it"),
        ("y = Relu(x); => y = x | x;", 21, "can only be matched"),
        ("y = Sum(a..., b...); => y = Sum(a...);", 15, "only one pack"),
    ],
)
def test_a_fault_in_a_rule(body, column, message):
    with pytest.raises(MeshwrightError, match=f"^my.rules:2:{column}: error: .*{message}"):
        _ = RuleSet("my.rules", f"rule r {{\n{body}\n}}").rules


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rule r { y = Relu(x); => z = x; }", "replaces nothing"),
        ("rule r { => }", "matches no op"),
        ("rule r { y = Relu(x); => y = x;", "found the end of the file"),
        ("rule r { y = Relu(x); => y = x; }" * 2, "already a rule named r"),
        ("pattern p(x) = p(x) | x;", "uses itself without matching an op"),
        ("pattern p(x, y) = Relu(x);", "parameter y is not used"),
        ("pattern Relu(x) = x;", "name of an op"),
        ("ops Mine = Relu | Nope;", "Nope is not an op"),
        ("pattern p(x) = " + "Relu(" * 60 + "x" + ")" * 60 + ";", "nested too deeply"),
        ("pattern p(x) = " + "Relu(" * 3000 + "x" + ")" * 3000 + ";", "nested too deeply"),
    ],
    ids=lambda text: text[:30],
)
def test_a_fault_in_a_file(text, message):
    with pytest.raises(MeshwrightError, match=f"^my.rules.*{message}"):
        _ = RuleSet("my.rules", text).rules


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    path = tmp_path / "my.rules"
    text = "// café\nrule r {\n\ty = Neg(Neg(x));\n=>\ny = x; }\n// no newline"
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    assert [rule.text.place.line for rule in RuleSet(path).rules] == [2]


@pytest.mark.parametrize("index", range(len(SAMPLES)))
def test_the_manuals_samples_load(index):
    assert RuleSet("manual", SAMPLES[index]).rules


@pytest.mark.parametrize(
    ("text", "grouped"),
    [
        ("a or b and not c == d", "(a or (b and (not (c == d))))"),
        ("a - b - c * -d % e", "((a - b) - ((c * (0 - d)) % e))"),
        ("not a + 1 in b or (c or d) and e", "((not ((a + 1) in b)) or ((c or d) and e))"),
    ],
)
def test_precedence(text, grouped):
    def spelled(node):
        if not isinstance(node, Operator):
            return str(node.name if isinstance(node, Name) else node.value)
        *left, right = map(spelled, node.operands)
        return f"({' '.join([*left, node.symbol, right])})"

    [pattern] = parse_rules(f"pattern p() = {text};", "my.rules")
    assert spelled(pattern.body) == grouped


def test_shipped_rules_have_distinct_names():
    names = [name for each in shipped_rule_sets() for name in each.names]
    assert len(names) > 40
    assert sorted(names) == sorted(set(names))


GRAPH = """onnx.graph @main(%x: f32[B, 4]) {
  %a, %b = onnx.Split %x {axis = 1} : f32[B, 2], f32[B, 2]
  %c = onnx.Neg %a : f32[B, 2]
  %d = onnx.Neg %b : f32[B, 2]
  %e = onnx.Neg %d : f32[B, 2]
  %k = onnx.Constant 2.0 : f32[]
  %f = onnx.Mul %e, %k : f32[B, 2]
  %g = onnx.Ceil %f : f32[B, 2]
  %h = onnx.Floor %g : f32[B, 2]
  %y = onnx.Concat %c, %h {axis = 1} : f32[B, 4]
  onnx.return %y
}"""
BUSY = """rule a { y = Mul(x: T[N, 2*M], c); s = scalar(c); where s > 1 and rank(x) in [2, 3];
  => y = Div(Reshape(Reshape(x): [N*M, 2]): T[N, 2*M], like(1.0 / s, x)); }
rule b { y = Concat(p, rest..., axis=-1); where count(rest) == 1 and not single_use(y) == 0;
  => u: [dim(p, 0), 1], v: [dim(p, 0), 1] = Split(p, axis=1);
  y = Concat(u, v, rest..., axis=1); }"""


def test_mutated_files_run_or_raise_our_error():
    generator, outcomes = random.Random(0), {"ran": 0, "refused": 0}
    sources = [
        re.findall(r"\.\.\.|\*\*|=>|==|[\d.]*\d|\w+|\S", re.sub("//.*", "", text))
        for text in (*SAMPLES, BUSY, BUSY, BUSY)
    ]
    vocabulary = [token for tokens in sources for token in tokens] + ["none", '"s"', "f16", "_"]
    for _ in range(800):
        tokens = list(generator.choice(sources))
        at = generator.randrange(len(tokens))
        alike = [word for word in vocabulary if word[0].isalnum() == tokens[at][0].isalnum()]
        tokens[at : at + 1] = generator.choice(
            [[], [tokens[at], generator.choice(vocabulary)], *[[generator.choice(alike)]] * 4]
        )
        text, place = " ".join(tokens), None
        try:
            rules = RuleSet("my.rules", text)
            _ = rules.rules
            module = parse(GRAPH).module
            rules.apply(graphs(module)[0], RuleLog())
        except MeshwrightError as error:
            place = error.place
        if place is None:
            verify(module)
        else:
            assert (place.file, place.line) == ("my.rules", 1), text
        outcomes["refused" if place else "ran"] += 1
    assert min(outcomes.values()) > 60
