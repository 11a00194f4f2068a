"""What each part of the rule language matches and builds."""

import pytest
from meshwright.api import MeshwrightError, parse
from meshwright.ir.declined import Declined
from meshwright.ir.graph import graphs
from meshwright.ir.verifier import verify
from meshwright.rewrite.rules import RuleLog, RuleSet


def rewrite(rules, body, inputs="%x: f32[B, 4], %z: f32[B, 4]", log=None):
    """The text after the rules, or None if none fired, in which case nothing may have changed."""
    model = parse(f"onnx.graph @main({inputs}) {{\n{body}\n}}")
    before = model.text()
    rules = RuleSet("test.rules", rules) if isinstance(rules, str) else rules
    fired = rules.apply(graphs(model.module)[0], log or RuleLog())
    verify(model.module)
    assert fired or model.text() == before
    return model.text() if fired else None


def one(op, result="f32[B, 4]"):
    return f"%y = onnx.{op} : {result}\n onnx.return %y"


def matches(pattern, body, *inputs, extra=""):
    rule = f"{extra} rule r {{ y = {pattern}; => y = test::Found(): f32; }}"
    return rewrite(rule, body, *inputs) is not None


TWO = "%c = onnx.Constant 2.0 : f32[]\n"


@pytest.mark.parametrize(
    ("pattern", "body", "expected"),
    [
        ("Add(a, a)", one("Add %x, %x"), True),
        ("Add(a, a)", one("Add %x, %z"), False),
        ("Mul(a, 2)", TWO + one("Mul %c, %x"), True),
        ("Div(a, 2)", TWO + one("Div %c, %x"), False),
        ("Mul(a, 3)", TWO + one("Mul %x, %c"), False),
        ("Mul(a, 2 | 3)", TWO + one("Mul %x, %c"), True),
        ("Mul(a, constant(c))", TWO + one("Mul %c, %x"), True),
        ("Mul(a, constant(c))", one("Mul %z, %x"), False),
        ("Mul(a, c) where scalar(c) > 1.5", TWO + one("Mul %c, %x"), True),
        ("Clip(a, low?, high)", TWO + one("Clip %x, none, %c"), True),
        ("Clip(a, low, high)", TWO + one("Clip %x, none, %c"), False),
        ("Clip(a, none, 2)", TWO + one("Clip %x, none, %c"), True),
        ("Clip(a)", TWO + one("Clip %x, none, %c"), False),
        ("Sum(a, rest...)", one("Sum %x, %z, %x"), True),
        ("LeakyRelu(a)", one("LeakyRelu %x {alpha = 0.5}"), False),
        ("LeakyRelu(a)", one("LeakyRelu %x {alpha = 0.01}"), True),
        ("LeakyRelu(a, alpha=0.01)", one("LeakyRelu %x"), True),
        ("LeakyRelu(a, **_)", one("LeakyRelu %x {alpha = 0.5}"), True),
        ("Softmax(a, axis=1)", one("Softmax %x"), True),
        ("Softmax(a, axis=-2)", one("Softmax %x {axis = 0}"), True),
        ("Softmax(a, axis=-1)", one("Softmax %x {axis = 0}"), False),
        ("Transpose(a, perm=[1, 0])", one("Transpose %x", "f32[4, B]"), True),
        ("Relu(a: f32[_, 2*N]) where N == 2", one("Relu %x"), True),
        ("Relu(a: [_, 3*N])", one("Relu %x"), False),
        ("Relu(a: f16)", one("Relu %x"), False),
        ("Relu(a: [..., 4])", one("Relu %x"), True),
        ("Relu(a: [N, _]) where N != 1", one("Relu %x"), False),
        ("Relu(a: [N, _]) where not N == 1", one("Relu %x"), True),
        ("Relu(a) where shape(a) != [1, 4]", one("Relu %x"), False),
        ("Relu(a) where shape(a) != [1, 5]", one("Relu %x"), True),
        ("Mul(a, c) where scalar(c) != 0", one("Mul %x, %z"), False),
        ("Mul(a, c) where scalar(c) != 0", TWO + one("Mul %x, %c"), True),
        ("Mul(a, c) where scalar(a) == scalar(c)", one("Mul %x, %z"), False),
        ("Mul(a, c) where scalar(a) in [scalar(c)]", one("Mul %x, %z"), False),
        ("Mul(a, c) where scalar(c) in [none, 1]", one("Mul %x, %z"), True),
        ("Elu(a, alpha=v) where v <= 0.1", one("Elu %x {alpha = 0.1}"), True),
        ("Elu(a, alpha=v) where v > 0.1", one("Elu %x {alpha = 0.1}"), False),
        ("Softmax(a)", one("Softmax %x {axis = 1}"), True),
        ("Softmax(a)", one("Softmax %x {axis = 0}"), False),
        ("Unary(a)", one("Tanh %x"), True),
        ("Unary(a)", one("Softmax %x"), False),
        ("com.example::Foo(a, n=1)", one('custom "com.example::Foo" %x {n = 1}'), True),
    ],
)
def test_pattern(pattern, body, expected):
    assert matches(pattern, body) == expected


