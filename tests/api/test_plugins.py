"""Plugins add ops, passes, rule functions, frontends and targets, or are named in the error."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from meshwright.api import MeshwrightError, load, load_plugin, parse
from meshwright.base import plugins
from meshwright.base.registry import registry
from meshwright.lowering import collectives
from meshwright.verify.check import check_plan
from support import opt_tool

ROOT = Path(__file__).parents[2]
PLUGIN, MODEL = (ROOT / "examples" / f"squared_relu.{suffix}" for suffix in ("py", "mlir"))
NUMBERS = itertools.count()


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Writes a plugin from the body of its `register`. `OP` is a kind that no other test has."""
    for table in registry().tables:
        monkeypatch.setattr(table, "data", dict(table.data))
    monkeypatch.setattr(plugins, "named_plugins", [])

    def write(body, before="", name="mine.py"):
        head = f"import numpy as np\nOP = {write.kind!r}\n{before}\n"
        (path := tmp_path / name).write_text(f"{head}def register(registry):\n    {body}\n")
        return path

    write.kind = f"test::Op{next(NUMBERS)}"
    return write


def mlp(kind, operands="%wide"):
    text = MODEL.read_text().replace('"trt::SquaredRelu" %wide', f'"{kind}" {operands}')
    return text.replace("  %wide =", "  %scale = onnx.Constant random(3) : f32[256]\n  %wide =")


def command(name, *arguments, env=None):
    program = Path(sys.executable).with_name(name)
    return subprocess.run([program, *arguments], capture_output=True, text=True, env=env)


def test_the_example_divides_verifies_and_runs_by_flag_and_by_entry_point(tmp_path):
    assert len(PLUGIN.read_text().splitlines()) < 30
    flags = [MODEL, "--pass=tp-shard", "--target=tensorrt", "--verify", "-o", tmp_path / "m.onnx"]
    flags.append("--check")
    done = command("opt-tool", *flags, "--load-plugin", PLUGIN)
    assert "collectives: 1 all_reduce" in done.stderr and "verified" in done.stderr, done.stderr
    written = onnx.load(tmp_path / "m_tp2_rank1.onnx")
    assert "SquaredRelu" in [node.op_type for node in written.graph.node]

    (package := tmp_path / "mine-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[meshwright.plugins]\nmine = squared_relu:register")
    env = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{PLUGIN.parent}"}
    assert command("opt-tool", *flags, env=env).stderr == done.stderr
    np.savez(tmp_path / "in.npz", x=np.ones((2, 64), np.float32))
    run = [tmp_path / "m.plan.json", "--inputs", tmp_path / "in.npz", "--load-plugin", PLUGIN]
    assert "y: float32[2, 64]" in command("meshwright-run", *run, env=env).stdout


@pytest.mark.parametrize(
    ("description", "collective"),
    [
        ('factors="... d, d -> ... d"', "all_reduce"),
        ('factors="... d, d -> ... d", whole="d"', "divided nothing|all_gather"),
        ("factors=None", "divided nothing|all_gather"),
    ],
)
def test_a_signature_says_what_can_be_divided(plugin, description, collective, tmp_path):
    load_plugin(plugin(f"registry.add_op(OP, {description}, kernel=lambda _, x, s: np.sin(x) * s)"))
    model = parse(mlp(plugin.kind, "%wide, %scale"))
    assert re.search(collective, str(model.run("tp-shard")))
    assert model.verify().error < 1e-5
    assert not check_plan(model.save(tmp_path / "m.onnx")).doubts


def test_a_summed_dim_gives_partial_results(plugin, tmp_path, monkeypatch):
    description = 'factors="... k, k n -> ... n", summed="k", kernel=lambda _, x, w: x @ w'
    load_plugin(plugin(f"registry.add_op(OP, {description})"))
    text = MODEL.read_text().replace('onnx.custom "trt::SquaredRelu"', "onnx.Relu")
    model = parse(text.replace("onnx.MatMul %active", f'onnx.custom "{plugin.kind}" %active'))
    assert "1 all_reduce" in str(model.run("tp-shard{divide=down:0}"))
    assert "f32[128, 64]" in model.text() and model.verify().error < 1e-5
    assert not check_plan(model.save(tmp_path / "m.onnx")).doubts
    monkeypatch.setattr(collectives, "_lower", lambda op, graph: op.operands[0])
    with pytest.raises(MeshwrightError, match="returns a partial sum"):
        model.save(tmp_path / "m.onnx")


