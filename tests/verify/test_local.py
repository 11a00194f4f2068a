"""Values are judged where they are computed, each by its own rounding."""

import re
import shlex

import ml_dtypes
import numpy as np
import pytest
from meshwright.api import VerificationError, load, parse
from meshwright.runtime.plan import Plan
from meshwright.verify.files import verify_files
from support import export, opt_tool
from support.plans import write_model, write_plan

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((6, 64), np.float32)
PORTS = "g (float[6, 64] x) => (float[6, 64] y)"


def verify(folder, source, *ranks, x=X, ports=PORTS):
    written = Plan.read(write_plan(folder, [f"{ports} {{ {body} }}" for body in ranks]))
    reference = Plan.read(write_model(folder / "s.onnx", f"{ports} {{ {source} }}"))
    return verify_files(written, reference, inputs={"x": x})


def times(result, operand, factor):
    return (
        f"{result}_k = Constant<value = float {{{factor}}}>() {result} = Mul({operand}, {result}_k)"
    )


def test_a_fault_is_named_where_it_arises(tmp_path):
    rest = " b = Sin(a) c = Add(b, x) y = Tanh(c)"
    with pytest.raises(VerificationError, match=r"failed: a has an error of 1.0e-02.*Mul node a"):
        verify(tmp_path, times("a", "x", 1) + rest, times("a", "x", 1.01) + rest)


def test_a_fault_is_found_though_a_larger_term_dilutes_it(tmp_path):
    rest = " y = Add(a, x)"
    with pytest.raises(VerificationError, match=r"failed: a has an error of 5.0e-01"):
        verify(tmp_path, times("a", "x", 1e-6) + rest, times("a", "x", 1.5e-6) + rest)


@pytest.mark.parametrize(
    "written",
    [
        "a = Neg(x) b = Neg(a) c = Abs(b) y = Add(c, x)",  # The names mean other values.
        "a = Identity(x) b = Abs(a) y = Add(b, x)",  # The difference does not matter.
    ],
)
def test_a_namesake_that_differs_is_no_fault(tmp_path, written):
    assert verify(tmp_path, "a = Neg(x) b = Abs(a) y = Add(b, x)", written).error == 0


@pytest.mark.parametrize("share", [1 / 64, 0.9])
def test_huge_values_do_not_loosen_the_others(tmp_path, share):
    x = X.copy()
    x[:, : int(64 * share)] = -1e9
    with pytest.raises(VerificationError, match="output y"):
        verify(tmp_path, "y = Identity(x)", times("a", "x", 1.01) + " y = Max(a, x)", x=x)


def test_an_unrelated_rounding_does_not_loosen_the_rest(tmp_path):
    ports = "g (float[6, 64] x) => (float[6, 64] y, float[6, 64] z)"
    others = " h = Cast<to = 16>(x) w = Cast<to = 1>(h) z = Round(w)"
    with pytest.raises(VerificationError, match=r"output y has an error of 1.0e-03"):
        verify(tmp_path, times("y", "x", 1) + others, times("y", "x", 1.001) + others, ports=ports)


@pytest.mark.parametrize("name", ["a", "other"])
def test_a_flipped_rounding_step_is_no_fault(tmp_path, name):
    """With the name it goes on from the source's value. Without, trials show the tie."""
    x = X.copy()
    x[2, 3] = 2.5
    written = f"{times(name, 'x', 1.0000002)} y = Round({name})"
    assert verify(tmp_path, times("a", "x", 1) + " y = Round(a)", written, x=x).error > 0.1
    with pytest.raises(VerificationError):
        verify(tmp_path, times("a", "x", 1) + " y = Round(a)", written.replace("0000002", "1"), x=x)


CANCELLING = """onnx.graph @main(%x: f32[B, 8]) {
  %half = onnx.Constant random(1) : f32[8, 64]
  %rows = onnx.Constant random(2) : f32[64, 8]
  %negated = onnx.Neg %rows : f32[64, 8]
  %h = onnx.MatMul %x, %half : f32[B, 64]
  %twice = onnx.Concat %h, %h {axis = 1} : f32[B, 128]
  %down = onnx.Concat %rows, %negated {axis = 0} : f32[128, 8]
  %cut = collective.shard %twice {over = "tp", axis = 1} : f32[B, 128]
  %y = onnx.MatMul %cut, %down : f32[B, 8]
  onnx.return %y
}""".replace("8]) {", "8]) attributes {mesh = {tp = 2}} {")


def test_a_result_that_is_all_rounding_noise_passes():
    model = parse(CANCELLING)
    model.run("tp-shard")
    found = model.verify()
    assert found.error > 0.1 and "piles up" in str(found)