def test_a_number_is_compared_in_the_constants_own_type():
    body = "%c = onnx.Constant 0.1 : f16[1]\n" + one("Mul %x, %c", "f16[4]")
    assert rewrite("rule r { y = Mul(a, 0.1); => y = a; }", body, "%x: f16[4]")


@pytest.mark.parametrize("written", [1, -2])
def test_axes_operands_are_normalised(written):
    body = f"%a = onnx.Constant [{written}] : i64[1]\n" + one("Unsqueeze %x, %a", "f32[B, 1, 4]")
    assert matches("Unsqueeze(a, [1])", body)
    assert matches("Unsqueeze(a, [-2])", body)
    assert not matches("Unsqueeze(a, [-1])", body)


def test_unknown_dims_are_not_equal():
    body = one("Add %x, %z", "f32[?]")
    assert not matches("Add(a: [N], b: [N])", body, "%x: f32[?], %z: f32[?]")
    assert not matches("Add(a: [s...], b: [s...])", body, "%x: f32[?], %z: f32[?]")
    assert matches("Add(a: [N], b: [M])", body, "%x: f32[?], %z: f32[?]")


@pytest.mark.parametrize("condition", ["N == M", "N != 1", "dim(a, 0) == dim(b, 0)", "N in [M]"])
def test_a_condition_on_unknown_dims_fails(condition):
    pattern = f"Add(a: [N], b: [M]) where {condition}"
    assert not matches(pattern, one("Add %x, %z", "f32[?]"), "%x: f32[?], %z: f32[?]")


def test_a_tensor_is_not_compared_with_a_number():
    with pytest.raises(MeshwrightError, match="a tensor is not a number; compare scalar"):
        matches("Mul(a, c) where c != 2", TWO + one("Mul %x, %c"))


@pytest.mark.parametrize(
    "new",
    [
        "y = Elu(x, alpha=1 / N);",
        "y = Elu(x, alpha=scalar(x));",
        "y = Clip(x, 1 / 2);",
        "low = 1 / N; y = Clip(x, low);",
    ],
)
def test_an_expression_without_a_value_is_not_left_out(new):
    log = RuleLog(explained=frozenset({"r"}))
    assert not rewrite(f"rule r {{ y = Relu(x: [_, N]); => {new} }}", one("Relu %x"), log=log)
    assert "has no value here" in str(log.explanations()[1])


@pytest.mark.parametrize("number", ["0.5", "like(0.5, x)", "inf"])
def test_a_number_is_not_truncated_to_an_integer(number):
    rule = f"rule r {{ y = Abs(x); => y = Mul(x, {number}); }}"
    assert not rewrite(rule, one("Abs %x", "i32[4]"), "%x: i32[4]")


def test_dims_are_solved_in_any_order():
    body, inputs = one("Relu %x", "f32[8, S + P, 2, S]"), "%x: f32[8, S + P, 2, S]"
    assert matches("Relu(a: [H*G, N + M, H, N]) where G == 4", body, inputs)
    assert not matches("Relu(a: [H*G, N*M, H, N])", body, inputs)


def test_a_recursive_pattern_backtracks():
    body = "%a = onnx.Exp %x : f32[B, 4]\n %b = onnx.Abs %a : f32[B, 4]\n" + one("Relu %b")
    skip = "pattern skip(v) = Unary(skip(v)) | v;"
    assert matches("Relu(skip(Exp(a)))", body, extra=skip)
    assert not matches("Relu(skip(Log(a)))", body, extra=skip)


def test_a_parameter_that_only_a_condition_reads_is_passed_in():
    above = "pattern above(limit) = c where scalar(c) > limit;"
    assert matches("Mul(a, above(1))", TWO + one("Mul %x, %c"), extra=above)
    assert not matches("Mul(a, above(2))", TWO + one("Mul %x, %c"), extra=above)


def test_an_alternative_leaves_its_other_names_none():
    rules = """pattern scaled(v, c) = Mul(v, constant(c)) | v;
        rule r { y = Relu(scaled(a, c)); where c == none; => y = Abs(a); }"""
    assert "onnx.Abs %x" in rewrite(rules, one("Relu %x"))