def test_factors_give_the_result_types(plugin):
    load_plugin(plugin('registry.add_op(OP, factors="... d -> ...", dtypes="i64")'))
    text = 'onnx.graph @g(%x: f32[B, 4]) {{ %y = onnx.custom "{}" %x : {} onnx.return %y }}'
    parse(text.format(plugin.kind, "i64[B]"))
    with pytest.raises(MeshwrightError, match=r"i64\[B\]"):
        parse(text.format(plugin.kind, "f32[B, 4]"))


def test_a_lowering_is_verified_against_the_kernel(plugin):
    lowering = '{"onnx": lambda b, x: b.op("Relu", x)}'
    load_plugin(plugin(f"registry.add_op(OP, kernel=lambda _, x: abs(x), lowering={lowering})"))
    with pytest.raises(MeshwrightError, match="failed: active has an error"):
        parse(mlp(plugin.kind)).verify()


def test_the_manuals_pass_and_target(plugin, tmp_path):
    sample = re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.S)[-1]
    (path := tmp_path / "sample.py").write_text(sample)
    text = "onnx.graph @g(%x: f32[2]) { %y = onnx.Identity %x : f32[2] onnx.return %y }"
    flags = ["--target=standard", "--pass=drop-identity", "--lower", "--load-plugin", path]
    done = opt_tool(*flags, stdin=text)
    assert done.status == 0 and "Identity" not in done.out, done.err


def test_rule_functions_and_a_frontend(plugin, tmp_path):
    before = """
def read(source, warnings):
    size = int(source.path.read_bytes())
    return f"onnx.graph @g(%x: f32[{size}]) {{ %y = onnx.Neg %x : f32[{size}] onnx.return %y }}"
"""
    body = (
        'registry.frontends.add(".size", read); '
        'registry.functions.add("is_odd", lambda n: n % 2 == 1); '
        'registry.functions.add("negated", lambda builder, x: builder.times(x, -1))'
    )
    load_plugin(plugin(body, before))
    rules = tmp_path / "mine.rules"
    rules.write_text("rule odd { y = Neg(x); where is_odd(dim(x, 0)); => y = negated(x); }")
    for size in (3, 4):
        (path := tmp_path / "m.size").write_text(str(size))
        (model := load(path)).run("canonicalize", rules=[rules])
        assert ("onnx.Mul" in model.text()) == (size == 3) and model.verify().error == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "cannot load the plugin .*mine.py: ZeroDivisionError"),
        ("def", "cannot load the plugin .*mine.py: SyntaxError"),
        ("pass\ndel register\ndef other(): pass", r"mine.py: it has no function register"),
        ("registry.passes.add('tp-shard', 1)", 'mine.py: .* named "tp-shard", from Meshwright'),
        ("registry.add_op('Plain')", "mine.py: the name of a custom op must match"),
        ("registry.add_op(OP, factors='a b')", "Op.* of the plugin .*mine.py cannot be defined"),
        ("registry.add_op('com.microsoft::BiasGelu', factors='elementwise')", "mine.py .* itself"),
        ("registry.add_op(OP, kernel=lambda _, x: x.nothing)", "mine.py failed: AttributeError"),
        ("registry.add_op(OP, kernel=lambda _, x: None)", "mine.py .* gives no result 0"),
        ("registry.add_op(OP, kernel=lambda _, x: np.float64(x))", "mine.py .* float64 for f32"),
        ("registry.add_op(OP, kernel=lambda _, x: np.abs(x, out=x))", "mine.py .* read-only"),
        ("registry.add_op(OP, whole=['d'])", "mine.py: add_op's whole must be text"),
        ("registry.add_op(OP, lowering=len)", "mine.py: add_op's lowering must be a dict"),
    ],
)
def test_a_broken_plugin_is_named(plugin, body, message):
    done = opt_tool("--load-plugin", plugin(body), "--verify", stdin=mlp(plugin.kind))
    assert done.status == 1 and re.search(message, done.err), done.err


@pytest.mark.parametrize(("table", "flag"), [("passes", "--pass"), ("targets", "--target")])
def test_a_part_of_another_type_is_named(plugin, table, flag):
    flags = ["--load-plugin", plugin(f"registry.{table}.add('odd', len)"), f"{flag}=odd", "--lower"]
    done = opt_tool(*flags, stdin=mlp(plugin.kind))
    assert done.status == 1 and re.search("odd of .*mine.py is not a", done.err), done.err


def test_a_clash_names_both_plugins_and_adds_nothing(plugin):
    load_plugin(plugin("registry.add_op(OP)", name="first.py"))
    second = plugin("registry.functions.add('extra', len); registry.add_op(OP)", name="second.py")
    with pytest.raises(MeshwrightError, match=r"second.py: .* from the plugin .*first.py"):
        load_plugin(second)
    assert "extra" not in registry().functions