def mlp(dtype, layers=2):
    lines = [f"onnx.graph @main(%h0: {dtype}[B, 64]) {{"]
    for i in range(layers):
        lines += [
            f"%up{i} = onnx.Constant random({2 * i}) : {dtype}[64, 128]",
            f"%down{i} = onnx.Constant random({2 * i + 1}) : {dtype}[128, 64]",
            f"%wide{i} = onnx.MatMul %h{i}, %up{i} : {dtype}[B, 128]",
            f"%active{i} = onnx.Tanh %wide{i} : {dtype}[B, 128]",
            f"%sum{i} = onnx.MatMul %active{i}, %down{i} : {dtype}[B, 64]",
            f"%h{i + 1} = onnx.Add %h{i}, %sum{i} : {dtype}[B, 64]",
        ]
    return "\n".join([*lines, f"onnx.return %h{layers}", "}"])


def test_rounding_does_not_pile_up_in_a_deep_model():
    model = parse(mlp("bf16", 24))
    model.run("tp-shard", ranks=3)
    x = RANDOM.standard_normal((5, 64)).astype(ml_dtypes.bfloat16)
    assert model.verify(inputs={"h0": x}).compared == 3 * 24 * 4


def test_small_errors_that_all_lean_one_way_are_not_taken_for_rounding(tmp_path):
    def layers(name, factor):
        steps = (
            f"{name}{i} = Cast<to = 1>(h{i}) {times(f'{name}{i}s', f'{name}{i}', factor)} "
            f"h{i + 1} = Cast<to = 16>({name}{i}s)"
            for i in range(32)
        )
        return f"h0 = Cast<to = 16>(x) {' '.join(steps)} y = Cast<to = 1>(h32)"

    with pytest.raises(VerificationError, match="from end to end, though no"):
        verify(tmp_path, layers("a", 1), layers("b", 1.006))


def test_values_without_names_are_found_by_their_numbers(tmp_path):
    def unnamed(text):
        numbers = {}
        return parse(re.sub(r"%\w+", lambda m: f"%{numbers.setdefault(m[0], len(numbers))}", text))

    text, add = mlp("bf16", 12), "%h1 = onnx.Add %h0, %sum0"
    scaled = "%k = onnx.Constant 1.04 : bf16[] %off = onnx.Mul %sum0, %k : bf16[B, 64] "
    right, wrong = unnamed(text), unnamed(text.replace(add, scaled + add.replace("sum0", "off")))
    for model in (right, wrong):
        model.run("tp-shard")
    assert right.verify().compared >= 2 * 2 * 12
    with pytest.raises(VerificationError, match="failed: tmp/"):
        right.verify(wrong.save(tmp_path / "m.onnx"))


def test_a_lookalike_that_differs_by_what_does_not_matter_is_no_fault(tmp_path):
    norm = ' "tmp/a" = Mul(x, k) y = LpNormalization("tmp/a")'
    source, written = (f"k = Constant<value = float {{{k}}}>() {norm}" for k in (1.1, 1.13))
    assert verify(tmp_path, source, written).error < 1e-6


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    "pipeline",
    [
        "--pass=tp-shard --pass=quantize{format=int4}",
        "--pass=quantize{format=int4} --pass=tp-shard",
        "--pass=tp-shard '--pass=quantize{format=int8 activations=dynamic}'",
        "'--pass=quantize{format=fp8 activations=dynamic}' --pass=cp-shard",
    ],
)
def test_exact_passes_are_judged_exactly_beside_a_lossy_one(tmp_path, dtype, pipeline):
    flags = [*shlex.split(pipeline), "--verify"]
    done = opt_tool(*flags, stdin=mlp(dtype))
    assert done.status == 0 and "outputs" not in done.err and ": loss " in done.err, done.err
    rule = "rule off { y = Add(a, b); => y = Sum(a, Mul(b, like(1.1, b))); }"
    (tmp_path / "off.rules").write_text(rule)
    done = opt_tool(*flags, "--rules", tmp_path / "off.rules", stdin=mlp(dtype))
    assert done.status == 1 and "failed: h1 " in done.err
    assert "first pass that diverges: rules" in done.err


def test_the_loss_is_a_figure_of_its_own():
    model = parse(mlp("f32"))
    model.run("tp-shard")
    assert model.verify().loss is None
    model.run("quantize{format=int8}")
    assert 1e-4 < model.verify().loss < 1e-2


def test_a_model_with_a_narrower_cache_fills_it_itself():
    llama = export("llama", cache=True)
    model = load(llama.path)
    model.run("quantize-cache{format=int8},tp-shard")
    found = model.verify()
    assert list(found.errors) == ["logits"] and 1e-4 < found.loss < 5e-2
    assert "against the model as quantize-cache left it" in str(found)
    assert "the given feeds fit" in str(model.verify(inputs=llama.feeds()))