def test_several_roots_keep_names_and_order():
    rules = "rule r { a = Sin(x); b = Cos(x); => a, b = test::SinCos(x); }"
    body = """%s = onnx.Sin %x : f32[B, 4]
        %early = onnx.Relu %s : f32[B, 4]
        %c = onnx.Cos %x : f32[B, 4] loc("cosine")
        onnx.return %early, %c"""
    lines = rewrite(rules, body).splitlines()
    assert lines[1].startswith('  %s, %c = onnx.custom "test::SinCos" %x')
    assert lines[1].endswith('loc("cosine")')
    assert len(lines) == 5


def test_an_operand_that_comes_late_is_moved_up():
    rules = "rule r { a = Add(x, p); b = Sub(x, q); => a, b = test::Both(x, p, q); }"
    body = """%a = onnx.Add %x, %z : f32[B, 4]
        %early = onnx.Relu %a : f32[B, 4]
        %late = onnx.Exp %z : f32[B, 4]
        %b = onnx.Sub %x, %late : f32[B, 4]
        onnx.return %early, %b"""
    text = rewrite(rules, body)
    assert text.index("onnx.Exp") < text.index("test::Both") < text.index("onnx.Relu")

    log = RuleLog(explained=frozenset({"r"}))
    assert not rewrite(rules, body.replace("Exp %z", "Exp %early"), log=log)
    assert "it would form a cycle" in str(log.explanations()[1])


def test_a_pack_maps_over_pieces():
    rules = """rule r { xs... = Split(x, axis=a); ys... = Unary(xs, **attrs);
        => ys... = Split(Unary(x, **attrs), axis=a); }"""
    body = """%a, %b = onnx.Split %x {axis = -1} : f32[B, 1], f32[B, 3]
        %c = onnx.Elu %a {alpha = 2.0} : f32[B, 1]
        %d = onnx.Elu %b {alpha = 2.0} : f32[B, 3]
        onnx.return %c, %d"""
    assert "onnx.Elu %x {alpha = 2.0}" in rewrite(rules, body)
    assert not rewrite(rules, body.replace("%b {alpha = 2.0}", "%b"))
    assert not rewrite(rules, body.replace("Elu %b", "Celu %b"))


def test_rules_apply_inside_regions():
    body = """%n = onnx.Neg %x : f32[4]
        %y = onnx.If %c : f32[4] region then_branch() {
          %m = onnx.Neg %n : f32[4]
          onnx.return %m
        } region else_branch() { onnx.return %x }
        onnx.return %y"""
    text = rewrite("rule r { y = Neg(Neg(x)); => y = x; }", body, "%x: f32[4], %c: bool[]")
    assert "Neg" not in text


def test_numbers_and_written_types_in_a_replacement():
    rules = "rule r { y = Neg(x: [N, M]); => y = Reshape(Mul(Reshape(x): [N*M], -1)); }"
    text = rewrite(rules, one("Neg %x", "f16[B, 4]"), "%x: f16[B, 4]")
    assert "onnx.Reshape %x : f16[4*B]" in text
    assert "onnx.Constant -1.0 : f16[]" in text


@pytest.mark.parametrize("new", ["Not(Exp(x))", "Transpose(Cast(x, to=i32))", "[1, 2, 3]"])
def test_an_invalid_replacement_leaves_the_graph_untouched(new):
    assert not rewrite(f"rule r {{ y = Neg(x); => y = {new}; }}", one("Neg %x"))


def test_python_functions_compute_build_and_decline():
    rules = RuleSet("test.rules", "rule r { y = Pow(x, c); n = power(c); => y = repeated(x, n); }")

    @rules.function
    def power(value):
        yield from (5, int(value.owner.weight.array()))

    @rules.builder
    def repeated(builder, x, count):
        y = x
        for _ in range(count - 1):
            y = builder.op("Mul", y, x)
        if count > 3:
            raise Declined("too many")
        return y

    assert rewrite(rules, TWO + one("Pow %x, %c")).count("onnx.Mul") == 1
    assert not rewrite(rules, TWO.replace("2.0", "4.0") + one("Pow %x, %c"))


@pytest.mark.parametrize("new", ["Add(b, a)", "Add(Add(a, b), Add(a, b))"])
def test_a_rule_that_never_stops_is_named(new):
    with pytest.raises(MeshwrightError, match=r"test.rules:1:1: error: rule spin never stops"):
        rewrite(f"rule spin {{ y = Add(a, b); => y = {new}; }}", one("Add %x, %z"))


def test_work_grows_with_the_graph_and_no_faster():
    rules, calls = RuleSet("test.rules", "rule r { y = Neg(Neg(seen(x))); => y = x; }"), []

    @rules.function
    def seen(value):
        calls.append(value)
        return True

    chain = "".join(f"%v{i + 1} = onnx.Neg %v{i} : f32[4]\n" for i in range(1000))
    assert "Neg" not in rewrite(rules, chain + "onnx.return %v1000", "%v0: f32[4]")
    assert len(calls) == 500
